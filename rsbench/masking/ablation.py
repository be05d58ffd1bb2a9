"""The reported attack again, on samples that it missed, with suspected causes undone one at a time."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import scipy
import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.context import AttackConfig, AttackContext
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.gradient import PUBLISHED_STEPS
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.square import FROM_A_START
from rsbench.core.compute import Batcher
from rsbench.core.seeds import make_generator
from rsbench.threats import ThreatGrid

Change = Literal["loss", "scores", "gradient", "skips", "draws", "one draw", "smoothing", "search", "alone"]
"""An exact loss; the repair's class scores, its gradient, or what it leaves out; many draws, or one; a mean over
nearby points; a black-box search from where the attack ends; batches of one."""
SAMPLES = 100
_DRAWS, _QUERIES = 16, 1000
_LUCK = 0.1


@dataclass
class Ablation:
    deployed: DeployedModel
    x: Tensor
    labels: Tensor
    grid: ThreatGrid
    config: AttackConfig
    attack: str
    repair: Repair
    counter: QueryCounter
    _broken: dict[tuple[object, ...], np.ndarray] = field(default_factory=dict)

    def closes(self, *changes: Change) -> float:
        """The share of the samples that these changes break and the attack does not, or 0 if that may be luck.

        One cause may hide another, so they are also tried on top of the rest of the repair.
        """
        others = frozenset[Change]({"loss", "scores", "gradient"}) - {*changes}
        others -= {"scores"} if "loss" in changes else set()  # which would bring the exact loss with them
        return max(self._gain(base, base | {*changes}) for base in (frozenset[Change](), others))

    def missed_again(self) -> float:
        """The share that the unchanged attack misses once more. Other draws or starts break the rest by luck."""
        return 1 - float(self._run(frozenset()).mean())

    def closed_by_averaging(self) -> float:
        """By the mean scores of many draws, as far as the same loss on one draw does not do as well."""
        averaged = frozenset[Change]({"loss", "scores", "draws"})
        single = frozenset[Change]({"loss", "scores", "one draw"})
        return min(self._gain(base, averaged) for base in (frozenset[Change](), single))

    def _gain(self, without: frozenset[Change], changed: frozenset[Change]) -> float:
        before, after = self._run(without), self._run(changed)
        won, lost = int((after & ~before).sum()), int((before & ~after).sum())
        is_real = won and scipy.stats.binomtest(won, won + lost, alternative="greater").pvalue < _LUCK
        return (won - lost) / len(before) if is_real else 0.0

    def _run(self, changes: frozenset[Change]) -> np.ndarray:
        whole, repair = self.repair, Repair()
        if ("skips" if whole.changes_values else "gradient") in changes:
            repair = replace(whole, jitter=0.0)
        repair = replace(repair, scores=whole.scores if "scores" in changes else None)
        is_exact = bool(changes & {"loss", "scores"} or repair.readout)
        key = repair, is_exact, changes & {"draws", "one draw", "smoothing", "search", "alone"}
        if key not in self._broken:
            attack = Attack(self.attack, partial(self._pgd, repair, is_exact, changes))
            arguments = self.x, self.labels, self.grid, self.config, make_generator("ablation")
            result = run_attack(attack, self.deployed, *arguments, on_passes=self.counter.count)
            self._broken[key] = result.broken[:, 0].numpy()
        return self._broken[key]

    def _pgd(self, repair: Repair, is_exact: bool, changes: frozenset[Change], context: AttackContext) -> None:
        is_own, threat, oracle = self.attack == "pgd-own", context.threat(context.rows, 0), context.oracle
        start = context.x if is_own else threat.random_point(context.generator)
        if "smoothing" in changes:
            pixel = float((threat.random_corner(context.generator) - context.x).abs().max())
            repair = replace(repair, jitter=pixel / 2)
        draws = (
            _DRAWS if changes & {"draws", "smoothing"} else 1 if is_own or "one draw" in changes else oracle.eot_draws
        )
        oracle = replace(oracle.repaired(repair), eot_draws=draws)
        oracle = replace(oracle, batcher=Batcher(1)) if "alone" in changes else oracle
        loss = losses.log_odds if is_exact else losses.own_loss if is_own else losses.cross_entropy
        count = PUBLISHED_STEPS if is_own else self.config.steps
        context = replace(context, oracle=oracle, defer_marginal=oracle.model.random)
        levels, last = torch.zeros_like(context.rows), start.clone()
        steps = [(loss, 2.5 / count)] * count
        context.ascend(context.rows, levels, start, steps, lambda rows, points, _: last.index_copy_(0, rows, points))
        if "search" in changes and len(rows := context.rows[context.judge.level > 0]):
            context.search(rows, levels[rows], _QUERIES, last[rows], FROM_A_START)
        context.flush(final=True)
