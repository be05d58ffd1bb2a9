"""Swaps of categories, which no gradient step or random square makes. Every attack starts from the best ones."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks.best import Best
from rsbench.attacks.context import AttackContext
from rsbench.core.compute import constants
from rsbench.core.constraints import Categories

AT_ONCE = 16  # variations of each sample


def every_swap(categories: Categories, states: Tensor) -> Iterator[Tensor]:
    """Batches [M, n, groups] of the ``states`` [n, groups] with one category set to one of its values."""
    for choices in constants(categories.choices, torch.long, states.device).split(AT_ONCE):
        groups, values = choices.T[:, :, None, None]
        yield torch.where(torch.arange(states.shape[1], device=states.device) == groups, values, states)


def with_best_swaps(context: AttackContext, on_surrogate: bool) -> AttackContext:
    """They are chosen one at a time, each after trying all, with the numbers unchanged."""
    if not (categories := context.grid.domain.swappable):
        return context
    x, best = context.x, Best(context.x)
    best.update(context.rows, _worth(context, x, context.rows, on_surrogate), x)
    for _ in range(min(categories.swaps, len(categories.groups))):
        for states in every_swap(categories, categories.states(best.tables[0].flatten(1))):
            rows = context.rows.repeat(len(states))
            points = categories.with_states(x[rows].flatten(1), states.flatten(0, 1)).view(-1, *x.shape[1:])
            points = context.grid.domain.project(x[rows], points)
            best.update(rows, _worth(context, points, rows, on_surrogate), points)
    if not on_surrogate:
        context.judge.submit(context.rows, best.tables[0], torch.zeros_like(context.rows))
    return replace(context, start=best.tables[0])


def _worth(context: AttackContext, points: Tensor, rows: Tensor, on_surrogate: bool) -> Tensor:
    """The margin; or for a goal that is a matter of degree, its first column."""
    if context.goal.start is None:
        return (context.surrogate if on_surrogate and context.surrogate else context.oracle).query(points, rows).margin
    model = context.judge.model
    model.passes = 0, 0
    values = context.goal.evaluate(model, points, context.labels[rows], [0])
    context.counter.count(*model.passes)
    return values[:, 0].float().to(points.device)
