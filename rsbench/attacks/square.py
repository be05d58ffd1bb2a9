"""Square Attack (Andriushchenko et al. 2020): random search that redraws one square of the perturbation a query."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks.ascent import Observer
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.threats.base import Ball, per_sample

FIRST_SHARE = 0.8  # of the image, covered by the first squares
# The share halves at each of these points of the run. They are the paper's, out of 10,000 queries.
_HALVINGS = tuple(query / 10_000 for query in (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000))
# Parts of that schedule. The largest squares would only undo a good start.
WHOLE, PROBE, FROM_A_START = (0.0, 1.0), (0.0, 0.05), (0.005, 1.0)


def square_search(
    oracle: ModelOracle,
    threat: Ball,
    rows: Tensor,
    start: Tensor | None,
    queries: int,
    span: tuple[float, float],
    observe: Observer,
    score: Callable[[Response, Tensor], Tensor] = lambda response, _: response.margin.nan_to_num(-torch.inf, torch.inf),
    step: Callable[[Ball, Tensor, int, torch.Generator], Tensor] | None = None,
    at_once: int = 1,
) -> None:
    """Raise ``score(response, rows)``. The observer sees a margin of −inf for a trial that was no improvement.

    ``step`` takes the place of the threat's `square_step`. With several trials ``at_once``, the first is the point that
    the others vary, and the next such point has all the changes that helped.
    """
    if not len(rows):
        return
    shape, images = threat.origin.shape[1:], threat.as_images(threat.origin)
    threat = replace(threat, origin=images, radius=per_sample(threat.radius, images))
    best = threat.square_start(oracle.generator) if start is None else threat.project(threat.as_images(start))
    best_score = torch.full_like(rows, -torch.inf, dtype=best.dtype)
    draws = oracle.fresh_draws()  # the same throughout, or noise would swamp the comparisons
    base, vary = best, step or type(threat).square_step
    for query in range(queries):
        side = _side(span[0] + (span[1] - span[0]) * query / queries, *best.shape[2:])
        kept = [base] if at_once > 1 or not query else []
        trials = torch.stack([*kept, *(vary(threat, base, side, oracle.generator) for _ in range(at_once - len(kept)))])
        points, these = trials.view(-1, *shape), rows.repeat(at_once)
        response = oracle.query(points, these, draws=draws)
        values, margin = score(response, these).view(at_once, -1), response.margin
        better = values >= best_score  # taking equal scores lets it cross a plateau
        margin = margin.where(better.flatten() | margin.isinf(), -torch.inf)
        left = observe(these, points, response._replace(margin=margin))
        top, improved = values.max(0), per_sample(better.any(0), best)
        leader = trials[top.indices, torch.arange(len(rows), device=rows.device)] if at_once > 1 else trials[0]
        best, best_score = leader.where(improved, best), top.values.fmax(best_score)
        if at_once > 1:
            changes = (trials - base) * (values >= values[0])[..., None, None, None]
            base = threat.project(base + changes.sum(0)).where(improved, best)
        else:
            base = best
        if left is not None:
            left = left[: len(left) // at_once]
            threat, rows, base, best, best_score = threat[left], rows[left], base[left], best[left], best_score[left]
            if not len(rows):
                return


def _side(progress: float, height: int, width: int) -> int:
    share = FIRST_SHARE / 2 ** sum(progress > point for point in _HALVINGS)
    return max(1, min(round(math.sqrt(share * height * width)), height, width))
