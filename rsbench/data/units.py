"""From the inputs that attacks work on to the values that the user's model takes."""

import numpy as np
import torch
from torch import Tensor, nn

from rsbench.core.compute import constants
from rsbench.data.given_values import GivenValues
from rsbench.data.layout import Layout

Scale = tuple[tuple[float, ...], tuple[float, ...]]
"""Each feature's least value and its range."""


class OwnUnits(nn.Module):
    """With a ``scale``, shares of a range become rows as the file has them, constant columns included.

    With a ``layout``, a table's features become its numbers.
    """

    def __init__(self, scale: Scale | None, given: GivenValues | None, layout: Layout | None = None) -> None:
        super().__init__()
        self.scale, self.given, self.layout = scale, given, layout
        self.whole = layout.whole if layout else ()
        if scale:
            self.places = np.maximum(np.cumsum(np.array(scale[1]) > 0) - 1, 0).tolist()

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """``dtype`` is the model's. Half precision is left to the caller, which standardises first."""
        rows = self._unscaled(x, torch.promote_types(dtype, torch.float32))
        if self.whole:
            places = constants(self.whole, torch.long, x.device)
            rows = _with_values(rows, rows.detach().index_copy(1, places, rows.detach()[:, places].round()))
        return self.layout.collapsed(rows) if self.layout else rows

    def _unscaled(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.scale:
            low, span = (torch.tensor(values, dtype=dtype, device=x.device) for values in self.scale)
            rows = x.flatten(1)[:, self.places].to(dtype) * span + low
        elif self.given and dtype == torch.float64:
            rows = x.to(dtype)
        else:
            return x
        if not self.given:
            return rows
        own, is_known = self.given.look_up(x, dtype)
        if self.scale:
            own, is_known = own.flatten(1)[:, self.places], is_known.flatten(1)[:, self.places] & (span > 0)
        return _with_values(rows, torch.where(is_known, own, rows.detach()))


def _with_values(rows: Tensor, values: Tensor) -> Tensor:
    """Exactly ``values``, with the gradient of ``rows``."""
    return values + (rows - rows.detach())
