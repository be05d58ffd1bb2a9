"""Patches: one square with a side of ε pixels, of any content, anywhere. In a single line it is a run of ε."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core import noise
from rsbench.core.choices import Kind
from rsbench.core.domain import Domain
from rsbench.threats.base import random_signs
from rsbench.threats.pixels import PixelThreat, as_planes, changed_pixels

_MOVES = 0.4  # of the queries of the black-box search


@dataclass(frozen=True)
class Patch(PixelThreat):
    symbol = "patch"
    allows = "replace a square of side {}"
    default_grid, default_eps = "0:5", "5"
    meaning = "For a patch, ε is its side in pixels; usual values are 2 to 8 of 32, or 16 to 50 of 224"

    mask: Tensor | None = None
    """[B, H, W] bool: its pixels, if its place is fixed."""

    @staticmethod
    def distance(offsets: Tensor) -> Tensor:
        """The side of the smallest square that covers the changes."""
        starts, ends = _extent(changed_pixels(offsets))
        return (ends - starts).amax(1).clamp_min(0).to(offsets)

    @staticmethod
    def largest(height: int, width: int) -> int:
        return width if height == 1 else min(height, width)

    @classmethod
    def why_unsupported(cls, eps: float, shape: tuple[int, ...], kind: Kind, domain: Domain) -> str:
        if kind == "table":
            return "A patch covers neighbouring pixels, and a table has none. --norm l0 changes any ε features"
        return super().why_unsupported(eps, shape, kind, domain)

    def chosen(self, worth: Tensor) -> Tensor:
        """Every square's sum comes from the cumulative sums along both axes."""
        if self.mask is not None:
            return self.mask
        for axis, sides in enumerate(self._sides.T, start=1):
            length, totals = worth.shape[axis], F.pad(worth.movedim(axis, 2).cumsum(2), (1, 0))
            starts = torch.arange(length, device=worth.device).minimum(length - sides[:, None])
            starts = starts[:, None].expand(-1, totals.shape[1], -1)
            worth = (totals.gather(2, starts + sides[:, None, None]) - totals.gather(2, starts)).movedim(2, axis)
        best = worth.flatten(1).argmax(1)
        return self._covering(torch.stack([best // worth.shape[2], best % worth.shape[2]], dim=1))

    def places(self, most: int) -> Tensor:
        """Top left corners, for the first sample's ε."""
        counts = [length - side + 1 for length, side in zip(self._shape, self._sides[0].tolist(), strict=True)]
        thinning = min(1, most / math.prod(counts)) ** (1 / max(1, sum(count > 1 for count in counts)))
        lines = (torch.linspace(0, count - 1, math.ceil(count * thinning)).round().long() for count in counts)
        return torch.cartesian_prod(*lines).to(self.origin.device)

    def within(self, places: Tensor) -> Self:
        return replace(self, mask=self._covering(places))

    def advance(self, points: Tensor, gradient: Tensor, size: float) -> tuple[Self, Tensor]:
        if self.mask is None:
            return super().advance(points, gradient, size)
        return self, self._only(self.mask, self._moved(points, gradient, size))

    def _at_random(self, content: Tensor, generator: torch.Generator) -> Tensor:
        return self._only(self._covering(self._random_places(generator)) if self.mask is None else self.mask, content)

    def square_step(self, points: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """Patch-RS (Croce et al. 2022): the patch moves with its content, or a square in it gets one extreme colour."""
        share, place = side / min(points.shape[2:]), self._inside(_extent(changed_pixels(points - self.origin))[0])
        if torch.rand((), generator=generator) < _MOVES:
            way = (self._random_places(generator) - place) * float(torch.rand((), generator=generator)) ** 2
            shift = (way.sign() * way.abs().ceil()).long()
            for axis in (2, 3):
                length = points.shape[axis]
                source = (torch.arange(length, device=points.device) - shift[:, axis - 2, None]) % length
                points = points.gather(axis, source[:, None].unsqueeze(5 - axis).expand_as(points))
            return self._only(self._covering(place + shift), points.clamp(*self.limits))
        inner = replace(self, radius=self.radius * share * float(torch.rand((), generator=generator).clamp_min(1e-3)))
        shares = noise.uniform(place.shape, generator, points.device)
        corner = place + (shares * (self._sides - inner._sides + 1)).long()
        painted = self._moved(points, random_signs(points, 1, generator), 1.0)
        return painted.where(inner._covering(corner)[:, None], points)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(as_planes(self.origin).shape[2:])

    @property
    def _sides(self) -> Tensor:
        """[B, 2]: (height, width), cut to the image's."""
        side = self.radius.flatten().ceil().long()
        return torch.stack([side.clamp_max(length) for length in self._shape], dim=1)

    def _inside(self, places: Tensor) -> Tensor:
        return places.clamp_min(0).minimum(self._last_places)

    @property
    def _last_places(self) -> Tensor:
        return torch.stack([length - sides for length, sides in zip(self._shape, self._sides.T, strict=True)], dim=1)

    def _random_places(self, generator: torch.Generator) -> Tensor:
        shares = noise.uniform((len(self.origin), 2), generator, self.origin.device)
        return self._inside((shares * (self._last_places + 1)).long())

    def _covering(self, places: Tensor) -> Tensor:
        starts = self._inside(places)
        ends, lines = starts + self._sides, torch.arange(max(self._shape), device=places.device)
        covered = (starts[..., None] <= lines) & (lines < ends[..., None])
        return covered[:, 0, : self._shape[0], None] & covered[:, 1, None, : self._shape[1]]


def _extent(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """[B, 2] each: the first (row, column) that has one of these pixels, and one past the last."""
    lines = [pixels.any(2).cumsum(1), pixels.any(1).cumsum(1)]
    starts = torch.stack([(counts == 0).sum(1) for counts in lines], dim=1)
    ends = torch.stack([(counts < counts[:, -1:]).sum(1) + (counts[:, -1] > 0) for counts in lines], dim=1)
    return starts, ends
