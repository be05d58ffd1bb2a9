"""What gradient attacks raise."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.core.classifier import Classifier
from rsbench.core.rejection import OUT_OF_REACH, RejectRule


class Outputs(NamedTuple):
    """One forward pass of a batch."""

    model: Classifier
    raw: Tensor
    labels: Tensor
    rows: Tensor
    """[B]: which of the attacked samples these are."""
    features: Tensor | None = None
    """The input of the last dense layer, if it was asked for."""
    rule: RejectRule | None = None
    """With one, the scores lead to answers that are wrong and accepted."""
    targets: Tensor | None = None
    """With these, they lead to each sample's target: it is the only other class, and the best of the rest the truth."""

    def class_scores(self) -> Tensor:
        return self._guided(self.model.class_scores(self.raw), are_log_probs=False)

    def log_probs(self) -> Tensor:
        """With targets, their gradient points where that of the cross-entropy of the target does."""
        return self._guided(self.model.log_probs(self.raw), are_log_probs=True)

    def _guided(self, scores: Tensor, are_log_probs: bool) -> Tensor:
        if self.rule:
            scores = self.rule.aimed(self.model, self.raw, scores, self.labels)
            scores = scores.log_softmax(1) if are_log_probs else scores
        if self.targets is None:
            return scores
        truth, target = (classes.to(scores.device)[:, None] for classes in (self.labels, self.targets))
        own, others = scores.gather(1, target), scores.scatter(1, target, -torch.inf)
        best = others.amax(1, keepdim=True)
        best = with_gradient_of(others.logsumexp(1, keepdim=True), best.detach()) if are_log_probs else best
        scores = (
            (own.minimum(best).detach() - OUT_OF_REACH)
            .expand_as(scores)
            .scatter(1, truth, best)
            .scatter(1, target, own)
        )
        return scores.log_softmax(1) if are_log_probs else scores


Loss = Callable[[Outputs], Tensor]
"""Gives a value for each sample."""


def _at(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def cross_entropy(outputs: Outputs) -> Tensor:
    return -_at(outputs.log_probs(), outputs.labels)


def own_loss(outputs: Outputs) -> Tensor:
    return outputs.model.loss(outputs.raw, outputs.labels)


def log_odds(outputs: Outputs) -> Tensor:
    """Of all targets against the true class. It points where cross-entropy does, and never rounds to flat."""
    scores = outputs.class_scores()
    return scores.scatter(1, outputs.labels[:, None], -torch.inf).logsumexp(1) - _at(scores, outputs.labels)


def weighted(weights: Tensor) -> Loss:
    """A fixed direction [n, N] among the class scores, such as a random mixture."""
    return lambda outputs: (outputs.class_scores() * weights[outputs.rows]).sum(1)


def towards(targets: Tensor, labels: Tensor, n_classes: int) -> Loss:
    """The margin of one target, of ``targets`` [n], over the true class."""
    return weighted((F.one_hot(targets, n_classes) - F.one_hot(labels, n_classes)).float())


def input_gradient(values: Tensor, x: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(values.sum(), x, allow_unused=True, materialize_grads=True)[0].contiguous()
