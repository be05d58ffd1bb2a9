"""The box that valid inputs lie in."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rsbench.core.choices import Kind

TOLERANCE = 1e-6  # float32(x + ε) can lie this far outside the exact ball


@dataclass(frozen=True)
class Domain:
    """The limits are two numbers, or two tensors with a value for each feature. The default is that of images."""

    low: Any = 0.0
    high: Any = 1.0

    @classmethod
    def of(cls, kind: Kind) -> Self:
        """A table's features are scaled to their training range, and may leave it."""
        return cls() if kind == "image" else cls(-math.inf, math.inf)

    def like(self, x: Tensor) -> "Domain":
        """With limits that broadcast against the batch ``x``."""
        if not isinstance(self.low, Tensor):
            return self
        return Domain(self.low.to(x).view(x.shape[1:]), self.high.to(x).view(x.shape[1:]))

    def span(self, shape: tuple[int, ...]) -> Tensor:
        """Each feature's whole range in float64, or if that is unbounded, its training range."""
        return torch.as_tensor(self.high - self.low).cpu().double().nan_to_num(posinf=1.0).expand(shape)
