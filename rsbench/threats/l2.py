"""L2: the perturbation has a Euclidean length of at most ε."""

from functools import cache

import torch
from torch import Tensor

from rsbench.core.domain import TOLERANCE
from rsbench.threats.base import Ball, per_sample, random_signs, random_window, squared_length, unit_length

_PROJECTION_ROUNDS = 2
_TILES = 5


class L2(Ball):
    symbol, order = "L2", 2
    allows = "make a change of length up to {}"
    default_grid, default_eps = "0:0.5", "0.5"
    training_eps = {"grey": 1.0, "colour": 0.5, "table": 0.1}  # noqa: RUF012

    @staticmethod
    def distance(offsets: Tensor) -> Tensor:
        return offsets.flatten(1).norm(dim=1)

    def project(self, points: Tensor) -> Tensor:
        """The nearest point is clamp(origin + t·offset) for the largest t ≤ 1 that stays in the ball.

        Scaling and then clamping would throw away the length that the clamp removes, which is about half
        of it on a black background. Each round gives that length to the free pixels, and stays inside.
        """
        offset, tiny = points - self.origin, torch.finfo(points.dtype).tiny
        room = self.limits[0] - self.origin, self.limits[1] - self.origin
        budget = (self.radius * (1 - TOLERANCE)).square()  # leaves room for rounding in the sums
        scale = (budget / squared_length(offset).clamp_min(tiny)).sqrt().clamp_max(1)
        for _ in range(_PROJECTION_ROUNDS):
            moved = offset * scale
            clamped = moved.clamp(*room)
            stuck = clamped != moved
            left = (budget - squared_length(clamped * stuck)).relu()
            scale = (left / squared_length(offset * ~stuck).clamp_min(tiny)).sqrt().clamp(scale, scale**0)
        return torch.addcmul(self.origin, offset, scale).clamp_(*self.limits)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        blocked = torch.where(gradient > 0, points >= self.limits[1], points <= self.limits[0])
        return unit_length(gradient.masked_fill(blocked, 0))

    def random_point(self, generator: torch.Generator) -> Tensor:
        direction = unit_length(torch.randn(self.origin.shape, generator=generator))
        length = torch.rand(self.radius.shape, generator=generator) ** (1 / direction[0].numel())
        return self.project(torch.addcmul(self.origin, self.radius, (direction * length).to(self.origin)))

    def shrunk(self, moved: Tensor, weights: Tensor, offsets: Tensor, is_l1: bool) -> Tensor:
        if is_l1:
            return super().shrunk(moved, weights, offsets, is_l1)
        peak = per_sample(offsets.flatten(1).abs().amax(1), offsets)  # on which the pull then stays as it was
        return moved / (1 + weights / peak.maximum(self.radius / 100))

    def square_start(self, generator: torch.Generator) -> Tensor:
        """Tiles of dipoles."""
        offset, (height, width) = torch.zeros_like(self.origin), self.origin.shape[2:]
        side = max(1, min(height, width) // _TILES)
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                offset[:, :, top : top + side, left : left + side] = _random_dipole(offset, side, generator)
        return self.project(self.origin + self.radius * unit_length(offset))

    def square_step(self, points: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """Move the length in one square, and any that is unused, into another."""
        side = min(max(side, 3), *points.shape[2:])
        into, out_of = random_window(points, side, generator), random_window(points, side, generator)
        offset = points - self.origin
        unused = (self.radius.square() - squared_length(offset)).relu() / offset.shape[1]
        pattern = _random_dipole(offset, side, generator) + offset[into] / _channel_lengths(offset[into])
        freed = _channel_lengths(offset[out_of]).square()
        offset[out_of] = 0
        available = (freed + _channel_lengths(offset[into]).square() + unused).sqrt()
        offset[into] = pattern / _channel_lengths(pattern) * available
        return self.project(self.origin + offset)


def _channel_lengths(part: Tensor) -> Tensor:
    return part.square().sum((2, 3), keepdim=True).sqrt().clamp_min(1e-12)


@cache
def _dipole(side: int, device: torch.device) -> Tensor:
    """[side, side] of length 1: two peaked halves of opposite sign, to which convolutions are sensitive."""
    line = torch.arange(side + 1, device=device)

    def peak(height: int) -> Tensor:
        rings = torch.maximum((line[:height] - height // 2).abs()[:, None], (line[:side] - side // 2).abs())
        return (1 / line[1 : side // 2 + 2] ** 2).flip(0).cumsum(0).flip(0)[rings]

    pattern = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return pattern / pattern.norm()


def _random_dipole(like: Tensor, side: int, generator: torch.Generator) -> Tensor:
    pattern = _dipole(side, like.device)
    return (pattern.T if torch.rand((), generator=generator) < 0.5 else pattern) * random_signs(like, 1, generator)
