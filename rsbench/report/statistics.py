"""The two judgements that the tables make about a count of right answers."""

import numpy as np
from scipy.special import ndtri

_Z = ndtri(0.975)
_ENOUGH = 30  # with fewer samples the interval is so wide that it would take in chance for a good model


def wilson(correct: np.ndarray | int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson interval."""
    centre = (correct + _Z**2 / 2) / (n + _Z**2)
    half = _Z * np.sqrt(correct * (n - correct) / n + _Z**2 / 4) / (n + _Z**2)
    return np.clip(centre - half, 0, 1).round(10), np.clip(centre + half, 0, 1).round(10)


def is_collapsed(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """No better than always answering the commonest class, or not surely better than guessing."""
    correct, counts = int((predictions == labels).sum()), np.unique(labels, return_counts=True)[1]
    if len(counts) == 1:  # a sample of one class cannot tell
        return correct == 0
    guessing = len(labels) >= _ENOUGH and wilson(correct, len(labels))[0] <= 1 / len(counts)
    return bool(correct <= counts.max() or guessing)
