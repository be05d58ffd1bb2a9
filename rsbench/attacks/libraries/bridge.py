"""What both libraries need: a plain module to attack, and a walk along the ε grid."""

import ast
import contextlib
import inspect
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.attacks.arena import Arena
from rsbench.core.compute import is_out_of_memory
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.seeds import seeded
from rsbench.core.threat import Threat

_PADDED_CLASSES = 4  # the DLR losses read the third and fourth largest outputs
_PADDING_GAP = 10.0
_SMALLEST_L2_SIDE = 10
_NEED_SQUARE_IMAGES = ("Square", "SquareAttack", "AutoAttack")  # they get a square canvas; the model sees a corner


class Exposed(nn.Module):
    """Pixels to log-probabilities, which the libraries take for logits. Every pass is counted.

    The model is not a submodule, so a library's ``train()``, ``to()`` and ``zero_grad()`` do not reach it.
    """

    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self.arena = arena
        self.n_classes = max(arena.target.model.n_classes, _PADDED_CLASSES)
        self.anchor = nn.Parameter(arena.x.new_zeros(()), requires_grad=False)  # tells libraries the device
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.arena.x.shape[2:]
        return _Counted.apply(x[:, :, :height, :width].to(self.anchor), self)  # HopSkipJump sends float64

    def log_probs(self, x: Tensor) -> Tensor:
        target = self.arena.target
        draws = target.fresh_draws()
        self.arena.tally.count(forwards=len(x) * max(1, len(draws)))
        if not len(x):
            return x.new_zeros(0, self.n_classes)
        log_probs = target.model.log_probs(target.model(x, draws))
        missing = self.n_classes - log_probs.shape[1]
        # Classes that can never win, for attacks that crash on two or three.
        losers = log_probs.detach().amin(1, keepdim=True) - _PADDING_GAP * torch.arange(1, missing + 1).to(log_probs)
        return torch.cat([log_probs, losers], dim=1)


class _Counted(torch.autograd.Function):
    """Gives input gradients only, so none is left on a weight. A missing or NaN gradient is zero."""

    @staticmethod
    def forward(context: Any, x: Tensor, exposed: Exposed) -> Tensor:
        before = exposed.arena.tally.forwards
        with torch.set_grad_enabled(context.needs_input_grad[0]):
            context.x = x.detach().requires_grad_(context.needs_input_grad[0])
            context.outputs = exposed.log_probs(context.x)
        context.tally, context.passes = exposed.arena.tally, exposed.arena.tally.forwards - before
        return context.outputs.detach().clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        context.tally.count(backwards=context.passes)
        if not context.outputs.requires_grad:
            return torch.zeros_like(context.x), None
        (gradient,) = torch.autograd.grad(
            context.outputs, context.x, upstream, retain_graph=True, allow_unused=True, materialize_grads=True
        )
        return gradient.nan_to_num(0.0).contiguous(), None


@dataclass(frozen=True)
class Call:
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
        for key in self.options.keys() & reserved:
            raise InputError(f"{self}: rsbench sets {key} itself. Leave it out, and use --eps and --norm.")
        for key in self.options.keys() - parameters.keys():
            allowed = [name for name in list(parameters)[2:] if name not in reserved]
            raise unknown(f"option of {self.library}:{self.name}", key, allowed or ["(it has none)"])
        return parameters


def parse_call(text: str) -> Call:
    library, _, rest = text.partition(":")
    try:
        node = ast.parse(rest.strip(), mode="eval").body
        if isinstance(node, ast.Name):
            return Call(library, node.id, {})
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.args:
            return Call(library, node.func.id, {str(word.arg): _literal(word.value) for word in node.keywords})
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


Proposer = Callable[[Exposed, Threat, Tensor, Tensor, int], Tensor]
"""(model, threat, x, true labels, seed) to a point for each sample."""


def walk_grid(arena: Arena, call: Call, propose: Proposer, bounded: bool) -> None:
    """Up the grid, on the survivors. An attack that takes no ε runs once, and its points serve every ball."""
    exposed, points = Exposed(arena), arena.x

    def run(threat: Threat, x: Tensor, labels: Tensor) -> tuple[Tensor]:
        seed = int(torch.randint(2**31, (), generator=arena.generator))
        height, width = x.shape[2:]
        if call.name in _NEED_SQUARE_IMAGES:
            side = max(height, width)
            if threat.norm == "l2":  # their patterns do not fit small odd sides, and are NaN on tiny ones
                side = max(side + side % 2, _SMALLEST_L2_SIDE)
            x = F.pad(x, (0, side - width, 0, side - height))
        try:
            # Both libraries draw from the global generators, reseed them, and print.
            with seeded(seed, x.device), torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()):
                found = propose(exposed, threat, x.clone(), labels.clone(), seed)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{call} failed inside the library ({summary(error)}). Check its options, or choose another attack."
            ) from error
        return (found.detach().to(x)[:, :, :height, :width],)

    for level, threat in enumerate(arena.grid):
        rows, levels = arena.unbroken_at(level)
        if not len(rows):
            return
        if bounded or level == 0:
            (points,) = arena.target.batcher.map(partial(run, threat), arena.x[rows], arena.labels[rows])
        # The judge refuses what lies outside the ball, even if only by a library's rounding.
        inside = arena.balls(rows, levels).project(points if bounded else points[rows])
        arena.tally.flag("nan_point", rows, inside.isnan().flatten(1).any(1))
        arena.judge.submit(rows, inside, levels)
