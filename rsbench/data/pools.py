"""Pools for simulated labelling: with repeated samples, or with others mixed in. They decode only what is read."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.domain import Domain
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split, as_pixels

NOISE = 0.03  # about a tenth of MNIST's deviation, as in Kirsch et al. (2019)
_PATTERNS = 101  # more than the most copies, so that each copy of a sample gets another


def repeated(split: Split, copies: int, domain: Domain) -> Split:
    """Each sample ``copies`` times in a row, with fixed Gaussian noise."""
    if copies == 1:
        return split
    noise = NOISE * torch.randn(_PATTERNS, *split[:1].images().shape[1:], generator=make_generator("copies"))

    def read(rows: np.ndarray) -> Tensor:
        return (as_pixels(split[rows // copies].images()) + noise[rows % _PATTERNS]).clamp(domain.low, domain.high)

    return Split(np.arange(len(split) * copies), split.labels.repeat_interleave(copies), read)


def joined(*parts: Split) -> Split:
    starts = np.cumsum([0, *map(len, parts)])

    def read(rows: np.ndarray) -> Tensor:
        owners = np.searchsorted(starts, rows, side="right") - 1
        pieces = [as_pixels(parts[k][rows[owners == k] - starts[k]].images()) for k in np.unique(owners)]
        width = max(piece.shape[-1] for piece in pieces)  # those of texts differ
        return torch.cat([F.pad(piece, (0, width - piece.shape[-1])) for piece in pieces])[
            owners.argsort(kind="stable").argsort()
        ]

    return Split(np.arange(starts[-1]), torch.cat([part.labels for part in parts]), read)
