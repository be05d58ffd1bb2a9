"""Choices that ascent on a count does not make by itself: each element's target class, and which elements to aim at."""

from collections.abc import Callable

import torch
from torch import Tensor

from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.best import Best
from rsbench.attacks.losses import Outputs
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.dense.goal import lead_of, margins
from rsbench.threats import Ball

See = Callable[[Tensor, Tensor, Response], None]
_CLEARANCE = 1e-3  # of ε


def _margins(outputs: Outputs) -> Tensor:
    return margins(outputs.model.class_scores(outputs.raw), outputs.labels)


def target_classes(oracle: ModelOracle, ball: Ball, rows: Tensor, ranks: int) -> Tensor:
    """[n, P]: the first class, by its clean rank, to which one step towards that rank turns the element; else −1.

    The nearest class need not be the easiest to reach.
    """
    x, labels, draws = ball.origin, oracle.labels, oracle.fresh_draws()

    def nearest(outputs: Outputs) -> Tensor:
        others = outputs.model.class_scores(outputs.raw).scatter(1, outputs.labels.clamp_min(0).view(-1, 1), -torch.inf)
        return others.topk(ranks).indices.view(*outputs.labels.shape, ranks).short()

    ranked, found = oracle.values(x, rows, nearest, draws), torch.full_like(labels, -1)
    for classes in ranked.unbind(2):

        def leads(outputs: Outputs, classes: Tensor = classes) -> Tensor:
            scores = outputs.model.class_scores(outputs.raw)
            return lead_of(classes[outputs.rows].long(), scores, outputs.labels) * (outputs.labels >= 0)

        points = ball.step(x, oracle.query(x, rows, lambda outputs: leads(outputs).sum(1)).gradient, 1.0)
        found = found.where((found >= 0) | (oracle.values(points, rows, leads, draws) <= 0), classes.long())
    return found


def add_cheapest(oracle: ModelOracle, ball: Ball, rows: Tensor, best: Best, steps: int, see: See) -> None:
    """For few elements: it aims at just one more than is wrong so far, those nearest to the boundary, while that works.

    An element's distance is its margin over the slope of that margin, which takes a gradient for each.
    """
    x, slopes = ball.origin, []
    for element in range(oracle.labels.shape[1]):
        gradient = oracle.query(x, rows, lambda outputs, k=element: _margins(outputs)[:, k]).gradient  # type: ignore[misc]
        slopes.append((gradient * ball.steepest(gradient, x) * ball.radius).flatten(1).sum(1).clamp_min(1e-20))
    slope = torch.stack(slopes, 1)
    distances = (-oracle.values(x, rows, _margins, oracle.fresh_draws()) / slope).masked_fill(
        oracle.labels < 0, torch.inf
    )
    ranks = distances.argsort(1).argsort(1)
    while len(rows):
        before = best.values.floor()
        aimed = (ranks <= before[:, None]) & (oracle.labels >= 0)

        def loss(outputs: Outputs, aimed: Tensor = aimed) -> Tensor:
            left = (_CLEARANCE - _margins(outputs) / slope[outputs.rows]).relu()
            return -(left.square() * aimed[outputs.rows]).sum(1)

        projected_ascent(oracle, ball[rows], rows, x[rows], [*cosine(loss, steps), (None, 0.0)], see)
        rows = rows[(best.values.floor() > before)[rows]]
