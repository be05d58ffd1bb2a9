"""The audit's own passes through a model: symptoms, the planted-example test and a path for the figure."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.adaptive.cascade import adaptive
from rsbench.attacks.adaptive.schedule import SCHEDULES
from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.select_repair import Selection, select_repairs
from rsbench.core.classifier import margin_against
from rsbench.core.compute import full_precision, is_out_of_memory
from rsbench.core.errors import summary
from rsbench.masking.ablation import Ablation
from rsbench.masking.evidence import Attacked, Path, Planted, Symptoms
from rsbench.masking.planting import planted_test
from rsbench.masking.symptoms import symptoms_of
from rsbench.threats import ThreatGrid

PATHS = 8
_POINTS = 41


@dataclass
class Examiner:
    """``grid`` has the audited ε alone. Images come as (rows among the audited, pixels, labels)."""

    deployed: DeployedModel
    attacked: Attacked
    grid: ThreatGrid
    config: AttackConfig
    generator: torch.Generator
    counter: QueryCounter
    selection: Selection | None = None
    """That of the first shard."""

    @property
    def _repair(self) -> Repair:
        return (self.selection or Selection()).repairs[0]

    def ablation(self, x: Tensor, labels: Tensor) -> Ablation:
        attack = self.attacked.attack
        return Ablation(self.deployed, x, labels, self.grid, self.config, attack, self._repair, self.counter)

    def _oracle(self, x: Tensor, labels: Tensor) -> ModelOracle:
        deployed = self.deployed
        return ModelOracle(deployed.proposer, labels, deployed.batcher, self.counter.branch(len(x)), self.generator)

    def symptoms(self, shards: Iterable[tuple[np.ndarray, Tensor, Tensor]]) -> Symptoms:
        n = len(self.attacked.right)
        measures = ("gradient_norm", "slope_error")
        found = {name: np.full(n, np.nan) if name in measures else np.zeros(n, bool) for name in Symptoms._fields}
        for rows, x, labels in shards:
            with full_precision(x.device), torch.no_grad():
                self.selection = self.selection or select_repairs(self._oracle(x, labels), self.grid.around(x))
                seen = symptoms_of(self._oracle(x, labels), self.selection, self.grid.around(x), self.attacked.attack)
            for name, values in seen.items():
                found[name][rows] = values.cpu().numpy()
        return Symptoms(**found)

    def planted(self, x: Tensor, labels: Tensor) -> Planted:
        try:
            with full_precision(x.device), torch.no_grad():
                return planted_test(self._oracle(x, labels), x, self.grid, self.attacked.attack, self.config)
        except Exception as error:  # a user's code may not stand having its scores replaced
            if is_out_of_memory(error) or self.deployed.model.trusted_gradients:
                raise
            return Planted(why_not=f"the readout could not be replaced ({summary(error)})")

    def path(self, x: Tensor, labels: Tensor) -> Path:
        """Breaks these images again, since the store keeps few examples unless it is asked to."""
        schedule = replace(SCHEDULES["quick"], max_passes=0)
        attack = Attack("adaptive", partial(adaptive, schedule=schedule, selection=Selection((self._repair,))))
        arguments = x, labels, self.grid, self.config, self.generator, None, self.counter.count
        result = run_attack(attack, self.deployed, *arguments)
        broken = result.broken[:, 0].to(x.device)
        if not broken.any():
            return Path(np.empty((0, _POINTS)), np.empty((0, _POINTS)))
        x, ends, labels = x[broken], result.judge.witnesses[broken, 0], labels[broken]
        oracle = self._oracle(x, labels).repaired(self._repair)
        model, draws, own = oracle.model, oracle.fresh_draws(), self.attacked.attack == "pgd-own"

        def measure(points: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
            raw = model(points, draws)
            loss = model.loss(raw, truth) if own else -model.log_probs(raw).gather(1, truth[:, None])[:, 0]
            return loss, margin_against(model.class_scores(raw), truth)

        with full_precision(x.device), torch.no_grad():
            points = torch.stack([x.lerp(ends, share) for share in np.linspace(0, 1, _POINTS).tolist()], dim=1)
            curves = self.deployed.batcher.map(measure, points.flatten(0, 1), labels.repeat_interleave(_POINTS))
        self.counter.count(len(x) * _POINTS * max(1, len(draws)))
        return Path(*(curve.view(len(x), _POINTS).cpu().numpy() for curve in curves))
