"""A model's graph, from the recorded operations of one call. An operation that is not known by its name is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rsbench.certification.graph import Graph
from rsbench.certification.nodes import Affine, Gather, Node, Rounded, Sum
from rsbench.certification.operations import COPIES, OPERATIONS, Call, Unsupported, node_of, reshaped
from rsbench.certification.recording import Hidden, Recording, Step, record
from rsbench.core.compute import full_precision
from rsbench.core.errors import InputError, summary

MOST_VALUES = 2**24
_SOFTMAX = ("aten._softmax", "aten._log_softmax")
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_NEVER_FAIL = {
    f"aten.{name}"
    for name in (
        *(
            "_softmax",
            "_log_softmax",
            "logsumexp",
            "argmax",
            "argmin",
            "max",
            "min",
            "amin",
            "topk",
            "sort",
            "all",
            "any",
        ),
        *("linalg_vector_norm", "var", "std", "mm", "bmm", "addmm", "native_layer_norm", "native_group_norm"),
    )
}
"""On any floating-point values, like the pointwise operations. They may serve an output that is not certified."""
_FAMILIAR = {"native_layer_norm": "LayerNorm", "native_group_norm": "GroupNorm", "gelu": "GELU", "silu": "SiLU"}
_FAMILIAR |= {"elu": "ELU", "softplus": "Softplus", "mkldnn_rnn_layer": "LSTM", "_prelu_kernel": "PReLU"}


class NotCertifiable(InputError):
    """The text is a clause that names the operation."""


@dataclass(frozen=True)
class _Softmax:
    """As the last operation it keeps the order of the classes, and so needs no bounds."""

    logits: Node
    name: str


Value = Node | _Softmax | NotCertifiable
"""A refusal is handed on like a value, and is raised if it reaches the class scores."""


def trace(function: Callable[[Tensor], Tensor], x: Tensor) -> Graph:
    """``x`` is [1, ...]."""
    with torch.no_grad(), full_precision(x.device), torch.jit.optimized_execution(False):
        recording = record(function, x)
    reader = _Reader(recording)
    for step in recording.steps:
        reader.add(step)
    if recording.reads:
        raise NotCertifiable(
            f"values that depend on its input go through Python or another thread ({recording.reads[0]}), where "
            "tracing cannot follow"
        ) from recording.error
    if recording.error:
        raise NotCertifiable(f"it cannot be traced ({summary(recording.error)})") from recording.error
    return _graph_of(reader.read(recording.output) if isinstance(recording.output, Hidden) else None)


class _Reader:
    """Follows what each block of memory holds, which makes views and operations in place alike."""

    def __init__(self, recording: Recording) -> None:
        self.held: dict[int, tuple[Value, Tensor]] = {}
        """The value in each memory, and for each element of the memory its place in that value."""
        self.write(recording.input, first := Node(recording.input.values.shape))
        for buffer, values in recording.buffers:
            nothing = Gather(values.shape, first, *torch.zeros(2, 0, dtype=torch.long))
            is_usable = values.is_floating_point() and values.isfinite().all()
            self.write(
                buffer,
                Affine(nothing, shift=_exact(values)) if is_usable else _refusal("a buffer", "of no finite floats"),
            )

    def read(self, tensor: Hidden) -> Value:
        (value, places), shape = self.held[tensor.memory], tensor.values.shape
        places = _view(places, tensor)
        node = value.logits if isinstance(value, _Softmax) else value
        if isinstance(node, NotCertifiable):
            return node
        is_whole = torch.equal(places, torch.arange(node.size))
        if isinstance(value, _Softmax):
            return value if is_whole else _refusal(value.name, "before its last step")
        return reshaped(node, shape) if is_whole else Gather(shape, node, places, torch.arange(len(places)))

    def write(self, tensor: Hidden, value: Value) -> None:
        size = tensor.values.untyped_storage().nbytes() // tensor.values.element_size()
        places, written = torch.arange(size), _view(torch.arange(size), tensor)
        if len(written) == size or tensor.memory not in self.held:
            places[written] = torch.arange(len(written))
        else:
            kept = places[~torch.isin(places, written)]
            (old, sources), new = self.held[tensor.memory], value
            if isinstance(old, Node) and isinstance(new, Node):
                parts = (old, sources[kept], kept), (new, torch.arange(len(written)), written)
                value = Sum(*(Gather([size], *part) for part in parts))
            else:
                value = _first_refusal([old, new])
        self.held[tensor.memory] = value, places

    def add(self, step: Step) -> None:
        """An operation that could tell the model something of its input is refused at once."""
        name, tags = step.operator._schema.name.replace("::", ".").removesuffix("_"), set(step.operator.tags)
        hidden = [one for one in tree_leaves(step.arguments) if isinstance(one, Hidden)]
        deciding = step.arguments["indices"] if name == "aten.index" else hidden
        if torch.Tag.nondeterministic_seeded in tags and not (hidden and "attention" in name):
            raise NotCertifiable(f"it is random ({name})")
        if tags & _DATA_DEPENDENT and any(isinstance(one, Hidden) for one in deciding):
            raise NotCertifiable(f"it branches on its input, or takes a shape from it ({name})")
        if step.written and (step.written != ["self"] or not isinstance(step.arguments["self"], Hidden)):
            raise _refusal(name, "to write into a tensor that was not computed in the same call")
        values = {id(one): self.read(one) for one in hidden}
        takes_integers = any(not one.values.is_floating_point() and one.values.dtype != torch.bool for one in hidden)
        is_pointwise = name.startswith("aten.") and torch.Tag.pointwise in tags
        never_fails = name in COPIES or (
            (is_pointwise or name in _NEVER_FAIL or name in OPERATIONS) and not takes_integers
        )
        if not (never_fails and step.results and all(isinstance(one, Hidden) for one in step.results)):
            raise _refusal(name)
        if step.arguments.get("training"):
            raise _refusal(name, "with the statistics of its own input")
        first, *others = step.results
        self.write(first, _value(name, step, values))
        for other in others:
            self.write(other, _refusal(name, "for more than its first result"))


def _view(memory: Tensor, tensor: Hidden) -> Tensor:
    """The elements of ``memory`` at which the tensor lies, flattened."""
    return memory.as_strided(tensor.values.shape, tensor.values.stride(), tensor.values.storage_offset()).flatten()


def _value(name: str, step: Step, values: dict[int, Value]) -> Value:
    result, given = step.results[0].values, [*values.values()]
    if not all(isinstance(one, Node) for one in given):
        is_idle = name in ("aten.cat", "aten.clone", "aten._to_copy") and result.dtype in (torch.float32, torch.float64)
        if is_idle and len(given) == 1 and isinstance(given[0], _Softmax) and result.numel() == given[0].logits.size:
            return given[0]
        return _first_refusal(given)
    call = _call(step, values)
    try:
        if name in _SOFTMAX and result.shape[call.arguments["dim"]] == result.numel():
            return _Softmax(call.x, name)
        return node_of(name, call)
    except Unsupported as error:
        return _refusal(name, str(error))
    except (RuntimeError, IndexError) as error:
        return _refusal(name, f"in an unforeseen way ({summary(error)})")


def _call(step: Step, values: dict[int, Value]) -> Call:
    given, count = step.arguments, sum(not one.kwarg_only for one in step.operator._schema.arguments)

    def function(*arguments: Any) -> Tensor:
        arguments = tree_map_only(Tensor, torch.clone, arguments) if step.written else arguments
        keywords = dict(zip([*given][count:], arguments[count:], strict=True))
        return tree_leaves(step.operator(*arguments[:count], **keywords))[0]

    exact = tree_map_only(Tensor, _exact, given)
    arguments = tree_map_only(Hidden, lambda one: values[id(one)], exact)
    examples = tree_map_only(Hidden, lambda one: one.values, exact)
    return Call(function, arguments, examples, step.results[0].values)


def _exact(values: Tensor) -> Tensor:
    return values.detach().cpu().double() if values.is_floating_point() else values.cpu()


def _refusal(name: str, use: str = "") -> NotCertifiable:
    familiar = _FAMILIAR.get(name.removeprefix("aten."))
    called = f"{familiar} ({name})" if familiar else name
    return NotCertifiable(f"it uses {f'{called} {use}'.strip()}, for which rsbench has no bounds")


def _first_refusal(values: list[Value]) -> NotCertifiable:
    first = next(one for one in values if not isinstance(one, Node))
    return _refusal(first.name, "before its last step") if isinstance(first, _Softmax) else first


def _graph_of(last: Value | None) -> Graph:
    if not isinstance(last, Node | _Softmax):
        raise last or NotCertifiable("its traced outputs do not depend on its input")
    ordered: dict[Node, None] = {}
    waiting: list[Node] = [Rounded(last.logits if isinstance(last, _Softmax) else last, torch.float32)]
    while waiting:
        if missing := [source for source in waiting[-1].inputs if source not in ordered]:
            waiting += missing
        else:
            ordered.setdefault(waiting.pop())
    if (size := sum(node.size for node in ordered if not isinstance(node, Rounded))) > MOST_VALUES:
        raise NotCertifiable(f"its graph has {size:,} values, and the limit is {MOST_VALUES:,}")
    return Graph([*ordered], isinstance(last, _Softmax) and last.name == "aten._softmax")
