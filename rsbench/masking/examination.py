"""The audit's own passes through a model: symptoms, the planted-example test and a path for the figure."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.arena import Knobs
from rsbench.attacks.catalogue import ATTACKS
from rsbench.attacks.contest import Defender, contest
from rsbench.attacks.tally import Tally
from rsbench.attacks.target import Target
from rsbench.attacks.trials import best_repair
from rsbench.core.classifier import Classifier, lead
from rsbench.core.compute import Batcher, full_precision, is_out_of_memory
from rsbench.core.errors import summary
from rsbench.core.threat import Balls, Threat, around
from rsbench.masking.evidence import Attacked, Path, Planted, Symptoms
from rsbench.masking.planting import planted_test
from rsbench.masking.symptoms import symptoms_of
from rsbench.repair.repaired import Repair

PATHS = 8
_POINTS = 41


@dataclass
class Examiner:
    """``spent`` counts all the passes. Images come as (rows among the audited, pixels, labels)."""

    model: Classifier
    attacked: Attacked
    threat: Threat
    knobs: Knobs
    batcher: Batcher
    generator: torch.Generator
    spent: Tally
    _repair: Repair | None = None

    def _target(self, x: Tensor, labels: Tensor) -> Target:
        return Target(self.model, labels, self.batcher, self.spent.branch(len(x)), self.generator)

    def _balls(self, x: Tensor) -> Balls:
        return around(x, [self.threat], x.new_zeros(len(x), dtype=torch.long))

    def symptoms(self, shards: Iterable[tuple[np.ndarray, Tensor, Tensor]]) -> Symptoms:
        n = len(self.attacked.right)
        measures = ("gradient_norm", "slope_error")
        found = {name: np.full(n, np.nan) if name in measures else np.zeros(n, bool) for name in Symptoms._fields}
        for rows, x, labels in shards:
            with full_precision(x.device), torch.no_grad():
                self._repair = self._repair or best_repair(self._target(x, labels), self._balls(x))
                seen = symptoms_of(self._target(x, labels), self._repair, self._balls(x), self.attacked.attack)
            for name, values in seen.items():
                found[name][rows] = values.cpu().numpy()
        return Symptoms(**found)

    def planted(self, x: Tensor, labels: Tensor) -> Planted:
        try:
            with full_precision(x.device), torch.no_grad():
                return planted_test(self._target(x, labels), x, self.threat, self.attacked.attack, self.knobs)
        except Exception as error:  # a user's code may not stand having its scores replaced
            if is_out_of_memory(error) or not self.model.foreign:
                raise
            return Planted(why_not=f"the readout could not be replaced ({summary(error)})")

    def path(self, x: Tensor, labels: Tensor) -> Path:
        """Breaks these images again, since the store keeps few examples unless it is asked to."""
        quick = replace(self.knobs, effort="quick")
        arguments = (x, labels, [self.threat], quick, self.generator, self.batcher)
        outcome = contest(ATTACKS["adaptive"], Defender(self.model, x[:4]), *arguments)
        self.spent.count(outcome.forwards, outcome.backwards)
        broken = outcome.broken[:, 0]
        if not broken.any():
            return Path(np.empty((0, _POINTS)), np.empty((0, _POINTS)))
        x, ends, labels = x[broken], outcome.witnesses[broken].to(x), labels[broken]
        target = self._target(x, labels).repaired(self._repair or Repair())
        model, draws, own = target.model, target.fresh_draws(), self.attacked.attack == "pgd-own"

        def measure(points: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
            raw = model(points, draws)
            loss = model.loss(raw, truth) if own else -model.log_probs(raw).gather(1, truth[:, None])[:, 0]
            return loss, lead(model.class_scores(raw), truth)

        with full_precision(x.device), torch.no_grad():
            points = torch.stack([x.lerp(ends, share) for share in np.linspace(0, 1, _POINTS).tolist()], dim=1)
            curves = self.batcher.map(measure, points.flatten(0, 1), labels.repeat_interleave(_POINTS))
        self.spent.count(len(x) * _POINTS * max(1, len(draws)))
        return Path(*(curve.view(len(x), _POINTS).cpu().numpy() for curve in curves))
