"""Attacks on a regressor: the largest error, and the largest error in units of its own interval."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.best import Best
from rsbench.attacks.context import AttackContext
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal
from rsbench.attacks.losses import Outputs
from rsbench.attacks.oracle import Response
from rsbench.core.classifier import Model
from rsbench.regression.competitors import Regressor

ERROR, OUTSIDE = 0, 1
_RANDOM_STARTS = 2
RUNS = 2 * (1 + _RANDOM_STARTS)


class Deviation(Goal):
    """Its columns are |mean − y|, and that over the half-width of the 95% interval. The labels are the targets y."""

    def signed(self, model: Model, raw: Tensor, targets: Tensor, column: int) -> Tensor:
        found = cast(Regressor, model).predictive(raw)
        error = found.mean - targets.to(raw)
        return error / found.half_width() if column == OUTSIDE else error

    def evaluate(self, model: DeployedModel[Any], points: Tensor, labels: Tensor, columns: Sequence[int]) -> Tensor:
        (raw,) = model.batcher.map(lambda part: (model.outputs(part),), points)
        return torch.stack([self.signed(model.model, raw, labels, column).abs() for column in columns], dim=1)

    def margin(self, outputs: Outputs) -> Tensor:
        return self.signed(outputs.model, outputs.raw, outputs.labels, ERROR).abs()

    loss = margin


def deviate(context: AttackContext) -> None:
    """For each ε and column, PGD upwards and downwards: from the best point so far, and from random ones."""
    for level in range(len(context.grid)):
        for column in (ERROR, OUTSIDE):
            for points in _best_points(context, level, column).split(len(context.x)):
                context.judge.submit(context.rows, points, torch.full_like(context.rows, level), (ERROR, OUTSIDE))


def _best_points(context: AttackContext, level: int, column: int) -> Tensor:
    """The best iterate of each run. All runs share one batch, in blocks of one run for each sample."""
    goal, n, ball = cast(Deviation, context.goal), len(context.x), context.threat(context.rows, level)
    starts = [
        context.judge.witnesses[:, column],
        *(ball.random_point(context.generator) for _ in range(_RANDOM_STARTS)),
    ]
    points, samples = torch.cat(2 * starts), context.rows.repeat(RUNS)
    signs = points.new_tensor([1, -1]).repeat_interleave(n * len(starts))
    best = Best(points)

    def loss(outputs: Outputs) -> Tensor:
        return signs[outputs.rows] * goal.signed(outputs.model, outputs.raw, outputs.labels, column)

    def keep(runs: Tensor, iterates: Tensor, response: Response) -> None:
        best.update(runs, response.margin, iterates)

    oracle = replace(context.oracle, margin=loss).of(samples)
    steps = [*cosine(loss, context.config.steps), (None, 0.0)]
    runs = torch.arange(len(points), device=points.device)
    projected_ascent(oracle, context.threat(samples, level), runs, points, steps, keep)
    return best.tables[0]
