"""The confidence interval of a share."""

from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


def wilson(count: np.ndarray | float, n: float) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson interval."""
    centre = (count + _Z**2 / 2) / (n + _Z**2)
    half = _Z * np.sqrt(count * (n - count) / n + _Z**2 / 4) / (n + _Z**2)
    return np.clip(centre - half, 0, 1).round(10), np.clip(centre + half, 0, 1).round(10)
