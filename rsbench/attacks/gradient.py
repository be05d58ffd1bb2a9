"""The white-box attacks that people conventionally run, and ``margin``, which saturation does not stop."""

from fractions import Fraction

import torch
from torch import Tensor

from rsbench.attacks import objectives
from rsbench.attacks.arena import Arena
from rsbench.attacks.climb import Watcher, climb, cosine
from rsbench.attacks.target import Objective

PUBLISHED_STEPS = 10
PUBLISHED_STEP = Fraction(1, 255)


def fgsm(arena: Arena) -> None:
    """One step of ε on the cross-entropy (Goodfellow et al. 2015). One gradient serves every ε."""
    rows = arena.rows
    gradient = arena.target.look(arena.x, rows, objectives.cross_entropy(arena.labels)).gradient
    for level in range(len(arena.grid)):
        levels = torch.full_like(rows, level)
        arena.judge.submit(rows, arena.balls(rows, levels).step(arena.x, gradient, 1.0), levels)


def pgd_published(arena: Arena) -> None:
    """The RS-NN paper's protocol: 10 steps of 1/255 on the model's own loss. It reaches no further than 10/255."""
    first, points, at_full_reach = _own_gradient(arena, arena.x), arena.x, False
    for level, threat in enumerate(arena.grid):
        if not at_full_reach:  # from there on no ball constrains it, so the path is the same
            points = _last_iterate(arena, level, first, float(PUBLISHED_STEP / threat.eps))
        at_full_reach = threat.eps >= PUBLISHED_STEPS * PUBLISHED_STEP
        arena.judge.submit(arena.rows, points, torch.full_like(arena.labels, level))


def pgd_own(arena: Arena) -> None:
    """The published protocol with steps of ε/4, so that it reaches any ε."""
    first = _own_gradient(arena, arena.x)
    for level in range(len(arena.grid)):
        arena.judge.submit(arena.rows, _last_iterate(arena, level, first, 0.25), torch.full_like(arena.labels, level))


def _own_gradient(arena: Arena, x: Tensor) -> Tensor:
    one_draw = arena.target.fresh_draws(1)  # the protocol has no EOT
    return arena.target.look(x, arena.rows, objectives.own_loss(arena.labels), one_draw).gradient


def _last_iterate(arena: Arena, level: int, first_gradient: Tensor, size: float) -> Tensor:
    balls = arena.balls(arena.rows, torch.full_like(arena.labels, level))
    x = balls.step(arena.x, first_gradient, size)
    for _ in range(PUBLISHED_STEPS - 1):
        x = balls.step(x, _own_gradient(arena, x), size)
    return x


def pgd(arena: Arena) -> None:
    """Cross-entropy from a random start, in steps of 2.5ε/steps (Madry et al. 2018)."""
    sweep(arena, objectives.cross_entropy(arena.labels), pgd_sizes(arena.knobs.steps))


def pgd_sizes(steps: int) -> list[float]:
    return [2.5 / steps] * steps


def margin(arena: Arena) -> None:
    """The margin of the class scores from a random start, in steps that fall from ε to 0."""
    sweep(arena, objectives.margin(arena.labels), cosine(arena.knobs.steps))


def sweep(arena: Arena, objective: Objective, sizes: list[float], watch: Watcher | None = None) -> None:
    """Up the grid. A broken sample stays broken, so each ε attacks only the survivors of the last."""
    for level in range(len(arena.grid)):
        rows, levels = arena.unbroken_at(level)
        if len(rows):
            start = arena.balls(rows, levels).random_point(arena.generator)
            climb(arena, rows, levels, start, [(objective, size) for size in sizes], watch)
