"""What other people's attacks need: a plain module to attack, and a sweep of the ε grid."""

import ast
import contextlib
import inspect
import io
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.attacks.context import AttackContext
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.libraries.frame import UnitFrame
from rsbench.attacks.losses import cross_entropy
from rsbench.attacks.oracle import ModelOracle
from rsbench.core.compute import is_out_of_memory
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.seeds import seeded
from rsbench.threats import Threat

_PADDED_CLASSES = 4  # the DLR losses read the third and fourth largest outputs
_PADDING_GAP = 10.0
_SMALLEST_L2_SIDE = 10
_NEED_SQUARE_IMAGES = ("Square", "SquareAttack", "AutoAttack")  # they get a square canvas; the model sees a corner


class CountedModule(nn.Module):
    """The model as a plain module, whose outputs are ``read`` of its raw ones. Every pass is counted.

    The model is not a submodule, so ``train()``, ``to()`` and ``zero_grad()`` do not reach it.
    """

    def __init__(self, context: AttackContext, read: Callable[[Tensor], Tensor], least_classes: int = 0) -> None:
        super().__init__()
        self.context, self.read = context, read
        self.n_classes = max(context.oracle.model.n_classes, least_classes)
        self.restored: Callable[[Tensor], Tensor] = lambda x: x
        """From what a library sends to what the model takes."""
        self.anchor = nn.Parameter(context.x.new_zeros(()), requires_grad=False)  # tells libraries the device
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        # HopSkipJump sends float64, and ART knows no MPS, so there it works on the CPU.
        return _Counted.apply(self.restored(x.to(self.context.x.dtype).to(self.context.x.device)), self).to(x.device)

    def scores(self, x: Tensor) -> Tensor:
        oracle = self.context.oracle
        draws = oracle.fresh_draws()
        oracle.counter.count(forwards=len(x) * max(1, len(draws)))
        if not len(x):
            return x.new_zeros(0, self.n_classes)
        scores = self.read(oracle.model(x, draws))
        missing = self.n_classes - scores.shape[1]
        # Classes that can never win, for attacks that crash on two or three.
        losers = scores.detach().amin(1, keepdim=True) - _PADDING_GAP * torch.arange(1, missing + 1).to(scores)
        return torch.cat([scores, losers], dim=1)


class _Counted(torch.autograd.Function):
    """Gives input gradients only, so none is left on a weight. A missing or NaN gradient is zero."""

    @staticmethod
    def forward(context: Any, x: Tensor, module: CountedModule) -> Tensor:
        before = module.context.counter.forwards
        with torch.set_grad_enabled(context.needs_input_grad[0]):
            context.x = x.detach().requires_grad_(context.needs_input_grad[0])
            context.outputs = module.scores(context.x)
        context.counter, context.passes = module.context.counter, module.context.counter.forwards - before
        return context.outputs.detach().clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        if not context.outputs.requires_grad:
            return torch.zeros_like(context.x), None
        context.counter.count(backwards=context.passes)
        (gradient,) = torch.autograd.grad(
            context.outputs, context.x, upstream, retain_graph=True, allow_unused=True, materialize_grads=True
        )
        return gradient.nan_to_num(0.0).contiguous(), None


@dataclass(frozen=True)
class LibraryCall:
    """``LIBRARY:NAME`` or ``LIBRARY:NAME(option=value, ...)``."""

    library: str
    name: str
    options: dict[str, Any]

    def __str__(self) -> str:
        options = ",".join(f"{key}={value!r}" for key, value in sorted(self.options.items()))
        return f"{self.library}:{self.name}" + (f"({options})" if options else "")

    def check_options(self, kind: type, reserved: set[str]) -> Mapping[str, inspect.Parameter]:
        """The attack's parameters, once it is sure that the user's options are among them."""
        parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
        if key := min(self.options.keys() & reserved, default=""):
            raise InputError(f"{self}: rsbench sets {key} itself. Leave it out, and use --eps and --norm.")
        if key := min(self.options.keys() - parameters.keys(), default=""):
            allowed = [name for name in list(parameters)[2:] if name not in reserved]
            raise unknown(f"option of {self.library}:{self.name}", key, allowed or ["(it has none)"])
        return parameters

    def check_norm(self, orders: Collection[float | None], norm: type[Threat]) -> None:
        """Its points would be projected on a ball that they were not made for, and break next to nothing."""
        if norm.order not in orders:
            raise InputError(f"{self} does not attack in {norm.symbol}. Choose another attack, or another --norm.")

    def arguments(
        self, parameters: Mapping[str, inspect.Parameter], ours: dict[str, Any], radius: str, step: str
    ) -> Any:
        """The user's options over those of ``ours`` that apply. The default step is scaled with ε."""
        if radius in parameters and step in parameters:
            ours[step] = parameters[step].default / parameters[radius].default * ours[radius]
        return {name: value for name, value in ours.items() if name in parameters} | self.options


