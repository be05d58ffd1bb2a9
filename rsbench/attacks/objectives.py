"""What gradient attacks raise. Each takes tables with an entry for every row of the arena."""

import torch
from torch import Tensor

from rsbench.attacks.target import Objective
from rsbench.core.classifier import Classifier, lead


def _at(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def cross_entropy(labels: Tensor) -> Objective:
    return lambda model, raw, rows: -_at(model.log_probs(raw), labels[rows])


def own_loss(labels: Tensor) -> Objective:
    return lambda model, raw, rows: model.loss(raw, labels[rows])


def margin(labels: Tensor) -> Objective:
    """The best rival's class score less the true class's."""
    return lambda model, raw, rows: lead(model.class_scores(raw), labels[rows])


def decision(labels: Tensor) -> Objective:
    """The best rival's log-probability less the true class's."""
    return lambda model, raw, rows: lead(model.log_probs(raw), labels[rows])


def log_odds(labels: Tensor) -> Objective:
    """Of all rivals against the true class. It points where cross-entropy does, and never rounds to flat."""

    def objective(model: Classifier, raw: Tensor, rows: Tensor) -> Tensor:
        scores = model.class_scores(raw)
        return scores.scatter(1, labels[rows, None], -torch.inf).logsumexp(1) - _at(scores, labels[rows])

    return objective


def weighted(weights: Tensor) -> Objective:
    """A fixed direction [n, N] among the class scores: one rival against the truth, or a random mixture."""
    return lambda model, raw, rows: (model.class_scores(raw) * weights[rows]).sum(1)
