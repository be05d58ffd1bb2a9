"""Attacks that do not use the model's gradients."""

from functools import partial

import torch

from rsbench.attacks import losses
from rsbench.attacks.ascent import Observer, projected_ascent
from rsbench.attacks.context import AttackContext
from rsbench.attacks.observers import BestOfSeveral, GivingUp

CORNERS = 10
_TRIED_EVERY = 16  # queries: on a random model, a success is first tried with many draws, which is cheaper in bulk


def noise(context: AttackContext) -> None:
    """Random draws, which in a ball are its corners: the baseline that any attack must beat."""
    for rows, levels in context.unbroken():
        for _ in range(CORNERS):
            if len(rows):
                threat = context.grid.threat(context.x[rows], levels)
                z = threat.sample(context.generator)
                left = context.offer(rows, z, levels, context.oracle.query(threat.apply(threat.origin, z), rows).margin)
                rows, levels = (rows, levels) if left is None else (rows[left], levels[left])
        context.flush()


def square(context: AttackContext) -> None:
    """Down the grid, on the model's probabilities alone. A sample that survives an ε is not tried at smaller ones.

    Once so few are left that all their smaller ε make no more runs than the first did, those go side by side.
    """
    rows, queries, every = context.rows, context.config.queries, _TRIED_EVERY if context.oracle.model.random else 1

    def through(observe: Observer) -> Observer:
        return BestOfSeveral(GivingUp(observe, queries, every), queries, every)

    search = partial(context.search, queries=queries, through=through)
    for level in reversed(range(len(context.grid))):
        if level and len(rows) * (level + 1) <= len(context.rows):
            levels = torch.arange(level + 1, device=rows.device).repeat(len(rows))
            return search(rows.repeat_interleave(level + 1), levels, side_by_side=True)
        search(rows, torch.full_like(rows, level))
        rows = (context.judge.level == level).nonzero()[:, 0]


def transfer(context: AttackContext) -> None:
    """Momentum ascent on a surrogate (Dong et al. 2018). The model sees one point a sample and ε.

    It does not stop when the surrogate is fooled, since points just past one boundary seldom pass another.
    """
    assert context.surrogate is not None
    steps = [(losses.log_odds, 2.5 / context.config.steps)] * context.config.steps
    for rows, levels in context.unbroken():
        threat = context.threat(rows, levels)
        points = projected_ascent(context.surrogate, threat, rows, threat.origin, steps, momentum=1.0)
        context.judge.submit(rows, points, levels)
