"""What an attacker may want of an uncertainty score."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal
from rsbench.attacks.losses import Outputs, log_odds
from rsbench.attacks.repair.repaired import Repaired
from rsbench.core.classifier import decide, margin_against
from rsbench.core.compute import as_float64
from rsbench.threats.base import per_sample
from rsbench.uq.scores.function import ScoreFunction, unsaturated

_FORBIDDEN = -1e3  # below the unsaturated form of any score


@dataclass(frozen=True)
class Aim:
    """Which way a score is pushed, and what the model must answer at the attacker's point."""

    name: str
    sign: Literal[-1, 1]
    """+1 seeks uncertainty, and −1 confidence."""
    answer: Literal["any", "label", "other"]

    def allows(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        """[B] bool. Outputs with a NaN are no answer."""
        same = decide(log_probs) == labels.to(log_probs.device)
        return (same | ~same if self.answer == "any" else same == (self.answer == "label")) & ~log_probs.isnan().any(1)

    def classes_to_try(self, class_scores: Tensor, labels: Tensor, most: int) -> Tensor:
        """[n, at most ``most``]: the classes worth moving towards, the likeliest first."""
        if self.sign < 0 and self.answer == "label":
            return labels[:, None]
        shun_label = self.sign > 0 or self.answer == "other"
        scores = class_scores.nan_to_num(0.0).to(labels.device)
        scores = scores.scatter(1, labels[:, None], -torch.inf) if shun_label else scores
        return scores.topk(min(most, scores.shape[1] - shun_label)).indices


FAMILIAR = Aim("ood", -1, "any")  # an OoD input is made to look familiar
# These two invert the ranking of answers, and change none (Galil and El-Yaniv 2021).
OVERCONFIDENT, UNDERCONFIDENT = Aim("wrong-answers", -1, "label"), Aim("right-answers", 1, "label")
WRONG_AND_ACCEPTED = Aim("hidden-flips", -1, "other")
UNCOVERED = Aim("coverage", 1, "any")  # the true class is driven out of the conformal set
AIMS = {aim.name: aim for aim in (FAMILIAR, OVERCONFIDENT, UNDERCONFIDENT, WRONG_AND_ACCEPTED, UNCOVERED)}


@dataclass(frozen=True, eq=False)
class ScoreGoal(Goal):
    """The extreme of each score of ``names``, which are its columns. Its values are the scores times the aim's sign."""

    aim: Aim
    scores: ScoreFunction
    names: Sequence[str]
    start: Tensor | None = None
    choices: Tensor = field(default_factory=torch.Tensor)
    """For each row of one search: the column that `margin` raises, or the class that `loss` moves towards."""

    def evaluate(self, model: DeployedModel, points: Tensor, labels: Tensor, columns: Sequence[int]) -> Tensor:
        raw, scores = self.scores.read([self.names[column] for column in columns], points, labels)
        return (self.aim.sign * scores).where(self.aim.allows(model.model.log_probs(raw), labels)[:, None], -torch.inf)

    def margin(self, outputs: Outputs) -> Tensor:
        """The score itself, in its unsaturated form."""
        model, raw, labels, rows, features, *_ = outputs = outputs._replace(raw=as_float64(outputs.raw))
        own = model.original_outputs(raw) if isinstance(model, Repaired) else raw
        values, chosen = raw.new_zeros(len(raw)), self.choices[rows].to(raw.device)
        for column in chosen.unique().tolist() if chosen.is_cpu else range(len(self.names)):
            at, name = chosen == column, self.names[column]
            these = None if features is None else _only_for(at, features)
            score = self.scores.values([name], _only_for(at, own), these, labels)
            values = (self.aim.sign * unsaturated(name, score[:, 0])).where(at, values)
        return values if self.aim.answer == "any" else self._constrained(values, outputs)

    def margins(self, outputs: Outputs) -> Tensor:
        """[B, S]: the `margin` of every score, with no gradient."""
        outputs = outputs._replace(raw=as_float64(outputs.raw))
        scores = self.scores.values(self.names, outputs.raw, outputs.features, outputs.labels)
        values = [self.aim.sign * unsaturated(name, scores[:, k]) for k, name in enumerate(self.names)]
        return torch.stack([one if self.aim.answer == "any" else self._constrained(one, outputs) for one in values], 1)

    def loss(self, outputs: Outputs) -> Tensor:
        odds = -log_odds(outputs._replace(labels=self.choices[outputs.rows])).asinh()
        # A wrong answer comes with the odds, whereas the way back to it would lead to any other class.
        return self._constrained(odds, outputs) if self.aim.answer == "label" else odds

    def _constrained(self, values: Tensor, outputs: Outputs) -> Tensor:
        """``values`` where the answer is allowed; elsewhere far less, and rising towards an allowed answer."""
        _, raw, labels = outputs[:3]
        margin = margin_against(outputs.class_scores(), labels.to(raw.device)).asinh()
        way_back = _FORBIDDEN + (margin if self.aim.answer == "other" else -margin)
        return values.where(self.aim.allows(outputs._replace(raw=raw.detach()).log_probs(), labels), way_back)


def _only_for(rows: Tensor, batch: Tensor) -> Tensor:
    """No gradient reaches the other rows, where that of a score might be NaN."""
    return batch.where(per_sample(rows.to(batch.device), batch), batch.detach())
