"""Linear functions of a layer's values, kept only on their receptive field."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional as F

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Coefficients:
    """``values`` [..., h, w, R] of R functions, within a window of the layer's last two axes. All others are 0."""

    values: Tensor
    top: int = 0
    left: int = 0

    @property
    def bottom(self) -> int:
        return self.top + self.values.shape[-3]

    @property
    def right(self) -> int:
        return self.left + self.values.shape[-2]

    def crop(self, layer: Tensor) -> Tensor:
        """[..., h, w, 1]."""
        return layer[..., self.top : self.bottom, self.left : self.right, None]

    def holding(self, values: Tensor) -> Self:
        return type(self)(values, self.top, self.left)

    def within(self, top: int, bottom: int, left: int, right: int) -> Self:
        """Padded or cut to another window."""
        margins = 0, 0, self.left - left, right - self.right, self.top - top, bottom - self.bottom
        return type(self)(F.pad(self.values, margins), top, left) if any(margins) else self

    def flat(self, shape: Shape) -> Tensor:
        """[size, R], for a layer of this shape."""
        return self.within(0, shape[-2], 0, shape[-1]).values.flatten(0, -2)

    def __add__(self, other: Self) -> Self:
        top, left = min(self.top, other.top), min(self.left, other.left)
        window = top, max(self.bottom, other.bottom), left, max(self.right, other.right)
        return type(self)(self.within(*window).values + other.within(*window).values, top, left)

    @classmethod
    def of_flat(cls, values: Tensor, shape: Shape) -> Self:
        return cls(values.reshape(*shape, -1))

    @classmethod
    def of_units(cls, units: Tensor, layer: Tensor, factors: Tensor | float = 1.0) -> Self:
        """A function for each of the ``units``, which are places in the flattened ``layer``."""
        height, width = layer.shape[-2:]
        planes, ys, xs = units // (height * width), units // width % height, units % width
        top, left = int(ys.min()), int(xs.min())
        values = layer.new_zeros(*layer.shape[:-2], int(ys.max()) + 1 - top, int(xs.max()) + 1 - left, len(units))
        values.flatten(0, -4)[planes, ys - top, xs - left, range(len(units))] = factors
        return cls(values, top, left)
