"""One attack against one model on one shard: the unit of attack work."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.context import AttackConfig, AttackContext
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import MISCLASSIFICATION, Goal, Misclassification
from rsbench.attacks.judge import Judge
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.swaps import with_best_swaps
from rsbench.core.compute import full_precision, is_out_of_memory
from rsbench.threats import Ball, Threat, ThreatGrid

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attack:
    name: str
    run: Callable[[AttackContext], None]
    summary: str = ""
    """Its line in ``rsbench list``."""
    passes: Callable[[AttackConfig, ThreatGrid], float] = lambda *_: 1000
    """A rough cost for each sample. It paces the progress bar and ``--dry-run``."""
    reads: tuple[str, ...] = ()
    """The fields of `AttackConfig` that decide its result."""
    threat: type[Threat] = Ball
    """The class of the threats that it can attack."""
    channels: int = 0
    """That the images must have, if it matters."""
    any_goal: bool = False
    """Whether it follows ``context.goal``, so that ``NAME@GOAL`` can give it another."""
    takes_target: bool = False
    """Whether it sees the model only through the oracle's scores, so that ``--toward`` can aim it."""
    goal: Goal = MISCLASSIFICATION
    stands_alone: bool = False
    """Whether each ε is reported by itself, as papers do. Otherwise a break carries up the grid."""
    descends: bool = False
    """Whether it goes down the grid, so that every sample that survives some ε costs it in full."""
    needs_surrogate: bool = False
    version: str = "1"
    """Change this when a change of code makes stored results stale."""
    needs_gradient: bool = True
    """Whether it may stand still where the model gives no gradient."""


class AttackResult(NamedTuple):
    values: Tensor
    """[n, E, C] on the CPU: the goal's best values at each ε."""
    judge: Judge
    """It has the witnesses, and the counter."""
    seconds: float

    @property
    def broken(self) -> Tensor:
        """[n, E] bool: where a point was accepted."""
        return (self.values > -torch.inf).any(2)

    @property
    def cost(self) -> dict[str, Any]:
        counter = self.judge.counter
        return {"forwards": counter.forwards, "backwards": counter.backwards, "seconds": self.seconds}


def run_attack(
    attack: Attack,
    model: DeployedModel[Any],
    x: Tensor,
    labels: Tensor,
    grid: ThreatGrid,
    config: AttackConfig,
    generator: torch.Generator,
    surrogate: DeployedModel | None = None,
    on_passes: Callable[..., object] | None = None,
    prepare: Callable[[Judge], object] = id,
) -> AttackResult:
    """With no samples or no ε, the model is not called. ``prepare`` sees the judge before the attack does.

    If the attack's own state does not fit in memory, it starts again on ever smaller parts of the shard.
    """
    started, counter = time.perf_counter(), QueryCounter(len(x), x.device, on_passes)
    size, batch = len(x), model.batcher.size
    while True:
        judge = Judge(model, attack.goal, x, labels, grid, counter)
        try:
            if len(x) and len(grid):
                with full_precision(x.device), torch.no_grad():
                    prepare(judge)
                    for start in range(0, len(x), size):
                        part = judge if size == len(x) else judge.part(start, start + size)
                        context = _context(part, config, generator, surrogate)
                        attack.run(with_best_swaps(context, attack.needs_surrogate))
                        for name, raised in part.counter.flags.items():
                            counter.flags[name][start : start + size] = raised
            return result_of(attack, judge, time.perf_counter() - started)
        except RuntimeError as error:
            if not is_out_of_memory(error) or size == 1:
                raise
        size, model.batcher.size = math.ceil(size / 2), batch  # that state may have crowded out the batches
        log.warning("Out of device memory: starting %s again, on %d samples at a time.", attack.name, size)


def _context(
    judge: Judge, config: AttackConfig, generator: torch.Generator, surrogate: DeployedModel | None
) -> AttackContext:
    model, goal = judge.model, judge.goal
    oracle = ModelOracle(model.proposer, judge.labels, model.batcher, judge.counter, generator, goal.margin)
    if judge.grid.domain.constraints:
        oracle = replace(oracle, around=(judge.x, judge.grid.domain))
    if isinstance(goal, Misclassification):
        oracle = replace(oracle, rule=model.model.reject_rule, targets=goal.target_classes)
    other = replace(oracle, model=surrogate.proposer, rule=None) if surrogate else None
    return AttackContext(judge, oracle, other, config)


def result_of(attack: Attack, judge: Judge, seconds: float) -> AttackResult:
    values = judge.values if attack.stands_alone else judge.values.cummax(1).values
    return AttackResult(values.cpu(), judge, seconds)
