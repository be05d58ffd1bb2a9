"""Activations that never fall, and the lines that bound them on an interval [low, high].

A line is given by its slope alone. It passes through the function's value at `touch`, so every slope is sound.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

_SECANTS = 8
_TINY = 1e-30


class Activation(ABC):
    is_piecewise_linear = False

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def is_unstable(self, low: Tensor, high: Tensor) -> Tensor:
        """Where it is not linear."""

    @abstractmethod
    def slopes(self, low: Tensor, high: Tensor, below: bool) -> tuple[Tensor, Tensor]:
        """The least and the greatest that are worth trying, for a line ``below`` it or above."""

    @abstractmethod
    def first_guess(self, low: Tensor, high: Tensor) -> Tensor:
        """CROWN's place between those two, from 0 to 1."""

    @abstractmethod
    def touch(self, slope: Tensor, low: Tensor, high: Tensor, below: Tensor) -> Tensor:
        """The z at which f(z) − slope·z is least, or where not ``below``, greatest."""

    def split(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.where((low < 0) & (high > 0), 0, (low + high) / 2)

    def chord(self, low: Tensor, high: Tensor) -> Tensor:
        return (self(high) - self(low)) / (high - low).clamp_min(_TINY)

    def line(self, low: Tensor, high: Tensor, below: bool) -> tuple[Tensor, Tensor]:
        """CROWN's (slope, intercept)."""
        slope = torch.lerp(*self.slopes(low, high, below), self.first_guess(low, high))
        z = self.touch(slope, low, high, torch.tensor(below))
        return slope, self(z) - slope * z


class ReLU(Activation):
    is_piecewise_linear = True

    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def is_unstable(self, low: Tensor, high: Tensor) -> Tensor:
        return (low < 0) & (high > 0)

    def slopes(self, low: Tensor, high: Tensor, below: bool) -> tuple[Tensor, Tensor]:
        if below:
            return ((low >= 0) & (high > 0)).to(low), (high > 0).to(low)
        chord = high.relu() / (high.relu() + (-low).relu()).clamp_min(_TINY)
        return chord, chord

    def first_guess(self, low: Tensor, high: Tensor) -> Tensor:
        return (high > -low).to(low)

    def touch(self, slope: Tensor, low: Tensor, high: Tensor, below: Tensor) -> Tensor:
        """For the slopes that `slopes` allows."""
        return torch.where(below, low.relu().minimum(high), high)


class Sigmoid(Activation):
    def __call__(self, z: Tensor) -> Tensor:
        return z.sigmoid()

    def is_unstable(self, low: Tensor, high: Tensor) -> Tensor:
        return high > low

    def slopes(self, low: Tensor, high: Tensor, below: bool) -> tuple[Tensor, Tensor]:
        """Those of its convex or concave envelope at the two ends, from secants."""
        inner = torch.lerp(low, high, torch.linspace(0, 1, _SECANTS + 1).to(low).view(-1, *[1] * low.ndim))
        from_low, to_high = self.chord(low, inner[1:]), self.chord(inner[:-1], high)
        least, most = (from_low, to_high) if below else (to_high, from_low)
        return least.amin(0).clamp(0, 0.25), most.amax(0).clamp(0, 0.25)

    def first_guess(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, 0.5)

    def touch(self, slope: Tensor, low: Tensor, high: Tensor, below: Tensor) -> Tensor:
        """It is an end of the interval, or the point with that slope on the convex or the concave side."""
        sign, root = torch.where(below, 1, -1), (1 - 4 * slope).relu().sqrt()
        inner = (sign * (4 * slope / (1 + root) ** 2).log()).clamp(low, high)
        end = torch.where(below, high, low)
        return torch.where(sign * (self(inner) - self(end) - slope * (inner - end)) <= 0, inner, end)


RELU, SIGMOID = ReLU(), Sigmoid()
