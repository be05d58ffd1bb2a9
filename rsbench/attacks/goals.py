"""What an attacker wants: when a point counts as a success, and the loss that leads there."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.losses import Outputs
from rsbench.core.classifier import decide, margin_against
from rsbench.core.compute import as_float64


class Goal(ABC):
    start: Tensor | None = None
    """[n, C]: the values of the clean samples, for a goal that is a matter of degree. It may have several columns."""
    target_classes: Tensor | None = None
    """[n]: the one class that counts for each sample, if any. `evaluate` gets these in place of the labels."""

    @abstractmethod
    def evaluate(self, model: DeployedModel, points: Tensor, labels: Tensor, columns: Sequence[int]) -> Tensor:
        """[B, len(columns)] float64, for the judge. Higher is better, −inf fails, and NaN counts as 0."""

    @abstractmethod
    def margin(self, outputs: Outputs) -> Tensor:
        """[B]: how good a point looks to the attack that proposes it."""

    @abstractmethod
    def loss(self, outputs: Outputs) -> Tensor:
        """[B]: leads towards the goal on the class scores, which do not saturate."""


class Misclassification(Goal):
    """Any wrong answer that the model does not reject. A subclass asks for a particular one by overriding `lead`."""

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """[B], from log-probabilities or class scores [B, N]. The goal is reached from 0 up."""
        return margin_against(scores, labels)

    def evaluate(self, model: DeployedModel, points: Tensor, labels: Tensor, columns: Sequence[int]) -> Tensor:
        """A success must be a wrong answer whatever `lead` says, since it enters the worst case. NaN is wrong."""
        log_probs, excess = model.answers(points)
        labels = labels.to(log_probs.device)
        reached = (decide(log_probs) != labels) & ~(self.lead(log_probs, labels) < 0) & ~(excess > 0)
        return torch.where(log_probs.isnan().any(1), torch.nan, reached.double().log())[:, None]

    def margin(self, outputs: Outputs) -> Tensor:
        log_probs = outputs._replace(raw=as_float64(outputs.raw)).log_probs()
        return self.lead(log_probs, outputs.labels.to(log_probs.device)).float().nan_to_num(torch.inf)

    def loss(self, outputs: Outputs) -> Tensor:
        return self.lead(outputs.class_scores(), outputs.labels)


MISCLASSIFICATION = Misclassification()
