"""What clean answers show besides accuracy: macro averages, and a model that has learned nothing."""

import numpy as np

from rsbench.core.intervals import wilson

_ENOUGH = 30  # with fewer samples the interval is so wide that it would take in chance for a good model


def macro_scores(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Means over the classes that have test samples. One that is never predicted has a precision of 0."""
    from sklearn.metrics import precision_recall_fscore_support

    found = precision_recall_fscore_support(
        labels, predictions, labels=np.unique(labels), average="macro", zero_division=0
    )
    return {f"macro_{name}": round(float(found[k]), 10) for k, name in enumerate(("precision", "recall", "f1"))}


def is_collapsed(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """No better than always answering the commonest class, or not surely better than guessing."""
    correct, counts = int((predictions == labels).sum()), np.unique(labels, return_counts=True)[1]
    if len(counts) == 1 or counts.max() == 1:  # one class, or one sample of each, cannot tell
        return correct == 0
    guessing = len(labels) >= _ENOUGH and wilson(correct, len(labels))[0] <= 1 / len(counts)
    # With lopsided classes a good model can be right less often than a constant one, so balanced accuracy decides.
    right = np.bincount(labels, predictions == labels)[np.unique(labels)]
    smoothed = (right + 1) / (counts + 2)
    balanced = (right / counts).mean() - 2 * np.sqrt((smoothed * (1 - smoothed) / counts).sum()) / len(counts)
    return bool((correct <= counts.max() or guessing) and balanced <= 1 / len(counts))
