"""From the inputs that attacks work on to the values that the user's model takes."""

import numpy as np
import torch
from torch import Tensor, nn

from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.data.given_values import GivenValues

Scale = tuple[tuple[float, ...], tuple[float, ...]]
"""Each column's least value and its range."""


class OwnUnits(nn.Module):
    """With a ``scale``, shares of a range become rows [B, F] as the file has them, constant columns included."""

    def __init__(self, scale: Scale | None, given: GivenValues | None) -> None:
        super().__init__()
        self.scale, self.given = scale, given
        if scale:
            self.places = np.maximum(np.cumsum(np.array(scale[1]) > 0) - 1, 0).tolist()

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """``dtype`` is the model's. Half precision is left to the caller, which standardises first."""
        dtype = torch.promote_types(dtype, torch.float32)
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
        return with_gradient_of(rows, torch.where(is_known, own, rows.detach()))
