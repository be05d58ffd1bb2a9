"""The one loop of projected gradient ascent."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rsbench.attacks.losses import Loss
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.threats.base import Ball, unit_length

Steps = Sequence[tuple[Loss | None, float]]
"""(loss, step size in units of ε) for each step. A last loss of None has the final point queried too."""
Observer = Callable[[Tensor, Tensor, Response], Tensor | None]
"""Sees (rows, points, response) at every iterate. Gives the places of the rows that go on, or None for all."""


def cosine(loss: Loss, steps: int, first: float = 1.0) -> list[tuple[Loss, float]]:
    """Steps whose size falls from ``first`` towards 0."""
    return [(loss, first * (1 + math.cos(math.pi * step / steps)) / 2) for step in range(steps)]


def projected_ascent(
    oracle: ModelOracle,
    threat: Ball,
    rows: Tensor,
    x: Tensor,
    steps: Steps,
    observe: Observer | None = None,
    momentum: float = 0.0,
) -> Tensor:
    """All remaining rows take each step together, so batches stay full as samples leave. Gives the last iterate."""
    direction = torch.zeros_like(x)
    for loss, size in steps:
        if not len(rows):
            break
        response = oracle.query(x, rows, loss)
        left = observe(rows, x, response) if observe else None
        if loss is None:
            break
        direction = momentum * direction + unit_length(response.gradient) if momentum else response.gradient
        threat, x = threat.advance(x, direction, size)
        if left is not None:
            rows, threat, x, direction = rows[left], threat[left], x[left], direction[left]
    return x
