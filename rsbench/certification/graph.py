"""A network as a graph of nodes, and the one backward pass through it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from rsbench.certification.coefficients import Coefficients
from rsbench.certification.nodes import Node, Nonlinear
from rsbench.core.digest import digest

_MOST_FUNCTIONS, _MOST_COEFFICIENTS = 128, 2**23


@dataclass(frozen=True)
class Graph:
    """``nodes`` go from the input to the class scores, and each comes after its own inputs."""

    nodes: list[Node]
    lacks_softmax: bool = False
    """Whether the model returns the softmax of these scores."""

    @cached_property
    def key(self) -> str:
        """A hash of the function that it computes."""
        places = {node: place for place, node in enumerate(self.nodes)}
        parts: list[object] = []
        for node in self.nodes:
            parts += [type(getattr(node, "activation", node)).__name__, [places[source] for source in node.inputs]]
            parts += [value for name, value in vars(node).items() if name not in ("inputs", "activation", "dtype")]
            parts.append(str(getattr(node, "dtype", "")))
        return digest(parts)

    def values(self, x: Tensor) -> dict[Node, Tensor]:
        found = {self.nodes[0]: x.view(self.nodes[0].shape)}
        for node in self.nodes[1:]:
            found[node] = node.forward(*(found[source] for source in node.inputs))
        return found

    def __call__(self, x: Tensor) -> Tensor:
        return self.values(x)[self.nodes[-1]].flatten()

    def backward(
        self,
        start: Node,
        linear: Coefficients,
        linearise: Callable[[Nonlinear, Coefficients], Tensor],
        errors: Mapping[Node, Tensor],
    ) -> tuple[Tensor, Tensor]:
        """(functions of the node ``start`` as columns [D, R] over the input, how far [R] the ``errors`` can move them).

        ``linearise`` passes an activation.
        """
        waiting, first, slack = {start: linear}, self.nodes[0], linear.values.new_zeros(linear.values.shape[-1])
        for node in reversed(self.nodes[1:]):
            if (own := waiting.pop(node, None)) is not None:
                if node in errors:
                    slack += own.crop(errors[node]).flatten() @ own.values.abs().flatten(0, -2)
                found = [own.holding(linearise(node, own))] if isinstance(node, Nonlinear) else node.backward(own)
                for source, part in zip(node.inputs, found, strict=False):
                    waiting[source] = waiting[source] + part if source in waiting else part
        return waiting[first].flat(first.shape), slack

    def batches(self, chosen: Tensor) -> Iterator[Tensor]:
        """The places of a mask's units. A batch holds neighbours, whose receptive fields nearly coincide."""
        units, (height, width) = chosen.flatten().nonzero()[:, 0], chosen.shape[-2:]
        size = min(_MOST_FUNCTIONS, max(1, _MOST_COEFFICIENTS // max(node.size for node in self.nodes)))
        side = math.ceil(math.sqrt(size * height * width / max(1, len(units)))) if height > 1 else width
        tiles, order = (units // width % height // side * width + units % width // side).sort(stable=True)
        for tile in units[order].split(tiles.unique_consecutive(return_counts=True)[1].tolist()):
            yield from tile.tensor_split(math.ceil(len(tile) / size))
