"""What gradient attacks raise."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.classifier import Classifier


class Outputs(NamedTuple):
    """One forward pass of a batch."""

    model: Classifier
    raw: Tensor
    labels: Tensor
    rows: Tensor
    """[B]: which of the attacked samples these are."""
    features: Tensor | None = None
    """The input of the last dense layer, if it was asked for."""


Loss = Callable[[Outputs], Tensor]
"""Gives a value for each sample."""


def _at(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def cross_entropy(outputs: Outputs) -> Tensor:
    return -_at(outputs.model.log_probs(outputs.raw), outputs.labels)


def own_loss(outputs: Outputs) -> Tensor:
    return outputs.model.loss(outputs.raw, outputs.labels)


def log_odds(outputs: Outputs) -> Tensor:
    """Of all rivals against the true class. It points where cross-entropy does, and never rounds to flat."""
    scores = outputs.model.class_scores(outputs.raw)
    return scores.scatter(1, outputs.labels[:, None], -torch.inf).logsumexp(1) - _at(scores, outputs.labels)


def weighted(weights: Tensor) -> Loss:
    """A fixed direction [n, N] among the class scores, such as a random mixture."""
    return lambda outputs: (outputs.model.class_scores(outputs.raw) * weights[outputs.rows]).sum(1)


def towards(rivals: Tensor, labels: Tensor, n_classes: int) -> Loss:
    """The margin of one rival, of ``rivals`` [n], over the true class."""
    return weighted((F.one_hot(rivals, n_classes) - F.one_hot(labels, n_classes)).float())


def input_gradient(values: Tensor, x: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(values.sum(), x, allow_unused=True, materialize_grads=True)[0].contiguous()
