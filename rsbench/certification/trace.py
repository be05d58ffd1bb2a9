"""A model's graph, from PyTorch's own tracing of one sample."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rsbench.certification.graph import Graph
from rsbench.certification.nodes import Node
from rsbench.certification.operations import OPERATIONS, Call, Unsupported
from rsbench.core.compute import full_precision
from rsbench.core.errors import InputError, summary

MOST_VALUES = 2**24
_SOFTMAX = ("_softmax", "_log_softmax")
_OF_THE_SHAPE = ("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty")
_TO_PYTHON = ("numpy", "tolist", "item", "__array__", "__dlpack__", "__float__", "__int__", "__index__", "__set__")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_FAMILIAR = {"native_layer_norm": "LayerNorm", "native_group_norm": "GroupNorm", "gelu": "GELU", "silu": "SiLU"}
_FAMILIAR |= {"elu": "ELU", "softplus": "Softplus", "mkldnn_rnn_layer": "LSTM", "_prelu_kernel": "PReLU"}


class NotCertifiable(InputError):
    """The text is a clause that names the operation."""


@dataclass(frozen=True)
class _Softmax:
    """As the last operation it keeps the order of the classes, and so needs no bounds."""

    logits: Node
    name: str


class _Untraced(TorchFunctionMode):
    """Notes the tensors whose values leave PyTorch's dispatcher. They would come back as constants."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, given = getattr(function, "__name__", ""), [*arguments, *(keywords or {}).values()]
        leaving = [one for one in given if name in _TO_PYTHON or (name in _FROM_LISTS and not isinstance(one, Tensor))]
        self.seen += [(name, one) for one in tree_leaves(leaving) if isinstance(one, Tensor)]
        return function(*arguments, **keywords or {})


def trace(function: Callable[[Tensor], Tensor], x: Tensor) -> Graph:
    """``x`` is [1, ...]. An operation that the outputs depend on is in the graph, or is refused."""
    from torch.fx.experimental.proxy_tensor import make_fx

    untraced, record = _Untraced(), partial(make_fx, _error_on_data_dependent_ops=False)  # the reader judges those

    def watched(x: Tensor) -> list[Tensor]:
        with untraced:
            scores = function(x)
        return [scores, *(tensor for _, tensor in untraced.seen)]

    with torch.no_grad(), full_precision(x.device):
        try:
            reader = _Reader(record(torch.func.functionalize(record(watched)(x.clone())))(x.clone()))
        except Exception as error:
            raise NotCertifiable(f"PyTorch cannot trace it ({summary(error)})") from error
        reader.run(x.clone())
    scores, *others = reader.outputs
    for name in (name for (name, _), node in zip(untraced.seen, others, strict=True) if node):
        raise NotCertifiable(f"values that depend on its input go through Python ({name}), where tracing cannot follow")
    return _graph_of(scores)


class _Reader(fx.Interpreter):
    """Runs the traced operations. Those that do not depend on the input leave only their values."""

    outputs: list[Node | _Softmax | NotCertifiable | None]

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.nodes: dict[fx.Node, Node | _Softmax | NotCertifiable] = {}

    def run_node(self, step: fx.Node) -> Any:
        result = super().run_node(step)
        if "empty" in _name(step):  # circular padding fills one by parts, and a NaN left in it would spread
            result = torch.zeros_like(result)
        tags, deciding = set(getattr(step.target, "tags", ())), step.args[_name(step) == "index" :]
        if tags & _DATA_DEPENDENT and any(
            one in self.nodes for one in tree_leaves(deciding) if isinstance(one, fx.Node)
        ):
            raise NotCertifiable(f"it branches on its input, or takes a shape from it (aten.{_name(step)})")
        if torch.Tag.nondeterministic_seeded in tags and "attention" not in _name(step):
            raise NotCertifiable(f"it is random ({_name(step)})")
        if step.op == "placeholder":
            self.nodes[step] = Node(result.shape)
        elif step.op == "output":
            self.outputs = [self.nodes.get(one) for one in tree_leaves(step.args)]
        elif _name(step) not in _OF_THE_SHAPE and self.nodes.keys() & step.all_input_nodes:
            self.nodes[step] = self._read(step, result)
        return result

    def _read(self, step: fx.Node, result: Any) -> Node | _Softmax | NotCertifiable:
        """A refusal is handed on, and raised only if it reaches the class scores."""
        part: Any = None
        if step.target is operator.getitem:
            step, part = step.args  # type: ignore[assignment]
        name, given = _name(step), [self.nodes[one] for one in step.all_input_nodes if one in self.nodes]
        for earlier in given:
            if isinstance(earlier, _Softmax) and OPERATIONS.get(name) is not OPERATIONS["view"]:
                is_idle = name in ("cat", "slice") and len(given) == 1 and result.numel() == earlier.logits.size
                return earlier if is_idle else _refusal(earlier.name, "before its last step")
            if not isinstance(earlier, Node):
                return earlier
        if not isinstance(result, Tensor):
            return _refusal(name)
        call = self._call(step, part, result)
        if name in _SOFTMAX and result.shape[call.arguments["dim"]] == result.numel():
            return _Softmax(call.x, name)
        try:
            if (
                name not in OPERATIONS
                or not result.is_floating_point()
                or (part and OPERATIONS[name] is not OPERATIONS["split"])
            ):
                raise Unsupported
            return OPERATIONS[name](call)
        except Unsupported as error:
            return _refusal(name, str(error))
        except (RuntimeError, IndexError) as error:
            return _refusal(name, f"in an unforeseen way ({summary(error)})")

    def _call(self, step: Any, part: int | None, result: Tensor) -> Call:
        schema = step.target._schema.arguments
        given = {one.name: one.default_value for one in schema} | step.kwargs
        given |= {one.name: value for one, value in zip(schema, step.args, strict=False)}
        given = {name: [*value] if isinstance(value, list) else value for name, value in given.items()}

        def function(*values: Any) -> Tensor:
            count = sum(not one.kwarg_only for one in schema)
            found = step.target(*values[:count], **dict(zip([*given][count:], values[count:], strict=True)))
            return found if part is None else found[part]

        arguments = tree_map_only(fx.Node, lambda one: self.nodes.get(one) or _exact(self.env[one]), given)
        return Call(function, arguments, tree_map_only(fx.Node, lambda one: _exact(self.env[one]), given), result)


def _exact(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().cpu().double() if value.is_floating_point() else value.cpu()


def _name(step: fx.Node) -> str:
    return getattr(step.target, "__name__", "").partition(".")[0]


def _refusal(name: str, use: str = "") -> NotCertifiable:
    called = f"{_FAMILIAR[name]} (aten.{name})" if name in _FAMILIAR else f"aten.{name}"
    return NotCertifiable(f"it uses {called}{f' {use}' * bool(use)}, for which rsbench has no bounds")


def _graph_of(last: Node | _Softmax | NotCertifiable | None) -> Graph:
    if not isinstance(last, Node | _Softmax):
        raise last or NotCertifiable("its traced outputs do not depend on its input")
    ordered: dict[Node, None] = {}
    waiting = [last.logits if isinstance(last, _Softmax) else last]
    while waiting:
        if missing := [source for source in waiting[-1].inputs if source not in ordered]:
            waiting += missing
        else:
            ordered.setdefault(waiting.pop())
    if (size := sum(node.size for node in ordered)) > MOST_VALUES:
        raise NotCertifiable(f"its graph has {size:,} values, and the limit is {MOST_VALUES:,}")
    return Graph([*ordered], isinstance(last, _Softmax) and last.name == "_softmax")
