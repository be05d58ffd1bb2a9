"""Choosing a repair by trial: the best is that whose gradients reach a wrong answer in the fewest steps."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.repair.proposals import propose
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.roughness import ROUGH, slope_error
from rsbench.attacks.threats.base import Threat, unit_length
from rsbench.core.compute import is_out_of_memory
from rsbench.core.seeds import make_generator

log = logging.getLogger(__name__)
T = TypeVar("T")
PILOT = 32
_COMPARED = 16  # samples on which two repairs must differ for both to be tried
_WALK = tuple(1.5**step / 16 for step in range(12))  # in ε; they add up to 16
_CLEARLY = 0.15  # steps of the walk, on average: about 6% of the distance
_JITTERS = (0.25, 1.0)  # of the change that a corner of the ball makes to a pixel


def with_repair(context: AttackContext) -> AttackContext:
    """The context with the best repair of its oracle, at the top of the grid. The judge keeps the original."""
    repair = best_repair(context.oracle, context.grid.around(context.x))
    for remedy in repair.remedies + ["no_gradient"] * repair.blind:
        context.counter.flag(remedy, context.rows)
    return replace(context, oracle=context.oracle.repaired(repair))


def best_repair(oracle: ModelOracle, threat: Threat) -> Repair:
    """``threat`` is that of the oracle's first rows. The attack's generator and flags stay untouched."""
    if not oracle.model.is_external:
        return Repair()
    counter, generator = oracle.counter.branch(PILOT), make_generator("repair")
    aside = replace(oracle, counter=counter, generator=generator, margin=MISCLASSIFICATION.margin)
    return _Trials(aside, threat[:PILOT]).best()


class _Trials:
    def __init__(self, oracle: ModelOracle, threat: Threat) -> None:
        self.oracle, self.threat = oracle, threat
        self.rows = torch.arange(len(threat.origin), device=threat.origin.device)
        self.draws = oracle.fresh_draws(1)

    def best(self) -> Repair:
        oracle, x = self.oracle, self.threat.origin
        with torch.enable_grad():
            found = unless_it_fails(lambda: propose(oracle.model, x, self.draws, oracle.batcher, oracle.counter.count))
        best = Repair()
        if found:
            likeliest = next(iter(found.scores), None)
            best = self._fastest([replace(repair, scores=likeliest) for repair in (best, *found.gradients)])
            order = (None, *found.scores) if found.unsquashed else (*found.scores, None)
            best = self._fastest([replace(best, scores=scores) for scores in order])
        errors = slope_error(oracle.repaired(best), self.threat, self.rows)
        if errors.nanmedian() > ROUGH:
            pixel = float((self.threat.random_corner(oracle.generator) - x).abs().flatten(1).amax(1).median())
            best = self._fastest([best, *(replace(best, jitter=share * pixel) for share in _JITTERS)])
        return replace(best, blind=bool(errors.isnan().float().mean() > 0.5))

    def _fastest(self, repairs: list[Repair]) -> Repair:
        """A later one must be clearly faster than an earlier one. Those with equal gradients are walked once."""
        distinct: list[tuple[Repair, Tensor]] = []
        if len(set(repairs)) == 1:
            return repairs[0]
        for repair in dict.fromkeys(repairs):
            gradient = unless_it_fails(partial(self._gradient, repair))
            if gradient is not None and not any(torch.allclose(gradient, seen, atol=1e-4) for _, seen in distinct):
                distinct.append((repair, gradient))
        if len(distinct) < 2:
            return distinct[0][0] if distinct else Repair()
        best, fewest = Repair(), float("inf")
        for repair, _ in distinct:
            steps = unless_it_fails(partial(self._walk, repair))
            if steps is not None and steps < fewest - _CLEARLY:
                best, fewest = repair, steps
        return best

    def _gradient(self, repair: Repair) -> Tensor:
        x, rows = self.threat.origin[:_COMPARED], self.rows[:_COMPARED]
        return unit_length(self.oracle.repaired(repair).query(x, rows, MISCLASSIFICATION.loss, self.draws).gradient)

    def _walk(self, repair: Repair) -> float:
        """The mean number of ever longer steps, with no ball to hold them, until the answer is wrong."""
        oracle, threat, rows = self.oracle.repaired(repair), self.threat, self.rows
        x, steps = threat.origin, 0
        for size in _WALK:
            response = oracle.query(x, rows, MISCLASSIFICATION.loss)
            right = (response.margin < 0).nonzero()[:, 0]
            if not len(right):
                break
            threat, rows, steps = threat[right], rows[right], steps + len(right)
            x = x[right]
            x = replace(threat, origin=x, radius=threat.radius * size).step(x, response.gradient[right], 1.0)
        return steps / len(self.rows)


def unless_it_fails(work: Callable[[], T]) -> T | None:
    """A user's code may not stand being watched or differentiated. Such a repair is then left out."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("A repair failed: %r", error)
        return None
