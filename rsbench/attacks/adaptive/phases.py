"""The phases of ``adaptive``. Each attacks the given rows at their current ε, for ``length`` steps or queries.

A row may come several times. Its runs then share a batch, and differ in their target or their start.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.adaptive.tuning import tuning_of
from rsbench.attacks.ascent import Steps, cosine
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.observers import BestOfSeveral
from rsbench.attacks.oracle import Response
from rsbench.attacks.soft_relu import narrowing
from rsbench.attacks.square import FROM_A_START, PROBE
from rsbench.core import noise
from rsbench.core.classifier import margin_against
from rsbench.threats.base import per_sample

_SOFTER = (0.7, 2.5)  # the range of the softness of a restart, over the usual one
_DIVERSIFYING_STEPS = 2
_FIRST_POLISH = 0.25  # of ε
_SHRINKING_SHARE = 0.5  # of the steps; the rest are inside the true ball
_FIRST_SHRINK = (3.0, 10.0)  # the range, in radii, of the first step
_COMPACT_AT = 0.25  # of a batch of runs side by side, which stays full for so long
AT_ONCE = (4, 8)  # the fewest and the most trials of Square for one sample, if it has several
_TRIED_EVERY = 8  # steps
_MARGIN = MISCLASSIFICATION.loss


def _ascend(state: SearchState, rows: Tensor, start: Tensor, steps: Steps, side_by_side: bool = True) -> None:
    """A random competitor's successes are first tried with many draws. For a few samples that costs more than a step,
    so it is done in bulk. A user's model may be far noisier, and has every success tried.
    """
    if len(rows):
        context = replace(state.context, compact_at=_COMPACT_AT) if side_by_side else state.context
        every = _TRIED_EVERY if context.oracle.model.random and not context.defer_marginal else 1
        in_bulk = partial(BestOfSeveral, queries=len(steps) + 1, every=every)
        context.ascend(rows, state.level[rows], start, steps, state.record, side_by_side, in_bulk)


def _search(
    state: SearchState, rows: Tensor, queries: int, start: Tensor | None, span: tuple[float, float], at_once: int = 1
) -> None:
    def best_margin(response: Response, these: Tensor) -> Tensor:
        return state.margins_of(response, these).amax(1)

    context = replace(state.context, compact_at=_COMPACT_AT) if at_once > 1 else state.context
    context.search(rows, state.level[rows], queries, start, span, state.record, score=best_margin, at_once=at_once)


def _random_start(state: SearchState, rows: Tensor) -> Tensor:
    threat, generator = state.context.threat(rows, state.level[rows]), state.context.generator
    shares = noise.uniform(threat.origin.shape, generator, rows.device).to(threat.origin)
    return threat.origin.lerp(threat.random_corner(generator), shares)


def _between(state: SearchState, low: float, high: float) -> float:
    return float(torch.empty(()).uniform_(low, high, generator=state.context.generator))


def _soft_steps(state: SearchState, loss: losses.Loss, length: int, softer: float = 1.0) -> Steps:
    tuning = tuning_of(state.context.grid.norm)
    return narrowing(cosine(loss, length, tuning.first_step), softer * tuning.softness)


def untargeted(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin, from the clean image or from the point that broke the sample at a larger ε. No row comes twice."""
    start = state.context.judge.witnesses[rows, 0]
    _ascend(state, rows, start, _soft_steps(state, _MARGIN, length), side_by_side=False)


def targeted(state: SearchState, rows: Tensor, length: int, targets: Tensor, softer: float = 1.0) -> None:
    """From the clean image towards each row's one of ``targets``."""
    towards = losses.towards(targets, state.context.labels[rows], state.margins.shape[1])
    _ascend(state, rows, state.context.x[rows], _soft_steps(state, towards, length, softer))


def restart(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin from a start that is diverse in the outputs, not just in the pixels (Tashiro et al. 2020)."""
    mixture = 2 * noise.uniform((len(rows), state.margins.shape[1]), state.context.generator, rows.device) - 1
    steps = _soft_steps(state, _MARGIN, length, _between(state, *_SOFTER))
    _ascend(state, rows, _random_start(state, rows), [*[(losses.weighted(mixture), 1.0)] * _DIVERSIFYING_STEPS, *steps])


def shrink(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin in a ball that starts as wide as the whole domain, and closes in on the true one.

    A network that is flat near an image can still be steep further out. Coming from there finds strong changes
    of a few pixels, to which no gradient inside the ball points.
    """
    context = state.context
    threat, widest = context.threat(rows, state.level[rows]), context.grid.widest(context.x.shape[1:])
    steps = cosine(_MARGIN, length, _between(state, *_FIRST_SHRINK))
    x, outside = _random_start(state, rows), int(_SHRINKING_SHARE * length)
    for step, (loss, size) in enumerate(steps[:outside]):
        wider = replace(threat, radius=threat.radius * (widest / threat.radius) ** (1 - step / outside))
        x = wider.project(x)
        x = wider.step(x, context.oracle.query(x, rows, loss).gradient, size)
    _ascend(state, rows, x, steps[outside:])


def polish(state: SearchState, rows: Tensor, length: int) -> None:
    """Small steps from near the best point, on the probabilities that decide. Class scores may only approximate them.

    A row's first run starts at that point itself.
    """
    steps = cosine(lambda out: margin_against(out.model.log_probs(out.raw), out.labels), length, _FIRST_POLISH)
    repeats = (rows[:, None] == rows).tril(-1).sum(1)
    start = state.point[rows].lerp(_random_start(state, rows), per_sample(0.1 * repeats, state.point).to(state.point))
    _ascend(state, rows, start, steps)


def refine(state: SearchState, rows: Tensor, length: int, start: Tensor) -> None:
    """Small steps up the margin, from an example that is a little too large."""
    _ascend(state, rows, start, cosine(_MARGIN, length, _FIRST_POLISH))


def probe(state: SearchState, rows: Tensor, length: int) -> None:
    """Square from its own start, which owes nothing to the gradients."""
    before = state.gap(rows)
    _search(state, rows, length, None, PROBE)
    state.masked[rows] = (state.gap(rows) < before) | state.context.counter.flags["zero_gradient"][rows]


def square(state: SearchState, rows: Tensor, length: int) -> None:
    """Square from the best point. It crosses flat regions, where gradient steps stop. No row comes twice."""
    at_once = 1 if len(rows) >= state.batch else min(max(math.ceil(state.batch / len(rows)), AT_ONCE[0]), AT_ONCE[1])
    _search(state, rows, math.ceil(length / min(at_once, AT_ONCE[0])), state.point[rows], FROM_A_START, at_once)
