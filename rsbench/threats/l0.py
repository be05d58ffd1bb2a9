"""L0: at most ε pixels change, by any amount. The channels of a pixel count once."""

import math

import torch
from torch import Tensor

from rsbench.core import noise
from rsbench.threats.pixels import PixelThreat, as_planes, changed_pixels

_FIRST_SWAP = 0.5  # of the changed pixels, in one query of the black-box search
_KNEE = 0.1  # of a feature's range: the penalty log(_KNEE + change) is nearly flat beyond it


class L0(PixelThreat):
    symbol, order = "L0", 0
    allows = "change up to {} pixels or features"
    default_grid, default_eps = "0:10", "10"
    meaning = "In L0, ε is a count of pixels, or of a table's features; usual values are 1 to 50 pixels"

    @staticmethod
    def distance(offsets: Tensor) -> Tensor:
        return changed_pixels(offsets).sum((1, 2)).to(offsets)

    @staticmethod
    def largest(height: int, width: int) -> int:
        return height * width

    def chosen(self, worth: Tensor) -> Tensor:
        return _first(worth, self.radius.flatten(1).ceil())

    def shrunk(self, moved: Tensor, weights: Tensor, offsets: Tensor, is_l1: bool) -> Tensor:
        """Reweighted L1 (Candès et al. 2008): a pixel that has changed much may change more for little."""
        if not is_l1:
            changes = as_planes(offsets.abs() / self.span).amax(1, keepdim=True)
            weights = (as_planes(weights) * (_KNEE + 0.5) / (_KNEE + changes)).view(moved.shape)
        return super().shrunk(moved, weights / self.span, offsets, is_l1)

    def square_step(self, points: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """Sparse-RS (Croce et al. 2022): some changed pixels, at least one, give way to others of extreme colours."""
        content, changed = self._content(generator), changed_pixels(points - self.origin)
        lots = noise.uniform((2, *changed.shape), generator, points.device)
        budget = self.radius.flatten(1).ceil()
        swapped = (budget * _FIRST_SWAP * side**2 / math.prod(points.shape[2:])).ceil()
        kept = changed & _first(lots[0] * changed, budget - swapped)
        chosen = self.chosen(kept + lots[1] * changed_pixels(content - self.origin))
        return self._only(chosen, points.where(kept[:, None], content))


def _first(worth: Tensor, counts: Tensor) -> Tensor:
    """The ``counts`` [B, 1] pixels of each sample that are worth most."""
    order = worth.flatten(1).argsort(dim=1, descending=True, stable=True)
    ranks = torch.arange(order.shape[1], device=order.device)
    return torch.zeros_like(order, dtype=torch.bool).scatter(1, order, ranks < counts).view(worth.shape)
