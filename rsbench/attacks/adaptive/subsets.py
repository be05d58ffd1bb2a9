"""Random search for inputs that are no images, on models with no gradient, such as trees.

Square changes one feature of a row at a time, whereas a tree's other leaf may lie beyond several thresholds at once.
"""

import math

import torch
from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.core import noise
from rsbench.threats import Ball
from rsbench.threats.base import per_sample

_SHORTEST_SIGNAL = 64  # along the last axis; from there on, neighbouring values also move together


def search_subsets(context: AttackContext, queries: int) -> None:
    """Down the grid, each sample at the largest ε that has not broken it."""
    for level in reversed(range(len(context.grid))):
        rows = (context.judge.level == level + 1).nonzero()[:, 0]
        context.search(rows, torch.full_like(rows, level), queries, context.x[rows], step=_step)


def _step(threat: Ball, points: Tensor, _: int, generator: torch.Generator) -> Tensor:
    """A random subset of each sample's features moves: to the edge of the ball, part of the way, or afresh."""
    length, kind, part, coarseness = points.shape[-1], *torch.rand(3, generator=generator).tolist()
    block = round((length / 4) ** max(0, 2 * coarseness - 1)) if length >= _SHORTEST_SIGNAL else 1
    shape = *points.shape[:-1], math.ceil(length / block)
    shares = math.prod(shape[1:]) ** -noise.uniform(shape[:1], generator, points.device)  # log-uniform: one to all
    moved = noise.uniform(shape, generator, points.device) < per_sample(shares, points)
    direction = (noise.signs(shape, generator, points.device) * moved).repeat_interleave(block, -1)[..., :length]
    start, size = (threat.origin, 1.0) if kind < 0.2 else (points, 2.0 if kind < 0.5 else 2 * part)
    return threat.step(start, direction, size)
