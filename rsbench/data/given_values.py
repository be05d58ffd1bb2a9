"""The user's own values behind the float32 inputs that attacks work on.

A code such as 0.1, or a share of a wide range, is another number in float32. A model gets the user's own value wherever
no attack has moved it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class GivenValues:
    """A table for each feature. Of two values that share one float32, it keeps the first."""

    def __init__(self, parts: Sequence[tuple[Tensor, np.ndarray]] = ()) -> None:
        self._parts = [*parts]
        self._tables: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}

    def __deepcopy__(self, _: object) -> "GivenValues":
        return self

    def add(self, stored: Tensor, given: np.ndarray) -> None:
        """Both have the shape [n, ...]. Samples of another size than the first are refused elsewhere."""
        if not self._parts or stored[0].numel() == self._parts[0][0][0].numel():
            self._parts.append((stored, given))
            self._tables.clear()

    def rows(self) -> tuple[Tensor, Tensor]:
        """(stored, given), each [n, F]."""
        given = np.concatenate([part.reshape(len(part), -1) for _, part in self._parts], dtype=np.float64)
        return torch.cat([part.flatten(1) for part, _ in self._parts]), torch.from_numpy(given)

    def look_up(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """(the user's values, where there is one), both of the shape of ``x``."""
        if (key := (x.device, dtype)) not in self._tables:
            stored, given = self.rows()
            stored, order = stored.T.contiguous().sort(stable=True)
            self._tables[key] = stored.to(x.device), given.T.gather(1, order).to(dtype).to(x.device)
        (stored, given), columns = self._tables[key], x.detach().flatten(1).T.contiguous().float()
        places = torch.searchsorted(stored, columns).clamp_max(stored.shape[1] - 1)
        return given.gather(1, places).T.reshape(x.shape), (stored.gather(1, places) == columns).T.reshape(x.shape)


def may_be_rounded(array: np.ndarray) -> bool:
    return not np.can_cast(array.dtype, np.float32)
