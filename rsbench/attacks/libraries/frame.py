"""Other people's attacks take images [B, C, H, W] in [0, 1]. This shows them any input as one."""

import math

import torch
from torch import Tensor

from rsbench.core.domain import Domain
from rsbench.threats.base import ThreatGrid, as_images


class UnitFrame:
    """One scale serves all features, so a ball stays a ball, of radius ε/``scale``. Images are left as they are."""

    def __init__(self, x: Tensor, grid: ThreatGrid) -> None:
        self.shape, self.domain, self.scale = x.shape[1:], grid.domain, 1.0
        self.counts = grid.norm.is_count
        self.is_unit = not self.domain.recorded() and self.domain == Domain()
        if not self.is_unit:
            reach, (low, high) = math.inf if self.counts else float(grid.eps[-1]), grid.ball.box(self.domain, x)
            self.low, self.high = (x - reach).clamp(low, high).amin(0), (x + reach).clamp(low, high).amax(0)
            self.scale = float((self.high - self.low).max())

    def radius(self, eps: float) -> float:
        return eps if self.counts else eps / self.scale

    def shown(self, x: Tensor) -> Tensor:
        return as_images(x if self.is_unit else ((x - self.low) / self.scale).clamp(0, 1))

    def restored(self, images: Tensor) -> Tensor:
        """No gradient flows to a fixed feature, so gradient steps leave it alone."""
        x = images.reshape(len(images), *self.shape)
        if self.is_unit:
            return x
        x = (x * self.scale + self.low).minimum(self.high)
        return torch.where(self.domain.is_fixed(x), x.detach(), x)
