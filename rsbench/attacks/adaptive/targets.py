"""Among many classes, the targets whose boundaries are nearest: by margin over gradient norm (Melamed et al. 2024).

A target's gradient costs a backward pass of its own. So a few random corners of the ball, each of which shows a slope
of every class at once, first rule out the targets that no linear model could reach.
"""

import math

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.adaptive.state import MAX_TARGETS, SearchState

_CORNERS = 48
_SAMPLING_ERROR = 1 + 4 / math.sqrt(2 * _CORNERS)  # four standard errors of their standard deviation
_SLACK = 1.25
_AT_ONCE = 8  # targets of a sample


def nearest_targets(state: SearchState, rows: Tensor, most: int) -> Tensor:
    """[9, n]: the targets of ``rows``, the nearest first. Each sample gets the gradients of at most ``most``.

    Past the first tenth of those, only targets are tried whose bound, scaled as the tightest one so far, reaches them.
    """
    context = state.context
    gaps, bounds = _gaps_and_bounds(state, rows)
    needed, order = (gaps / bounds).nan_to_num(0.0, torch.inf).sort(stable=True)  # shares of the bounds
    distances, tried, tightest = torch.full_like(gaps, torch.inf), torch.zeros_like(gaps, dtype=torch.bool), 0.0
    for start in range(0, min(most, order.shape[1]), _AT_ONCE):
        reach = _SAMPLING_ERROR if start < most / 10 else min(_SAMPLING_ERROR, _SLACK * tightest)
        nearest = distances.nan_to_num(torch.inf, torch.inf).amin(1, keepdim=True).clamp_max(1)
        places, ranks = (needed[:, start : start + _AT_ONCE] < reach * nearest).nonzero().T
        if not len(places):
            break
        targets = order[places, start + ranks]
        gains = _linear_gains(state, rows[places], targets)
        tried[places, start + ranks], distances[places, targets] = True, gaps[places, targets] / gains.clamp_min(1e-30)
        tightest = max(tightest, float((gains / bounds[places, targets]).nan_to_num(0.0, 0.0).max()))
    context.counter.flags["untried_rivals"][rows] = (~tried & (needed < reach * nearest)).any(1)
    by_distance = distances.gather(1, order).nan_to_num(torch.inf, torch.inf).argsort(stable=True)
    nearest = context.labels.new_zeros(MAX_TARGETS, len(context.labels))
    nearest[:, rows] = order.gather(1, by_distance[:, :MAX_TARGETS]).T
    return nearest


def _gaps_and_bounds(state: SearchState, rows: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N] each: how far a class is behind when clean, and the most that it could gain if the model were linear.

    That is the mean gain at a corner, plus √d standard deviations, by the Cauchy–Schwarz inequality.
    """
    context, threat = state.context, state.context.threat(rows, state.level[rows])
    draws = context.oracle.fresh_draws()

    def margins(points: Tensor) -> Tensor:
        return state.margins_of(context.oracle.query(points, rows, draws=draws), rows)

    clean = margins(threat.origin)
    total, squares = torch.zeros_like(clean), torch.zeros_like(clean)
    for _ in range(_CORNERS):
        gain = (margins(threat.random_corner(context.generator)) - clean).nan_to_num(0.0, 0.0, 0.0)
        total, squares = total + gain, squares + gain.square()
    mean = total / _CORNERS
    return -clean, (mean + (threat.origin[0].numel() * (squares / _CORNERS - mean.square()).relu()).sqrt()).relu()


def _linear_gains(state: SearchState, rows: Tensor, targets: Tensor) -> Tensor:
    """[B]: what the gradient promises each target for a full step. A row may come several times."""
    context = state.context

    def gains(rows: Tensor, targets: Tensor) -> Tensor:
        threat, labels = context.threat(rows, state.level[rows]), context.labels[rows]
        towards = losses.towards(targets, labels, state.margins.shape[1])
        oracle = context.oracle.of(rows)
        gradient = oracle.query(threat.origin, torch.arange(len(rows), device=rows.device), towards).gradient
        return (gradient * (threat.step(threat.origin, gradient, 1.0) - threat.origin)).flatten(1).sum(1)

    size = context.oracle.batcher.size
    return torch.cat([gains(*part) for part in zip(rows.split(size), targets.split(size), strict=True)])
