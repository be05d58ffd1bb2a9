"""L∞: each feature moves by at most ε."""

import math
from functools import cached_property

import torch
from torch import Tensor

from rsbench.threats.base import Ball, per_sample, random_signs, random_window


class Linf(Ball):
    symbol, order = "L∞", math.inf
    allows = "change each value by up to {}"
    default_grid, default_eps = "0:0.05", "8/255"
    training_eps = {"grey": 0.1, "colour": 8 / 255, "table": 0.05}  # noqa: RUF012

    @staticmethod
    def distance(offsets: Tensor) -> Tensor:
        return offsets.flatten(1).abs().amax(1)

    @classmethod
    def why_too_large(cls, eps: float) -> str:
        if eps <= 1:
            return ""
        return (
            f"ε = {eps:g} is more than the whole pixel range: ε is measured on pixels in [0, 1]. "
            f"For {eps:g} grey levels write {eps:g}/255 (a usual value is 8/255)"
        )

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        low, high = self.origin - self.radius, self.origin + self.radius
        return low.clamp_min_(self.limits[0]), high.clamp_max_(self.limits[1])

    def project(self, points: Tensor) -> Tensor:
        return torch.clamp(points, *self.bounds)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def random_point(self, generator: torch.Generator) -> Tensor:
        offset = torch.empty(self.origin.shape).uniform_(-1, 1, generator=generator)
        return self.project(torch.addcmul(self.origin, self.radius, offset.to(self.origin)))

    def square_start(self, generator: torch.Generator) -> Tensor:
        """Vertical stripes."""
        return self.project(self.origin + self.radius * random_signs(self.origin, self.origin.shape[3], generator))

    def square_step(self, points: Tensor, side: int, generator: torch.Generator) -> Tensor:
        window, up = random_window(points, side, generator), random_signs(points, 1, generator) > 0
        low, high = (bound[window] for bound in self.bounds)
        unchanged = (torch.where(up, high, low) == points[window]).flatten(1).all(1)
        trial = points.clone()
        trial[window] = torch.where(up ^ per_sample(unchanged, up), high, low)  # no query is spent on no change
        return trial
