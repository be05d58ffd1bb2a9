"""The metrics of uncertainty. Scores are float arrays in which higher means less sure; they may hold ±inf.

A metric that the data cannot define, such as an AUROC with no wrong answer, is NaN.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from rsbench.core.intervals import wilson

BINS = 15
_TRUE_POSITIVES = 0.95


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def share(chosen: np.ndarray) -> Estimate:
    if not len(chosen):
        return Estimate(math.nan)
    low, high = wilson(int(chosen.sum()), len(chosen))
    return Estimate(float(chosen.mean()), float(low), float(high))


def _ranked(sure: np.ndarray, unsure: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(whether each should be unsure, its rank). scikit-learn refuses infinite scores, and needs only their order."""
    return np.arange(len(sure) + len(unsure)) >= len(sure), scipy.stats.rankdata(np.concatenate([sure, unsure]))


def auroc(sure: np.ndarray, unsure: np.ndarray) -> Estimate:
    """The chance that one of ``unsure`` scores above one of ``sure``, with a tie as a half.

    The 95% interval is Wilson's, for the sample size that gives the variance of DeLong et al. (1988). Where that
    is 0 or undefined, the size is the smaller group's, which is the most cautious.
    """
    if not len(sure) or not len(unsure):
        return Estimate(math.nan)
    truth, ranks = _ranked(sure, unsure)
    # For each score, the share of the other group that lies below it.
    below = [
        (ranks[group] - scipy.stats.rankdata(own)) / (~group).sum() for group, own in ((~truth, sure), (truth, unsure))
    ]
    area, size = float(below[1].mean()), float(min(len(sure), len(unsure)))
    if size > 1:
        variance = sum(shares.var(ddof=1) / len(shares) for shares in below)
        size = area * (1 - area) / variance if 0 < area < 1 and variance > 1e-20 else size
    low, high = wilson(area * size, size)
    return Estimate(area, float(low), float(high))


def oscr(inside: np.ndarray, right: np.ndarray, outside: np.ndarray) -> float:
    """The area under the share of ``inside`` that is right and accepted, against that of ``outside`` accepted."""
    return float(right.mean()) * auroc(inside[right], outside).value if right.any() else 0.0


def precisions(inside: np.ndarray, outside: np.ndarray) -> tuple[float, float]:
    """(AUPR-in, AUPR-out), as average precisions."""
    from sklearn import metrics

    truth, ranks = _ranked(inside, outside)
    return float(metrics.average_precision_score(~truth, -ranks)), float(metrics.average_precision_score(truth, ranks))


def roc(inside: np.ndarray, outside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(the share of ``inside`` rejected, the share of ``outside`` rejected), as the threshold falls."""
    from sklearn import metrics

    return metrics.roc_curve(*_ranked(inside, outside))[:2]


def _order_statistic(scores: np.ndarray, count: float) -> float:
    rank = math.ceil(round(count, 9))
    return float(np.partition(scores, rank - 1)[rank - 1]) if rank <= len(scores) else math.inf


def threshold(scores: np.ndarray, accept: float) -> float:
    """The lowest that accepts at least this share of ``scores``."""
    return _order_statistic(scores, accept * len(scores))


def accepted(scores: np.ndarray, limit: float) -> np.ndarray:
    return (scores <= limit) & (scores < np.inf)


def fpr95(inside: np.ndarray, outside: np.ndarray) -> float:
    return float(accepted(outside, threshold(inside, _TRUE_POSITIVES)).mean())


def conformal_limit(nonconformity: np.ndarray, coverage: float) -> float:
    """The ⌈(n + 1)·coverage⌉-th smallest. With too few samples it is infinite, and every set holds every class."""
    return _order_statistic(nonconformity, coverage * (len(nonconformity) + 1))


def risk_curve(scores: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """[n]: the error rate among the k surest answers. Within a tie it is the mean over all orders."""
    _, groups, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    expected = np.repeat(np.bincount(groups, weights=wrong) / sizes, sizes)
    return expected.cumsum() / np.arange(1, len(scores) + 1)


def reliability(confidence: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(count, mean confidence, accuracy) of each bin that is not empty. The bins are equally wide."""
    columns = [np.ones(len(right)), confidence, right.astype(float)]
    counts, stated, hits = scipy.stats.binned_statistic(confidence.clip(0, 1), columns, "sum", BINS, (0, 1)).statistic
    used = counts > 0
    return counts[used], stated[used] / counts[used], hits[used] / counts[used]


def calibration(probs: np.ndarray, labels: np.ndarray, right: np.ndarray) -> dict[str, float]:
    """ECE; the NLL, with probabilities of at least 2.2e-16; and the Brier score, summed over the classes."""
    from sklearn import metrics

    counts, stated, accuracy = reliability(probs.max(1), right)
    classes = np.arange(probs.shape[1])
    return {
        "ece": float(np.average(np.abs(stated - accuracy), weights=counts)),
        "nll": float(metrics.log_loss(labels, probs, labels=classes)),
        "brier": float(metrics.brier_score_loss(labels, probs, labels=classes, scale_by_half=False)),
    }
