"""The inputs that a proof must cover: a ball cut by the box of the data."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rsbench.core.constraints import WholeNumbers
from rsbench.core.domain import TOLERANCE
from rsbench.threats import ThreatGrid

ORDERS = (math.inf, 2)
_ROUNDS, _FAR = 4, 1e18


@dataclass(frozen=True)
class Region:
    """``low`` and ``high`` [D] bound the offsets from the ``centre``."""

    centre: Tensor
    low: Tensor
    high: Tensor
    radius: float
    is_box: bool

    @classmethod
    def around(cls, x: Tensor, grid: ThreatGrid, level: int) -> Self:
        """``x`` is [1, ...]. The radius includes the tolerance of the judge."""
        radius, centre = grid.reaches[level], x.cpu().double()
        low, high = ((torch.as_tensor(limit) - centre).flatten() for limit in grid.ball.box(grid.domain, x.cpu()))
        low, high = low.clamp(-radius, 0), high.clamp(0, radius)
        if whole := grid.domain.constraint(WholeNumbers):
            zero = torch.zeros_like(low)[None]
            low, high = ((whole.project(zero, end[None])[0] * (1 + TOLERANCE)).clamp(low, high) for end in (low, high))
        return cls(centre, low, high, radius, grid.norm.order == math.inf)

    def to(self, dtype: torch.dtype) -> Self:
        return replace(self, low=self.low.to(dtype), high=self.high.to(dtype))

    def point(self, offset: Tensor) -> Tensor:
        return self.centre + offset.view_as(self.centre)

    def lowest(self, columns: Tensor) -> Tensor:
        """[R]: a lower bound on each of ``columns`` [D, R] times the offset."""
        if not self.is_box:
            return self.minimise(columns)[0]
        return ((self.high + self.low) @ columns - (self.high - self.low) @ columns.abs()) / 2

    def minimise(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """(`lowest`, the offsets [D, R] that reach it).

        In L2 the ball has a multiplier 1/t: every t gives a bound, and a few rounds find the one that fills the ball.
        """
        low, high = self.low[:, None], self.high[:, None]
        if self.is_box:
            offsets = torch.addcmul((high + low) / 2, columns.sign(), (low - high) / 2)
            return torch.linalg.vecdot(columns, offsets, dim=0), offsets
        offsets, squares = torch.zeros_like(columns), columns.square()
        stuck = torch.where(columns > 0, low, high) == 0
        for _ in range(_ROUNDS):
            left = (self.radius**2 - (offsets * stuck).square().sum(0)).relu()
            t = (left / (squares * ~stuck).sum(0)).sqrt().nan_to_num(_FAR).clamp(1 / _FAR, _FAR)
            offsets = (free := -t * columns).clamp(low, high)
            stuck = offsets != free
        slack = (offsets.square().sum(0) - self.radius**2) / (2 * t)
        return torch.linalg.vecdot(columns, offsets, dim=0) + slack, offsets