def parse_call(text: str) -> LibraryCall:
    library, _, rest = text.partition(":")
    try:
        node = ast.parse(rest.strip(), mode="eval").body
        if isinstance(node, ast.Name):
            return LibraryCall(library, node.id, {})
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.args:
            return LibraryCall(library, node.func.id, {str(word.arg): _literal(word.value) for word in node.keywords})
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError):
        pass
    raise InputError(f"Cannot read the attack {text!r}. Write it as '{library}:NAME(option=value, ...)', in quotes.")


def _literal(node: ast.expr) -> Any:
    """Nothing is evaluated but literals, ``2/255``, and bare words, which are text."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _literal(node.left) / _literal(node.right)
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)


@contextlib.contextmanager
def isolated(context: AttackContext) -> Iterator[int]:
    """With gradients on and the global generators seeded, since other people's attacks draw from those."""
    seed = int(torch.randint(2**31, (), generator=context.generator))
    with seeded(seed, context.x.device), torch.enable_grad():
        yield seed


Proposer = Callable[[CountedModule, float, Tensor, Tensor, int], Tensor]
"""(model, ε, x, true labels, seed) to a point for each sample."""


def sweep(context: AttackContext, call: LibraryCall, propose: Proposer, bounded: bool) -> None:
    """Up the grid, on the unbroken samples. An attack that takes no ε runs once, and its points serve every ball."""
    frame = UnitFrame(context.x, context.grid)
    height, width = frame.shown(context.x[:1]).shape[2:]
    module = CountedModule(context, context.oracle.model.log_probs, _PADDED_CLASSES)
    module.restored = lambda images: frame.restored(images[..., :height, :width])

    def run(eps: float, x: Tensor, labels: Tensor) -> tuple[Tensor]:
        x = frame.shown(x)
        if call.name in _NEED_SQUARE_IMAGES:
            side = max(height, width)
            if context.grid.norm.order == 2:  # their patterns do not fit small odd sides, and are NaN on tiny ones
                side = max(side + side % 2, _SMALLEST_L2_SIDE)
            x = F.pad(x, (0, side - width, 0, side - height))
        try:
            with isolated(context) as seed, contextlib.redirect_stdout(io.StringIO()):
                return (
                    module.restored(propose(module, frame.radius(eps), x.clone(), labels.clone(), seed).detach().to(x)),
                )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{call} failed inside the library ({summary(error)}). Check its options, or choose another attack."
            ) from error

    for rows, levels in context.unbroken():
        if bounded or levels[0] == 0:
            at_eps = partial(run, float(context.grid.eps[levels[0]]))
            (points,) = context.oracle.batcher.map(at_eps, context.x[rows], context.labels[rows])
        # The judge refuses what lies outside the ball, even if only by a library's rounding.
        inside = context.threat(rows, levels).project(points if bounded else points[rows])
        context.counter.flag("nan_point", rows, inside.isnan().flatten(1).any(1))
        context.judge.submit(rows, inside, levels)
    _compare_with_one_step(context)


def flag_missing_gradients(context: AttackContext) -> tuple[ModelOracle, Tensor]:
    """Of an attack's survivors, in case it follows them. Gives an oracle that counts apart, and the gradient."""
    oracle = replace(context.oracle, counter=QueryCounter(len(context.x), context.x.device))
    gradient, survive = (
        oracle.query(context.x, context.rows, cross_entropy).gradient,
        context.judge.level == len(context.grid),
    )
    context.counter.flag("zero_gradient", context.rows, oracle.counter.flags["zero_gradient"] & survive)
    return oracle, gradient


def _compare_with_one_step(context: AttackContext) -> None:
    """Flags what FGSM breaks and the library did not, since its defaults may suit another ε."""
    (oracle, gradient), rows, shown = flag_missing_gradients(context), context.rows, 0
    for level in range(len(context.grid)):
        broken = oracle.query(context.threat(rows, level).step(context.x, gradient, 1.0), rows).margin >= 0
        if int((missed := broken & (context.judge.level > level)).sum()) > max(shown, int(broken.sum()) / 2):
            context.counter.flags["weaker_than_fgsm"], shown = missed, int(missed.sum())
