"""Choosing a repair by trial: the best is that whose gradients reach a wrong answer in the fewest steps."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.fit_readout import with_readout
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.repair.proposals import Proposals, propose
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.roughness import ROUGH, slope_error
from rsbench.core.classifier import Classifier
from rsbench.core.compute import is_out_of_memory
from rsbench.core.digest import digest
from rsbench.core.seeds import make_generator
from rsbench.threats.base import Ball, unit_length

log = logging.getLogger(__name__)
T = TypeVar("T")
FIRST_BATCH = 32
_COMPARED = 16  # samples on which two repairs must differ for both to be tried
_WALK = tuple(1.5**step / 16 for step in range(12))  # in ε; they add up to 16
_CLEARLY = 0.15  # steps of the walk, on average: about 6% of the distance
_NEARLY, _MOST_OTHERS = 1.5, 2
_JITTERS = (0.25, 1.0)  # of the change that a corner of the ball makes to a pixel


class Selection(NamedTuple):
    repairs: tuple[Repair, ...] = (Repair(),)
    """The best, and then others that do nearly as well by other means."""
    proposals: Proposals | None = None
    is_rough: bool = False
    runner_up: Repair | None = None
    """One with a random model's own noise, if it does about as well as the best, which removes that."""

    @property
    def is_approximate(self) -> bool:
        """Whether even the best gradient says only roughly how the model's answers change."""
        best = self.runner_up or self.repairs[0]
        return self.is_rough or self.repairs[0].blind or replace(best, scores=None) != Repair()

    @property
    def exact(self) -> Repair | None:
        """The first that follows the model's own values."""
        return next((repair for repair in self.repairs if not repair.changes_values), None)


_LATEST = WeakKeyDictionary[Classifier, tuple[str, Selection]]()
"""An audit asks three times for that of one model and shard."""


def with_repair(context: AttackContext, keep_values: bool = False) -> AttackContext:
    """The context with the best repair of its oracle, at the top of the grid. The judge keeps the original."""
    return applied(context, select_repairs(context.oracle, context.grid.around(context.x), keep_values).repairs[0])


def applied(context: AttackContext, repair: Repair) -> AttackContext:
    for remedy in repair.remedies + (["no_gradient"] if repair.blind else []):
        context.counter.flag(remedy, context.rows)
    return replace(context, oracle=context.oracle.repaired(repair))


def select_repairs(oracle: ModelOracle, threat: Ball, keep_values: bool = False) -> Selection:
    """``threat`` is that of the oracle's rows. The attack's generator and flags stay untouched."""
    if oracle.model.trusted_gradients:
        return Selection()
    if oracle.model.is_black_box:
        return Selection((Repair(blind=True),))
    key = digest([threat.origin, threat.radius.flatten().tolist(), threat.symbol, keep_values])
    known = _LATEST.get(oracle.model)
    if not known or known[0] != key:
        counter, generator = oracle.counter.branch(len(threat.origin)), make_generator("repair")
        aside = replace(oracle, counter=counter, generator=generator, margin=MISCLASSIFICATION.margin, targets=None)
        known = _LATEST[oracle.model] = key, _Trials(aside, threat).select(keep_values)
    return known[1]


class _Trials:
    def __init__(self, oracle: ModelOracle, threat: Ball) -> None:
        self.oracle, self.whole, self.threat = oracle, threat, threat[:FIRST_BATCH]
        self.rows = torch.arange(len(self.threat.origin), device=threat.origin.device)
        self.draws = oracle.fresh_draws(1)
        self._steps: dict[Repair, float] = {}

    def select(self, keep_values: bool) -> Selection:
        oracle, x = self.oracle, self.threat.origin
        with torch.enable_grad():
            watch = partial(propose, oracle.model, x, self.draws, oracle.batcher, oracle.counter.count)
            found = unless_it_fails(partial(watch, ("steps",))) or unless_it_fails(watch)
        best, others = Repair(), []
        if found:
            offered = [repair for repair in (best, *found.gradients) if not (keep_values and repair.changes_values)]
            offered = [replace(repair, scores=next(iter(found.scores), None)) for repair in offered]
            best, *others = self._ranked([*map(self._with_noise_noted, offered)])
            order = (None, *found.scores) if found.unsquashed else (*found.scores, None)
            best = self._ranked([replace(best, scores=scores) for scores in order])[0]
        errors = slope_error(oracle.repaired(best), self.threat, self.rows)
        if _is_blind(errors):
            fitted = unless_it_fails(partial(with_readout, oracle, self.whole))
            if fitted and self._ranked([best, fitted])[0] == fitted:
                best, errors = fitted, slope_error(oracle.repaired(fitted), self.threat, self.rows)
        if is_rough := bool(errors.nanmedian() > ROUGH):
            pixel = float((self.threat.random_corner(oracle.generator) - x).abs().flatten(1).amax(1).median())
            best = self._ranked([best, *(replace(best, jitter=share * pixel) for share in _JITTERS)])[0]
        others = [repair for repair in others if best.remedies or repair.changes_values]
        noisy = (one for one in others if best.removes_noise and not one.changes_values)
        runner_up = next((one for one in noisy if self._steps[one] < min(self._steps.values()) + _NEARLY / 2), None)
        return Selection((replace(best, blind=_is_blind(errors)), *others), found, is_rough, runner_up)

    def _with_noise_noted(self, repair: Repair) -> Repair:
        """One that takes all the noise out of a random model needs no mean over draws."""
        if not (self.oracle.model.random and repair.changes_values):
            return repair
        ask = partial(self.oracle.repaired(repair).query, self.threat.origin[:4], self.rows[:4], None)
        is_same = unless_it_fails(lambda: torch.equal(*(ask(self.oracle.fresh_draws(1)).scores for _ in range(2))))
        return replace(repair, removes_noise=bool(is_same))

    def _ranked(self, repairs: list[Repair]) -> list[Repair]:
        """The fastest, and those that are nearly as fast. A later one must be clearly faster to come first.

        Those with equal gradients are walked once.
        """
        distinct: list[tuple[Repair, Tensor]] = []
        if len(set(repairs)) == 1:
            return repairs[:1]
        for repair in dict.fromkeys(repairs):
            gradient = unless_it_fails(partial(self._gradient, repair))
            if gradient is not None and not any(torch.allclose(gradient, seen, atol=1e-4) for _, seen in distinct):
                distinct.append((repair, gradient))
        if len(distinct) < 2:
            return [distinct[0][0] if distinct else Repair()]
        best, fewest = Repair(), math.inf
        for repair, _ in distinct:
            if repair not in self._steps:
                steps = unless_it_fails(partial(self._walk, repair))
                self._steps[repair] = math.inf if steps is None else steps
            if self._steps[repair] < fewest - _CLEARLY:
                best, fewest = repair, self._steps[repair]
        near = [repair for repair, _ in distinct if repair != best and self._steps[repair] < fewest + _NEARLY]
        near.sort(key=self._steps.__getitem__)
        exact = [repair for repair in near if not repair.changes_values]
        return [*dict.fromkeys([best, *near[:_MOST_OTHERS], *exact[:1]])]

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


def _is_blind(slope_errors: Tensor) -> bool:
    return bool(slope_errors.isnan().float().mean() > 0.5)


def unless_it_fails(work: Callable[[], T], raises: Any = ()) -> T | None:
    """A user's code may not stand being watched or differentiated. Such a repair is then left out."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, raises):
            raise
        log.debug("A repair failed: %r", error)
        return None
