"""The goal of an attack on masks or on several labels, and the losses that lead there.

Labels are [B, P], with −1 for an element that is not scored. A model's raw outputs are [B·P, ...].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal
from rsbench.attacks.losses import Loss, Outputs
from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.core.classifier import Classifier, decide
from rsbench.core.rejection import scores_to_reject_by
from rsbench.uq.scores.function import unsaturated

WRONG, WRONG_AND_ACCEPTED = 0, 1
_FAR = 30.0
_TO_ACCEPTANCE = 1.0  # how far an element that has just turned wrong is taken to be from acceptance


class Referral(NamedTuple):
    """An element goes to a person if this uncertainty score is above the threshold."""

    score: str
    threshold: float

    def scores(self, model: Classifier, raw: Tensor) -> Tensor:
        return scores_to_reject_by(model, raw)[self.score].nan_to_num(torch.inf)


class Answers(NamedTuple):
    """Each is [B, P]."""

    classes: Tensor
    """−1 for a tie or a NaN."""
    uncertainty: Tensor
    referred: Tensor


def answers_of(model: Classifier, raw: Tensor, count: int, referral: Referral | None) -> Answers:
    classes = decide(model.log_probs(raw)).view(count, -1)
    if not referral:
        return Answers(classes, torch.zeros_like(classes), torch.zeros_like(classes, dtype=torch.bool))
    scores = referral.scores(model, raw).view(count, -1)
    return Answers(classes, scores, scores > referral.threshold)


def deployed_answers(model: DeployedModel, x: Tensor, referral: Referral | None) -> Answers:
    model.count(len(x))
    return Answers(
        *model.batcher.map(lambda part: answers_of(model.model, model.outputs(part), len(part), referral), x)
    )


def harm(answers: Answers, labels: Tensor) -> Tensor:
    """[B, 2]: how many scored elements are wrong, and how many are wrong and accepted."""
    wrong = (answers.classes != labels.to(answers.classes)) & (labels.to(answers.classes) >= 0)
    return torch.stack([wrong.sum(1), (wrong & ~answers.referred).sum(1)], 1)


def margins(scores: Tensor, labels: Tensor) -> Tensor:
    """[B, P]: the other classes' lead over the true one."""
    truth = labels.clamp_min(0).view(-1, 1)
    return (scores.scatter(1, truth, -1e30).max(1).values - scores.gather(1, truth)[:, 0]).view(labels.shape)


def lead_of(classes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """[B, P]: that of these ``classes`` over the true ones."""
    pair = scores.gather(1, torch.stack([classes.flatten(), labels.flatten()], 1).clamp_min(0))
    return (pair[:, 0] - pair[:, 1]).view(labels.shape)


@dataclass
class WrongElements(Goal):
    """Its columns are those of `harm`. Attacks follow the one that is ``aimed`` at."""

    start: Tensor | None = None
    referral: Referral | None = None
    aimed: int = WRONG

    def evaluate(self, model: DeployedModel, points: Tensor, labels: Tensor, columns: Sequence[int]) -> Tensor:
        found = harm(deployed_answers(model, points, self.referral), labels)[:, [*columns]]
        return (found.cpu() if found.is_mps else found).double()

    @torch.no_grad()
    def margin(self, outputs: Outputs) -> Tensor:
        """The count, and a fraction that grows as the right elements near the boundary, to guide a random search."""
        model, raw, labels = outputs[:3]
        leads = margins(model.log_probs(raw), labels).nan_to_num(0.0)
        counted = is_wrong = (leads >= 0) & (labels >= 0)
        if self.aimed == WRONG_AND_ACCEPTED and self.referral:
            counted = is_wrong & (self.referral.scores(model, raw).view(labels.shape) <= self.referral.threshold)
        return counted.sum(1) + (leads.clamp_max(0).exp() * (labels >= 0)).mean(1) / 2

    def loss(self, outputs: Outputs) -> Tensor:
        """Plain cross-entropy, which is what people run. It spends most on the elements that are wrong already."""
        log_probs, labels = outputs.model.log_probs(outputs.raw), outputs.labels
        return -(log_probs.gather(1, labels.clamp_min(0).view(-1, 1)).view(labels.shape) * (labels >= 0)).sum(1)

    def smooth_count(self, widths: Tensor, follows_answers: bool, targets: Tensor | None = None) -> Loss:
        """The count, with each element's step rounded to a sigmoid of its sample's entry of ``widths`` [n].

        It follows the class scores, which do not saturate, or else the log-probabilities, which give the answers. An
        element that is still right goes towards its class of ``targets`` [n, P], or with −1 towards the nearest.
        """

        def loss(outputs: Outputs) -> Tensor:
            model, raw, labels, rows = outputs[:4]
            scores, width = model.log_probs(raw) if follows_answers else model.class_scores(raw), widths[rows, None]
            leads = margins(scores, labels)
            if targets is not None:
                leads = leads.where((leads >= 0) | (targets[rows] < 0), lead_of(targets[rows], scores, labels))
            if self.aimed == WRONG_AND_ACCEPTED and self.referral:
                leads = _towards_acceptance(self.referral, model, raw, leads)
            return ((leads / width).sigmoid() * width * (labels >= 0)).sum(1)

        return loss


def _towards_acceptance(referral: Referral, model: Classifier, raw: Tensor, leads: Tensor) -> Tensor:
    """A right element has first to turn wrong. A wrong one has to become sure, which a larger lead also serves."""
    name, threshold = referral
    score = unsaturated(name, referral.scores(model, raw)).view(leads.shape)
    slack = (unsaturated(name, raw.new_tensor(threshold)) - score).nan_to_num(0.0).clamp(-_FAR, _FAR)
    return torch.where(
        leads < 0, leads - _TO_ACCEPTANCE, with_gradient_of(slack + leads / 2, slack.detach().minimum(leads.detach()))
    )
