"""The cascade's stages. Each attacks the given rows at their frontier levels, for ``length`` steps or queries."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks import objectives
from rsbench.attacks.climb import climb, cosine
from rsbench.attacks.frontier import Frontier
from rsbench.attacks.square import search
from rsbench.attacks.target import Look, Objective

_DIVERSIFYING_STEPS = 2
_FIRST_POLISH = 0.25  # of ε
_SHRINKING_SHARE = 0.75  # of the steps; the rest are inside the true ball
_FIRST_SHRINK = (3.0, 10.0)  # the range, in radii, of the first step
_WARM_SPAN = (0.005, 1.0)  # of Square's schedule: its largest squares would only undo a good start
_PROBE_SPAN = (0.0, 0.05)


def _climb(front: Frontier, rows: Tensor, start: Tensor, plan: list[tuple[Objective, float]]) -> None:
    if len(rows):
        climb(front.arena, rows, front.level[rows], start, plan, front.watch)


def _search(front: Frontier, rows: Tensor, queries: int, start: Tensor | None, span: tuple[float, float]) -> None:
    def best_margin(look: Look, these: Tensor) -> Tensor:
        return front.margins_of(look, these).amax(1)

    search(front.arena, rows, front.level[rows], queries, best_margin, start, span, front.watch)


def untargeted(front: Frontier, rows: Tensor, length: int) -> None:
    """Up the margin, from the clean image or from the point that broke the sample at a larger ε."""
    margin = objectives.margin(front.arena.labels)
    _climb(front, rows, front.arena.judge.witnesses[rows], [(margin, size) for size in cosine(length)])


def targeted(front: Frontier, rows: Tensor, length: int, rivals: Tensor) -> None:
    """From the clean image towards one rival, of ``rivals`` [n], for each sample."""
    arena, n_classes = front.arena, front.margins.shape[1]
    towards = objectives.weighted((F.one_hot(rivals, n_classes) - F.one_hot(arena.labels, n_classes)).to(arena.x))
    _climb(front, rows, arena.x[rows], [(towards, size) for size in cosine(length)])


def restart(front: Frontier, rows: Tensor, length: int) -> None:
    """Up the margin from a start that is diverse in the outputs, not just in the pixels (Tashiro et al. 2020)."""
    arena = front.arena
    mixture = torch.empty(front.margins.shape).uniform_(-1, 1, generator=arena.generator).to(arena.x)
    margin = objectives.margin(arena.labels)
    plan = [(objectives.weighted(mixture), 1.0)] * _DIVERSIFYING_STEPS + [(margin, size) for size in cosine(length)]
    _climb(front, rows, arena.balls(rows, front.level[rows]).random_point(arena.generator), plan)


def shrink(front: Frontier, rows: Tensor, length: int) -> None:
    """Up the margin in a ball that starts as wide as the whole domain, and closes in on the true one.

    A network that is flat near an image can still be steep further out. Coming from there finds strong changes
    of a few pixels, to which no gradient inside the ball points.
    """
    arena = front.arena
    balls, margin = arena.balls(rows, front.level[rows]), objectives.margin(arena.labels)
    sizes = cosine(length, float(torch.empty(()).uniform_(*_FIRST_SHRINK, generator=arena.generator)))
    x, outside = balls.random_point(arena.generator), int(_SHRINKING_SHARE * length)
    for step, size in enumerate(sizes[:outside]):
        wider = replace(balls, radius=balls.radius * (balls.widest / balls.radius) ** (1 - step / outside))
        x = wider.project(x)
        x = wider.step(x, arena.target.look(x, rows, margin).gradient, size)
    _climb(front, rows, x, [(margin, size) for size in sizes[outside:]])


def polish(front: Frontier, rows: Tensor, length: int) -> None:
    """Small steps from the best point, on the probabilities that decide. Class scores may only approximate them."""
    decision = objectives.decision(front.arena.labels)
    _climb(front, rows, front.point[rows], [(decision, size) for size in cosine(length, _FIRST_POLISH)])


def probe(front: Frontier, rows: Tensor, length: int) -> None:
    """Square from its own start, which owes nothing to the gradients."""
    before = front.gap(rows)
    _search(front, rows, length, None, _PROBE_SPAN)
    front.masked[rows] = front.gap(rows) < before


def square(front: Frontier, rows: Tensor, length: int) -> None:
    """Square from the best point. It crosses the flat ground on which gradients stop."""
    _search(front, rows, length, front.point[rows], _WARM_SPAN)
