"""The nodes of a network's graph. Each value is that of one sample, in float64, and has at least three axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsbench.certification.activations import Activation
from rsbench.certification.coefficients import Coefficients, Shape

Interval = tuple[Tensor, Tensor]


def padded(shape: Sequence[int]) -> Shape:
    return (1,) * (3 - len(shape)) + tuple(shape)


class Node:
    """By itself, the input."""

    mixes = False
    """Whether an output may depend on several inputs, or share one, so that later intervals are not exact."""
    terms = 1
    """The most elements of one input that are summed for an output."""

    def __init__(self, shape: Sequence[int], *inputs: "Node") -> None:
        self.shape, self.inputs, self.size = padded(shape), inputs, math.prod(shape)
        self.depth: int = self.mixes + max((node.depth for node in inputs), default=0)

    def forward(self, *values: Tensor) -> Tensor:
        raise NotImplementedError

    def spread(self, *radii: Tensor) -> Tensor:
        """How far the outputs can move if the inputs move by up to ``radii``."""
        raise NotImplementedError

    def interval(self, *bounds: Interval) -> Interval:
        middle = self.forward(*((low + high) / 2 for low, high in bounds))
        radius = self.spread(*((high - low) / 2 for low, high in bounds))
        return middle - radius, middle + radius

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        """The same functions, of each input. Their constant terms are left out."""
        raise NotImplementedError


class Nonlinear(Node):
    mixes = True

    def __init__(self, source: Node, activation: Activation) -> None:
        super().__init__(source.shape, source)
        self.activation = activation

    def forward(self, *values: Tensor) -> Tensor:
        return self.activation(values[0])

    def interval(self, *bounds: Interval) -> Interval:
        return self.activation(bounds[0][0]), self.activation(bounds[0][1])


class Rounded(Node):
    """Its input, as arithmetic in ``dtype`` may have rounded it. Without a type, only the prover's own does."""

    def __init__(self, source: Node, dtype: torch.dtype | None) -> None:
        super().__init__(source.shape, source)
        self.dtype = dtype

    def forward(self, *values: Tensor) -> Tensor:
        return values[0]

    def interval(self, *bounds: Interval) -> Interval:
        return bounds[0]

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        return [linear]


class Affine(Node):
    """scale ⊙ x + shift."""

    def __init__(self, source: Node, scale: Any = 1.0, shift: Any = 0.0) -> None:
        super().__init__(source.shape, source)
        self.scale, self.shift = (torch.as_tensor(v, dtype=torch.float64).expand(self.shape) for v in (scale, shift))
        self.scales = bool((self.scale != 1).any())

    def forward(self, *values: Tensor) -> Tensor:
        return torch.addcmul(self.shift, self.scale, values[0])

    def spread(self, *radii: Tensor) -> Tensor:
        return self.scale.abs() * radii[0]

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        return [linear.holding(linear.values * linear.crop(self.scale)) if self.scales else linear]


class Sum(Node):
    mixes = True

    def __init__(self, *terms: Node) -> None:
        super().__init__(terms[0].shape, *terms)

    def forward(self, *values: Tensor) -> Tensor:
        return sum(values[1:], values[0])

    spread = forward

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        return [linear] * len(self.inputs)


class Maximum(Node):
    """max(a, b) = b + ``excess``, which is relu(a − b). Its interval is tighter than that sum's."""

    mixes = True

    def __init__(self, b: Node, excess: Node, a: Node) -> None:
        super().__init__(b.shape, b, excess, a)

    def forward(self, *values: Tensor) -> Tensor:
        return values[0] + values[1]

    def interval(self, *bounds: Interval) -> Interval:
        b, excess, a = bounds
        return a[0].maximum(b[0] + excess[0]), a[1].maximum(b[1]).minimum(b[1] + excess[1])

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        return [linear, linear]


class Reshape(Node):
    def forward(self, *values: Tensor) -> Tensor:
        return values[0].reshape(self.shape)

    spread = forward

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        return [Coefficients.of_flat(linear.flat(self.shape), self.inputs[0].shape)]


class Gather(Node):
    """Adds the input at each place of ``sources`` to the output at that of ``targets``, both flattened."""

    def __init__(self, shape: Sequence[int], source: Node, sources: Tensor, targets: Tensor) -> None:
        self.mixes = any(len(places.unique()) < len(places) for places in (sources, targets))
        super().__init__(shape, source)
        self.sources, self.targets, self.terms = sources, targets, int(targets.bincount(minlength=1).max())

    def forward(self, *values: Tensor) -> Tensor:
        taken = values[0].flatten()[self.sources]
        return taken.new_zeros(self.size).index_add_(0, self.targets, taken).view(self.shape)

    spread = forward

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        taken, source = linear.flat(self.shape)[self.targets], self.inputs[0]
        return [
            Coefficients.of_flat(
                taken.new_zeros(source.size, taken.shape[1]).index_add_(0, self.sources, taken), source.shape
            )
        ]


