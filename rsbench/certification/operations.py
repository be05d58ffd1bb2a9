"""Each supported operation of PyTorch's dispatcher, as nodes. An argument that depends on the input is a `Node`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rsbench.certification.activations import RELU, SIGMOID
from rsbench.certification.nodes import (
    Affine,
    Convolution,
    Gather,
    Matmul,
    Maximum,
    Node,
    Nonlinear,
    Reshape,
    Rounded,
    Sum,
    padded,
)


class Unsupported(Exception):
    """Its text says which use of the operation, if others are supported."""


@dataclass(frozen=True)
class Call:
    """``arguments`` are in the order of the schema. ``examples`` are the same, with a tensor for each node."""

    function: Callable[..., Tensor]
    arguments: Mapping[str, Any]
    examples: Mapping[str, Any]
    result: Tensor

    @property
    def x(self) -> Node:
        """The first argument, for an operation in which no other may depend on the input."""
        first, *others = self.arguments.values()
        if any(isinstance(other, Node) for other in tree_leaves(others)):
            raise Unsupported("with weights that depend on the input")
        return first

    @property
    def example(self) -> Tensor:
        return next(iter(self.examples.values()))

    def on(self, x: Tensor) -> Tensor:
        """Computed in the model's own type."""
        return self.function(x.to(self.result.dtype), *[*self.examples.values()][1:]).double()

    def by_channel(self, name: str, default: float) -> Tensor:
        value = self.arguments[name]
        return (torch.tensor(default).double() if value is None else value).view(-1, *[1] * (self.result.ndim - 2))


