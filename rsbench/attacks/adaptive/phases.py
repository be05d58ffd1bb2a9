"""The phases of ``adaptive``. Each attacks the given rows at their current ε, for ``length`` steps or queries."""

from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.ascent import Steps, cosine
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import Response
from rsbench.attacks.square import FROM_A_START, PROBE
from rsbench.core.classifier import rival_margin

_DIVERSIFYING_STEPS = 2
_FIRST_POLISH = 0.25  # of ε
_SHRINKING_SHARE = 0.75  # of the steps; the rest are inside the true ball
_FIRST_SHRINK = (3.0, 10.0)  # the range, in radii, of the first step
_MARGIN = MISCLASSIFICATION.loss


def _ascend(state: SearchState, rows: Tensor, start: Tensor, steps: Steps) -> None:
    if len(rows):
        state.context.ascend(rows, state.level[rows], start, steps, state.record)


def _search(state: SearchState, rows: Tensor, queries: int, start: Tensor | None, span: tuple[float, float]) -> None:
    def best_margin(response: Response, these: Tensor) -> Tensor:
        return state.margins_of(response, these).amax(1)

    state.context.search(rows, state.level[rows], queries, start, span, state.record, score=best_margin)


def untargeted(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin, from the clean image or from the point that broke the sample at a larger ε."""
    _ascend(state, rows, state.context.judge.witnesses[rows, 0], cosine(_MARGIN, length))


def targeted(state: SearchState, rows: Tensor, length: int, rivals: Tensor) -> None:
    """From the clean image towards one rival, of ``rivals`` [n], for each sample."""
    towards = losses.towards(rivals, state.context.labels, state.margins.shape[1])
    _ascend(state, rows, state.context.x[rows], cosine(towards, length))


def restart(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin from a start that is diverse in the outputs, not just in the pixels (Tashiro et al. 2020)."""
    context = state.context
    mixture = torch.empty(state.margins.shape).uniform_(-1, 1, generator=context.generator).to(context.x)
    steps = [(losses.weighted(mixture), 1.0)] * _DIVERSIFYING_STEPS + cosine(_MARGIN, length)
    _ascend(state, rows, context.threat(rows, state.level[rows]).random_point(context.generator), steps)


def shrink(state: SearchState, rows: Tensor, length: int) -> None:
    """Up the margin in a ball that starts as wide as the whole domain, and closes in on the true one.

    A network that is flat near an image can still be steep further out. Coming from there finds strong changes
    of a few pixels, to which no gradient inside the ball points.
    """
    context = state.context
    threat, widest = context.threat(rows, state.level[rows]), context.grid.widest(context.x.shape[1:])
    steps = cosine(_MARGIN, length, float(torch.empty(()).uniform_(*_FIRST_SHRINK, generator=context.generator)))
    x, outside = threat.random_point(context.generator), int(_SHRINKING_SHARE * length)
    for step, (loss, size) in enumerate(steps[:outside]):
        wider = replace(threat, radius=threat.radius * (widest / threat.radius) ** (1 - step / outside))
        x = wider.project(x)
        x = wider.step(x, context.oracle.query(x, rows, loss).gradient, size)
    _ascend(state, rows, x, steps[outside:])


def polish(state: SearchState, rows: Tensor, length: int) -> None:
    """Small steps from the best point, on the probabilities that decide. Class scores may only approximate them."""
    steps = cosine(lambda out: rival_margin(out.model.log_probs(out.raw), out.labels), length, _FIRST_POLISH)
    _ascend(state, rows, state.point[rows], steps)


def refine(state: SearchState, rows: Tensor, length: int, start: Tensor) -> None:
    """Small steps up the margin, from an example that is a little too large."""
    _ascend(state, rows, start, cosine(_MARGIN, length, _FIRST_POLISH))


def probe(state: SearchState, rows: Tensor, length: int) -> None:
    """Square from its own start, which owes nothing to the gradients."""
    before = state.gap(rows)
    _search(state, rows, length, None, PROBE)
    state.masked[rows] = state.gap(rows) < before


def square(state: SearchState, rows: Tensor, length: int) -> None:
    """Square from the best point. It crosses flat regions, where gradient steps stop."""
    _search(state, rows, length, state.point[rows], FROM_A_START)
