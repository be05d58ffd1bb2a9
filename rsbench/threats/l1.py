"""L1: the absolute changes of all features add up to at most ε."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rsbench.core import noise
from rsbench.core.choices import Kind
from rsbench.core.domain import TOLERANCE, Domain
from rsbench.threats.base import Ball, per_sample, unit_peak

_BISECTIONS = 12
_MOMENTUM = 0.7
_LARGEST_SWAP = 0.5  # of the changed features, in one query of the black-box search


@dataclass(frozen=True)
class L1(Ball):
    symbol, order = "L1", 1
    allows = "make changes that add up to at most {}"
    default_grid, default_eps = "0:10", "10"

    direction: Tensor | None = None
    """The mean gradient of a run so far."""

    @staticmethod
    def distance(offsets: Tensor) -> Tensor:
        return offsets.flatten(1).abs().sum(1)

    @classmethod
    def why_unsupported(cls, eps: float, shape: tuple[int, ...], kind: Kind, domain: Domain) -> str:
        whole = float(domain.span(shape, math.inf).sum())
        if eps <= whole:
            return ""
        return (
            f"ε = {eps:g} is more than {whole:g}, which changes every value by its whole range. In L1, ε is the sum of "
            "the absolute changes; usual values for pixels in [0, 1] are 1 to 25"
        )

    def project(self, points: Tensor) -> Tensor:
        """Every change is lowered by one threshold, and cut to the box (Croce and Hein 2021). Bisection finds it."""
        offset = points - self.origin
        wanted, room = offset.flatten(1).abs(), self._room(offset).flatten(1)
        budget = self.radius.flatten(1) * (1 - TOLERANCE)  # leaves room for rounding in the sums

        def above(threshold: Tensor) -> Tensor:
            return (wanted - threshold).clamp_min_(0).clamp_max_(room)

        low, width = torch.zeros_like(budget), wanted.amax(1, keepdim=True)
        for _ in range(_BISECTIONS):
            width = width / 2
            low = low + width * (above(low + width).sum(1, keepdim=True) > budget)
        inner = above(low + width)
        rest = above(low) - inner
        share = (budget - inner.sum(1, keepdim=True)) / rest.sum(1, keepdim=True)
        sizes = torch.addcmul(inner, rest, share.nan_to_num(0.0).clamp(0, 1))
        return torch.addcmul(self.origin, offset.sign(), sizes.view_as(offset)).clamp_(*self.limits)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The features with the largest gradients go to their limits, one by one, until ε is spent."""
        room = self._room(gradient, points).minimum(self.radius).flatten(1)
        order = gradient.flatten(1).abs().argsort(dim=1, descending=True, stable=True)
        room = room.gather(1, order)
        taken = (self.radius.flatten(1) - room.cumsum(1) + room).clamp_min(0).minimum(room)
        return gradient.sign() * torch.zeros_like(room).scatter(1, order, taken).view_as(gradient) / self.radius

    def advance(self, points: Tensor, gradient: Tensor, size: float) -> tuple[Self, Tensor]:
        """A run's first step is the steepest. Later ones follow the mean gradient; projection keeps them sparse."""
        gradient = unit_peak(gradient)
        if self.direction is None:
            return replace(self, direction=gradient), self.step(points, gradient, size)
        direction = gradient.lerp(self.direction, _MOMENTUM)
        return replace(self, direction=direction), self.project(points + size * self.span * unit_peak(direction))

    def random_point(self, generator: torch.Generator) -> Tensor:
        offset = torch.empty(self.origin.shape).exponential_(generator=generator)
        offset *= torch.randint(2, offset.shape, generator=generator) * 2 - 1
        return self.project(
            self.origin + self.radius * (offset / per_sample(self.distance(offset), offset)).to(self.origin)
        )

    def random_corner(self, generator: torch.Generator) -> Tensor:
        return self.step(self.origin, noise.normal(self.origin.shape, generator, self.origin.device), 1.0)

    def square_step(self, points: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """Takes back some of the changes, at least one, and spends what they took on random features."""
        share, changed = _LARGEST_SWAP * side**2 / math.prod(points.shape[2:]), points != self.origin
        lots = noise.uniform(points.shape, generator, points.device).masked_fill(~changed, 2)
        kept = points.where(lots > per_sample(lots.flatten(1).amin(1).clamp_min(share), lots), self.origin)
        left = (self.radius - per_sample(self.distance(kept - self.origin), kept)).clamp_min(TOLERANCE * self.radius)
        direction = noise.normal(points.shape, generator, points.device)
        return self.project(kept + left * replace(self, radius=left).steepest(direction, kept))

    def _room(self, direction: Tensor, points: Tensor | None = None) -> Tensor:
        """How far each feature can move in that direction."""
        points = self.origin if points is None else points
        return torch.where(direction > 0, self.limits[1] - points, points - self.limits[0])