class Matmul(Node):
    """``weight`` [out, in] along the last axis or the one before: a dense layer, or one direction of pooling."""

    mixes = True

    def __init__(self, source: Node, weight: Tensor, axis: int = -1) -> None:
        shape = [*source.shape]
        shape[axis] = len(weight)
        super().__init__(shape, source)
        self.weight, self.magnitude, self.axis = weight, weight.abs(), axis
        used = (weight != 0).byte()
        self.terms = int(used.sum(1).max())
        self.starts, self.stops = used.argmax(1).tolist(), (weight.shape[1] - used.flip(1).argmax(1)).tolist()

    def _apply(self, weight: Tensor, x: Tensor) -> Tensor:
        return x @ weight.T if self.axis == -1 else weight @ x

    def forward(self, *values: Tensor) -> Tensor:
        return self._apply(self.weight, values[0])

    def spread(self, *radii: Tensor) -> Tensor:
        return self._apply(self.magnitude, radii[0])

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        span = slice(linear.left, linear.right) if self.axis == -1 else slice(linear.top, linear.bottom)
        start = min(self.starts[span])
        weight = self.weight[span, start : max(self.stops[span])].T
        if self.axis == -1:
            return [Coefficients(_times(weight, linear.values), linear.top, start)]
        return [
            Coefficients(
                _times(weight, linear.values.flatten(-2)).unflatten(-1, linear.values.shape[-2:]), start, linear.left
            )
        ]


def _times(matrix: Tensor, stack: Tensor) -> Tensor:
    """As ``@``, which would copy the stack to fold it."""
    product = torch.bmm(matrix.expand(math.prod(stack.shape[:-2]), -1, -1), stack.flatten(0, -3))
    return product.unflatten(0, stack.shape[:-2])


class Convolution(Node):
    """``options`` are those of ``aten.convolution`` after the bias."""

    mixes = True

    def __init__(self, shape: Sequence[int], source: Node, weight: Tensor, options: Sequence[Any]) -> None:
        super().__init__(shape, source)
        self.weight, self.magnitude, self.options = weight, weight.abs(), options
        self.terms = weight.numel() // shape[1]

    def forward(self, *values: Tensor) -> Tensor:
        return torch.convolution(values[0], self.weight, None, *self.options)

    def spread(self, *radii: Tensor) -> Tensor:
        return torch.convolution(radii[0], self.magnitude, None, *self.options)

    def backward(self, linear: Coefficients) -> Sequence[Coefficients]:
        (_, padding, dilation, transposed, *_), shape = self.options, self.inputs[0].shape
        reach = [step * (side - 1) for step, side in zip(dilation, self.weight.shape[2:], strict=True)]
        if len(shape) == 4 and not transposed and padding[0] <= reach[0] and padding[1] <= reach[1]:
            field = self._receptive_field(linear, reach)
            top, left = max(field.top, 0), max(field.left, 0)
            return [field.within(top, min(field.bottom, shape[2]), left, min(field.right, shape[3]))]
        values = linear.flat(self.shape).T.reshape(-1, *self.shape[1:])
        arguments = values, values.new_empty(len(values), *shape[1:]), self.weight, None, *self.options
        found = torch.ops.aten.convolution_backward(*arguments, [True, False, False])[0]
        return [Coefficients.of_flat(found.reshape(-1, self.inputs[0].size).T, shape)]

    def _receptive_field(self, linear: Coefficients, reach: Sequence[int]) -> Coefficients:
        """A transposed convolution. With the functions on the last axis, it is several times faster than torch's."""
        (down, across), padding, dilation, *_, groups = self.options
        batch, _, height, width, count = linear.values.shape
        sides = (height - 1) * down + 1, (width - 1) * across + 1
        field = linear.values.new_zeros(batch, self.inputs[0].shape[1], sides[0] + reach[0], sides[1] + reach[1], count)
        taps = self.weight.unflatten(0, (groups, -1)).permute(3, 0, 2, 4, 1).flatten(2, 3).contiguous()
        values = linear.values.reshape(batch, groups, -1, height * width * count)
        for i, row_of_taps in enumerate(taps):
            lines = field[:, :, i * dilation[0] : i * dilation[0] + sides[0] : down]
            for j, part in enumerate((row_of_taps @ values).view(*field.shape[:2], -1, height, width, count).unbind(2)):
                lines[:, :, :, j * dilation[1] : j * dilation[1] + sides[1] : across].add_(part)
        return Coefficients(field, linear.top * down - padding[0], linear.left * across - padding[1])
