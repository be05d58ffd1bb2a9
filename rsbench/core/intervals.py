"""The confidence interval of a share, and a paired test of two."""

import math
from statistics import NormalDist

import numpy as np
import scipy

_Z = NormalDist().inv_cdf(0.975)
LEAST_GAIN, _CHANCE = 0.03, 0.002


def wilson(count: np.ndarray | float, n: float) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson interval."""
    centre = (count + _Z**2 / 2) / (n + _Z**2)
    half = _Z * np.sqrt(count * (n - count) / n + _Z**2 / 4) / (n + _Z**2)
    return np.clip(centre - half, 0, 1).round(10), np.clip(centre + half, 0, 1).round(10)


def is_clearly_better(right: np.ndarray, right_before: np.ndarray) -> bool:
    """By a sign test on the samples where the two masks differ, and by enough to matter."""
    gained, lost = int((right & ~right_before).sum()), int((right_before & ~right).sum())
    return (
        gained - lost >= math.ceil(LEAST_GAIN * len(right))
        and scipy.stats.binom.cdf(lost, gained + lost, 0.5) <= _CHANCE
    )
