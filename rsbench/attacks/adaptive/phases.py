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

_SOFTEST = 2.5  # of a restart, over the usual softness
_DIVERSIFYING_STEPS = 2
_DECIDING = 0.25  # of a restart's first step; smaller ones are its last
_FIRST_REFINING, _FIRST_SHRINKING = 0.25, 6.0  # steps, in radii
_COMPACT_AT = 0.25  # of a batch of runs side by side, which stays full for so long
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
    return state.context.threat(rows, state.level[rows]).random_start(state.context.generator)


def _soft_steps(state: SearchState, loss: losses.Loss, length: int, softer: float = 1.0) -> Steps:
    tuning = tuning_of(state.context.grid.norm)
    return narrowing(cosine(loss, length, tuning.first_step), softer * tuning.softness)


def untargeted(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin, from the clean image or from the point that broke the sample at a larger ε. No row comes twice."""
    start = state.context.judge.witnesses[rows, 0]
    _ascend(state, rows, start, _soft_steps(state, _MARGIN, length), side_by_side=False)
    state.followed[rows] = state.margins[rows].argmax(1)


def targeted(state: SearchState, rows: Tensor, length: int, targets: Tensor, softer: float = 1.0) -> None:
    """From the clean image towards each row's one of ``targets``."""
    towards = losses.towards(targets, state.context.labels[rows], state.margins.shape[1])
    _ascend(state, rows, state.context.x[rows], _soft_steps(state, towards, length, softer))


def _deciding(outputs: losses.Outputs) -> Tensor:
    return margin_against(outputs.log_probs(), outputs.labels)


def restarts(state: SearchState, rows: Tensor, length: int, copies: int) -> None:
    """Runs up the margin, side by side. Half of a row's start from its best point, and take exact gradients.

    The others start at random, take a few steps that make their outputs diverse (Tashiro et al. 2020), and have soft
    ReLUs. The last steps of all follow the probabilities that decide, which class scores may only approximate.
    """
    number = torch.arange(copies, device=rows.device).repeat_interleave(len(rows))
    rows, is_new = rows.repeat(copies), number % 2 == 1
    draws = noise.uniform((len(rows), state.margins.shape[1] + 1), state.context.generator, rows.device)
    diverse = losses.weighted(2 * draws[:, 1:] - 1)

    def first(outputs: losses.Outputs) -> Tensor:
        return diverse(outputs).where(is_new[outputs.rows], _MARGIN(outputs))

    away = per_sample((0.1 * number).where(~is_new, 1.0).clamp_max(1), state.point).to(state.point)
    tuning = tuning_of(state.context.grid.norm)
    steps = cosine(_MARGIN, length - _DIVERSIFYING_STEPS, tuning.restart_step)
    steps = [(loss if size > tuning.restart_step * _DECIDING else _deciding, size) for loss, size in steps]
    steps = narrowing(steps, _SOFTEST * tuning.softness, of_runs=draws[:, 0] * is_new)
    start = state.point[rows].lerp(_random_start(state, rows), away)
    _ascend(state, rows, start, [*[(first, 1.0)] * _DIVERSIFYING_STEPS, *steps])


def shrink(state: SearchState, rows: Tensor, length: int, copies: int) -> None:
    """Up the margin in a ball that starts as wide as the whole domain, and closes in on the true one.

    Coming from further out finds strong changes of a few pixels, to which no gradient inside the ball points.
    """
    context, rows = state.context, rows.repeat(copies)
    threat, widest = context.threat(rows, state.level[rows]), context.grid.widest(context.x.shape[1:])
    x, steps, outside = _random_start(state, rows), cosine(_MARGIN, length, _FIRST_SHRINKING), length // 2
    for step, (loss, size) in enumerate(steps[:outside]):
        wider = replace(threat, radius=threat.radius * (widest / threat.radius) ** (1 - step / outside))
        x = wider.project(x)
        x = wider.step(x, context.oracle.query(x, rows, loss).gradient, size)
    _ascend(state, rows, x, steps[outside:])


def refine(state: SearchState, rows: Tensor, length: int, start: Tensor) -> None:
    """Small steps up the margin, such as from an example that is a little too large."""
    _ascend(state, rows, start, cosine(_MARGIN, length, _FIRST_REFINING))


def polish(state: SearchState, rows: Tensor, length: int, _: int) -> None:
    """Small steps from the best point."""
    refine(state, rows, length, state.point[rows])


def probe(state: SearchState, rows: Tensor, length: int) -> None:
    """Square from its own start, which owes nothing to the gradients."""
    before = state.gap(rows)
    _search(state, rows, length, None, PROBE)
    state.masked[rows] = (state.gap(rows) < before) | state.context.counter.flags["zero_gradient"][rows]


def square(state: SearchState, rows: Tensor, length: int, at_once: int) -> None:
    """Square from the best point. It crosses flat regions, where gradient steps stop. No row comes twice."""
    _search(state, rows, math.ceil(length / at_once), state.point[rows], FROM_A_START, at_once)