def reshaped(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == padded(shape) else Reshape(shape, x)


def _broadcast(x: Node, shape: Sequence[int]) -> Node:
    places = torch.arange(x.size).view(x.shape).expand(padded(shape)).flatten()
    return reshaped(x, shape) if len(places) == x.size else Gather(shape, x, places, torch.arange(len(places)))


def _combined(shape: Sequence[int], *terms: tuple[Any, Any]) -> Node:
    """Σ factor·term."""
    nodes = [Affine(_broadcast(term, shape), factor) for factor, term in terms if isinstance(term, Node)]
    shift = sum(factor * term for factor, term in terms if not isinstance(term, Node))
    return Affine(Sum(*nodes) if len(nodes) > 1 else nodes[0], shift=shift)


def _add(call: Call, sign: int = 1, order: int = 1) -> Node:
    first, second = [call.arguments["self"], call.arguments["other"]][::order]
    return _combined(call.result.shape, (1, first), (sign * call.arguments["alpha"], second))


def _multiply(call: Call) -> Node:
    x, factor = sorted(call.arguments.values(), key=lambda one: not isinstance(one, Node))
    if isinstance(factor, Node):
        raise Unsupported("of two values that depend on the input")
    return _combined(call.result.shape, (factor, x))


def _divide(call: Call) -> Node:
    if call.arguments.get("rounding_mode") or isinstance(call.arguments["other"], Node):
        raise Unsupported("with rounding, or by a value that depends on the input")
    return _combined(call.result.shape, (1 / call.arguments["other"], call.x))


def _product(left: Any, right: Any) -> Node:
    if isinstance(left, Node) == isinstance(right, Node):
        raise Unsupported("unless just one of its two matrices depends on the input")
    constant = right if isinstance(left, Node) else left
    matrix = constant[0] if constant.ndim == 3 else constant
    if not (constant == matrix).all():
        raise Unsupported("with several constant matrices")
    return Matmul(left, matrix.T) if isinstance(left, Node) else Matmul(right, matrix, -2)


def _with_vector(call: Call) -> Node:
    x, constant = sorted(call.arguments.values(), key=lambda one: not isinstance(one, Node))
    if isinstance(constant, Node):
        raise Unsupported("of two values that depend on the input")
    return reshaped(Matmul(x, torch.atleast_2d(constant)), call.result.shape)


def _addmm(call: Call) -> Node:
    bias, left, right, beta, alpha = call.arguments.values()
    return _combined(call.result.shape, (alpha, _product(left, right)), (beta, bias))


def _convolution(call: Call) -> Node:
    _, weight, _, *options = [*call.arguments.values()][:9]
    options = [one * (weight.ndim - 2) if isinstance(one, list) and len(one) == 1 else one for one in options]
    return Affine(Convolution(call.result.shape, call.x, weight, options), shift=call.by_channel("bias", 0))


def _batch_norm(call: Call) -> Node:
    if call.arguments.get("running_var") is None:
        raise Unsupported("with the statistics of its own input")
    eps = call.arguments.get("eps", call.arguments.get("epsilon"))
    scale = call.by_channel("weight", 1) / (call.by_channel("running_var", 1) + eps).sqrt()
    return Affine(Affine(call.x, shift=-call.by_channel("running_mean", 0)), scale, call.by_channel("bias", 0))


def _moved(call: Call) -> Node:
    """An operation that only copies values is run on their places, in the model's type, which may round its indices."""
    arguments, examples = [*call.arguments.values()], [*call.examples.values()]

    def run(nth: int) -> Tensor:
        seen = iter(range(len(nodes)))

        def value(given: Any, example: Any) -> Any:
            if not isinstance(given, Node):
                return given
            places = torch.arange(1, given.size + 1).to(example.dtype).view(example.shape)
            return places if next(seen) == nth else 0 * places

        return call.function(*tree_map(value, arguments, examples)).double()

    nodes, terms = [one for one in tree_leaves(arguments) if isinstance(one, Node)], []
    constant = run(-1)
    if not constant.isfinite().all():
        raise Unsupported("with an infinite constant")
    for nth, node in enumerate(nodes):
        places = (run(nth) - constant).flatten().long() - 1
        if len(places) == node.size and torch.equal(places, torch.arange(node.size)):
            return reshaped(node, call.result.shape)
        terms.append(Gather(call.result.shape, node, places[places >= 0], (places >= 0).nonzero()[:, 0]))
    return Affine(Sum(*terms), shift=constant.to(call.result.dtype).double())


def _summed(call: Call, is_mean: bool = False) -> Node:
    shape, axes = call.example.shape, call.arguments.get("dim") or range(call.example.ndim)
    kept = [1 if axis in {one % len(shape) for one in axes} else side for axis, side in enumerate(shape)]
    targets = torch.arange(call.result.numel()).view(kept).expand(shape).flatten()
    total = Gather(call.result.shape, call.x, torch.arange(len(targets)), targets)
    return Affine(total, total.size / len(targets) if is_mean else 1)


def _separable(call: Call) -> Node:
    """A linear operation that treats each plane alike, down and across in turn. Its two matrices are measured."""
    height, width = call.example.shape[-2:]
    across = call.on(torch.eye(width)[:, None, None].expand(-1, 1, height, -1))[:, 0, 0].T
    down = call.on(torch.eye(height)[:, None, :, None].expand(-1, 1, -1, width))[:, 0, :, 0].T
    return Matmul(Matmul(call.x, across), down / down[0].sum(), -2)


def _larger(a: Node, b: Node, difference: Node | None = None) -> Node:
    return Maximum(b, Nonlinear(Rounded(difference or Sum(a, Affine(b, -1)), None), RELU), a)


def _extreme(call: Call, sign: int) -> Node:
    """Of two operands."""
    a, b = sorted(call.arguments.values(), key=lambda one: not isinstance(one, Node))
    if not isinstance(b, Node):
        return _limited(_broadcast(a, call.result.shape), sign, b, call.result.dtype)
    return Affine(_larger(*(_combined(call.result.shape, (sign, one)) for one in (a, b))), sign)


def _greatest(call: Call) -> Node:
    """Along some axes, by halving them."""
    if "other" in call.arguments:
        return _extreme(call, 1)
    given, ndim = call.arguments.get("dim", ()), call.example.ndim
    axes = [given] if isinstance(given, int) else given or [*range(ndim)]
    x, count = call.x, call.result.numel()
    places = torch.arange(x.size).view(call.example.shape).movedim(axes, [*range(len(axes))]).reshape(-1, count)
    while len(places) > 1 or x is call.x:
        half = (len(places) + 1) // 2
        pair = (
            Gather((half, count), x, part.flatten(), torch.arange(half * count))
            for part in (places[:half], places[-half:])
        )
        x, places = _larger(*pair), torch.arange(half * count).view(half, count)
    return reshaped(x, call.result.shape)


def _max_pool(call: Call) -> Node:
    """Across and then down, as maxima of pairs. The windows are measured too."""
    x = call.x
    for axis in (-1, -2):
        probes = torch.eye(call.example.shape[axis])[:, None].unsqueeze(-3 - axis)
        probes = probes.expand(-1, 1, *call.example.shape[-2:])
        inside = call.on(probes).amax(-3 - axis)[:, 0].T > 0
        ranks, counts = inside.cumsum(1), inside.sum(1, keepdim=True)
        picks = [(inside & (ranks == counts.clamp_max(k + 1))).double() for k in range(int(counts.max()))]
        parts = [Matmul(x, pick, axis) for pick in picks]
        paired = [
            _larger(parts[k], parts[k + 1], Matmul(x, picks[k] - picks[k + 1], axis))
            for k in range(0, len(picks) - 1, 2)
        ]
        x = reduce(_larger, paired + parts[2 * len(paired) :])
    return x


def _limited(x: Node, sign: int, limit: Any, dtype: torch.dtype) -> Node:
    """At least ``limit``; with a ``sign`` of −1, at most. A limit that is far away is never added to x."""
    largest = torch.finfo(dtype).max
    least = sign * torch.as_tensor(limit, dtype=torch.float64).clamp(-largest, largest).to(dtype).double()
    x = Affine(x, sign)
    if (least < 0).any():
        return Affine(_larger(Affine(x, 0, least), x), sign)
    return Affine(Nonlinear(Rounded(Affine(x, 1, -least), None), RELU), sign, sign * least)


def _clamp(call: Call) -> Node:
    given, x = {name.removesuffix("_val"): value for name, value in call.arguments.items()}, call.x
    for sign, limit in ((1, given.get("min")), (-1, given.get("max"))):
        if limit is not None:
            x = _limited(x, sign, limit, call.result.dtype)
    return x


def _leaky_relu(call: Call) -> Node:
    slope = call.arguments["negative_slope"]
    return _combined(call.result.shape, (slope, call.x), (1 - slope, Nonlinear(call.x, RELU)))


Rule = Callable[[Call], Node]


def _by_name(groups: Mapping[str, Rule]) -> dict[str, Rule]:
    return {f"aten.{name}": rule for names, rule in groups.items() for name in names.split()}


COPIES = _by_name(
    {
        "clone _to_copy": lambda call: call.x,
        "repeat cat stack flip roll constant_pad_nd reflection_pad1d replication_pad1d copy fill zero pixel_shuffle "
        "pixel_unshuffle upsample_nearest1d": _moved,
    }
)
_EXACT = COPIES | _by_name(
    {
        "index index_select": _moved,
        "neg": lambda call: Affine(call.x, -1),
        "max_pool2d_with_indices max_pool2d adaptive_max_pool2d": _max_pool,
        "max amax": _greatest,
        "maximum": partial(_extreme, sign=1),
        "minimum": partial(_extreme, sign=-1),
        "relu": lambda call: Nonlinear(call.x, RELU),
        "clamp clamp_min clamp_max hardtanh": _clamp,
    }
)
OPERATIONS = _EXACT | _by_name(
    {
        "add": _add,
        "sub": partial(_add, sign=-1),
        "rsub": partial(_add, sign=-1, order=-1),
        "mul": _multiply,
        "div": _divide,
        "mv dot": _with_vector,
        "mm bmm": lambda call: _product(*call.arguments.values()),
        "addmm": _addmm,
        "convolution _convolution": _convolution,
        "native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm miopen_batch_norm": _batch_norm,
        "sum": _summed,
        "mean": partial(_summed, is_mean=True),
        "avg_pool2d _adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d "
        "_upsample_bilinear2d_aa reflection_pad2d replication_pad2d": _separable,
        "leaky_relu": _leaky_relu,
        "sigmoid": lambda call: Nonlinear(call.x, SIGMOID),
        "tanh": lambda call: Affine(Nonlinear(Affine(call.x, 2), SIGMOID), 2, -1),
    }
)


def node_of(name: str, call: Call) -> Node:
    """The operation's result, with an allowance for its rounding unless it only chooses among its inputs."""
    if name not in OPERATIONS:
        raise Unsupported
    if (dtype := call.result.dtype) not in (torch.float32, torch.float64):
        raise Unsupported(f"with results of {dtype}")
    numbers = [
        one
        for one in tree_leaves(call.arguments)
        if isinstance(one, float) or (isinstance(one, Tensor) and not one.ndim)
    ]
    exact = torch.tensor([*map(float, numbers)], dtype=torch.float64)
    if name not in _EXACT and not torch.allclose(exact.to(dtype).double(), exact, torch.finfo(dtype).eps, 0):
        raise Unsupported(f"with a number that {dtype} cannot hold")
    node, given = OPERATIONS[name](call), zip(*map(tree_leaves, (call.arguments, call.examples)), strict=True)
    narrows = any(isinstance(one, Node) and example.dtype.itemsize > dtype.itemsize for one, example in given)
    return node if name in _EXACT and not narrows else Rounded(node, dtype)
