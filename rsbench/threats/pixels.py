"""What L0 and patches share: some pixels take any value, and the others none but their own.

A pixel is a place on the last two axes, with all its channels. In a row it is a feature.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from rsbench.core import noise
from rsbench.core.choices import Kind
from rsbench.core.domain import Domain
from rsbench.threats.base import Ball, unit_peak

_SLOWEST = 0.2  # the least weight of the latest gradient in the choice of pixels
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class PixelThreat(Ball):
    is_count = True
    meaning: ClassVar[str]
    """Of ε, with its usual range."""

    content: Tensor | None = None
    worth: Tensor | None = None
    """Of a run so far: the value that each feature takes if it is chosen, and the mean gain that this promises."""

    @staticmethod
    def as_images(x: Tensor) -> Tensor:
        return as_planes(x)

    @abstractmethod
    def chosen(self, worth: Tensor) -> Tensor:
        """[B, H, W] bool: the allowed pixels with the largest sum of ``worth`` [B, H, W]."""

    @staticmethod
    @abstractmethod
    def largest(height: int, width: int) -> int:
        """The largest ε that fits."""

    @classmethod
    def why_unsupported(cls, eps: float, shape: tuple[int, ...], kind: Kind, domain: Domain) -> str:
        sample = torch.zeros(1, *shape)
        height, width = as_planes(sample).shape[2:]
        if eps != int(eps):
            return f"ε = {eps:.4g} is no whole number. {cls.meaning}"
        if eps > cls.largest(height, width):
            return f"ε = {eps:g} is more than the {cls.largest(height, width)} that fit these samples. {cls.meaning}"
        if len(shape) == 3 and shape[1] > 1 and shape[2] <= _MOST_CHANNELS < shape[0]:
            return f"Samples of shape {shape} seem to have their channels last. To count pixels, give them as (C, H, W)"
        low, high = cls.box(domain, sample)
        if torch.as_tensor(high - low).isfinite().all():
            return ""
        return f"Under {cls.symbol} a changed feature may take any value, so each needs finite --bounds, or --fixed"

    @classmethod
    def box(cls, domain: Domain, x: Tensor) -> tuple[Any, Any]:
        """A table has no limits of its own. Its features stay in their training range, or as far out as they were."""
        low, high = domain.limits(x)
        if domain.own_units or domain.high == 1:
            return low, high
        return x.clamp_max(0).clamp_min(low), x.clamp_min(1).clamp_max(high)

    def project(self, points: Tensor) -> Tensor:
        inside = points.clamp(*self.limits)
        return self._keeping(inside, ((inside - self.origin) / self.span).square())

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return (self.step(points, gradient, 1.0) - points) / self.radius

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Values move by ``size`` times their range. The smaller the step, the more it keeps to the same pixels."""
        moved = self._moved(points, gradient, size)
        return self._keeping(moved, self._gains(moved, gradient) + max(0, 1 / size - 1) * self._changes(points))

    def advance(self, points: Tensor, gradient: Tensor, size: float) -> tuple[Self, Tensor]:
        """Values and the choice of pixels are optimised apart (after Zhong et al. 2024), so a pixel can come back."""
        content, worth = self.content, self.worth
        if content is None or worth is None:
            content = points.where(points != self.origin, self._moved(points, gradient, 1))
            worth = self._changes(points)
        content = self._moved(content, gradient, size)
        worth = worth.lerp(self._gains(content, gradient), min(max(size, _SLOWEST), 1))
        return replace(self, content=content, worth=worth), self._keeping(content, worth)

    def random_point(self, generator: torch.Generator) -> Tensor:
        return self._at_random(self._content(generator, at_limits=False), generator)

    def random_corner(self, generator: torch.Generator) -> Tensor:
        return self._at_random(self._content(generator), generator)

    def _content(self, generator: torch.Generator, at_limits: bool = True) -> Tensor:
        shares, (low, high) = noise.uniform(self.origin.shape, generator, self.origin.device), self.limits
        return (low + (high - low) * (shares.round() if at_limits else shares)).clamp(low, high)

    def _at_random(self, content: Tensor, generator: torch.Generator) -> Tensor:
        """A pixel that would stay as it is comes last."""
        lots = noise.uniform(as_planes(content)[:, 0].shape, generator, content.device)
        return self._only(self.chosen(lots * changed_pixels(content - self.origin)), content)

    def _moved(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        return (points + size * self.span * gradient.sign()).clamp(*self.limits)

    def _changes(self, points: Tensor) -> Tensor:
        return (points - self.origin).abs() / self.span

    def _gains(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Linear ones, as shares of the most that one feature could gain."""
        free = (gradient * self.span).where(torch.as_tensor(self.limits[1] > self.limits[0]), 0)
        return unit_peak(free) * (points - self.origin) / self.span

    def _keeping(self, points: Tensor, worth: Tensor) -> Tensor:
        return self._only(self.chosen(as_planes(worth).sum(1)), points)

    def _only(self, pixels: Tensor, points: Tensor) -> Tensor:
        return as_planes(points).where(pixels[:, None], as_planes(self.origin)).view(points.shape)


def as_planes(x: Tensor) -> Tensor:
    """[B, C, H, W]. A sample of two axes is one plane, since it may be a grey image."""
    return x.flatten(1, -3) if x.ndim >= 4 else x[:, None] if x.ndim == 3 else x[:, None, None]


def changed_pixels(offsets: Tensor) -> Tensor:
    """[B, H, W] bool."""
    return (as_planes(offsets) != 0).any(1)
