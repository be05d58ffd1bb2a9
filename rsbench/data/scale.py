"""A table's features as shares of their range."""

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError

_FARTHEST = 1e6  # training ranges; float32 could not add an ε to more


class FeatureScale:
    """Maps each feature's training range to [0, 1]. A constant one has none, so neither models nor attacks get it."""

    def __init__(self, names: list[str], training: np.ndarray, file: str) -> None:
        self.varies = np.ptp(training, axis=0) > 0
        if not self.varies.any():
            raise InputError(f"Every feature of {file} is constant in the training rows.")
        self.names, self.constant = (np.array(names)[kept].tolist() for kept in (self.varies, ~self.varies))
        self._low, self._span = training.min(0)[self.varies], np.ptp(training, axis=0)[self.varies]
        self.record = tuple(training.min(0).tolist()), tuple(np.ptp(training, axis=0).tolist())
        """Every column's least value and range."""

    def __call__(self, rows: np.ndarray, file: str) -> Tensor:
        """From all columns, or only those of ``names``, to [n, 1, 1, len(names)]."""
        rows = ((rows if rows.shape[1] == len(self.names) else rows[:, self.varies]) - self._low) / self._span
        if (far := ~(np.abs(rows) <= _FARTHEST).all(0)).any():
            raise InputError(
                f"{file}: {self.names[far.argmax()]!r} has a value a million training ranges away. Mend it."
            )
        return torch.from_numpy(rows).float().reshape(-1, 1, 1, len(self.names))
