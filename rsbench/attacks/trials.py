"""Choosing a repair by trial: the best is that whose gradients reach a wrong answer in the fewest steps."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from rsbench.attacks import objectives
from rsbench.attacks.arena import Arena
from rsbench.attacks.slopes import ROUGH, slope_error
from rsbench.attacks.target import Target
from rsbench.core.compute import is_out_of_memory
from rsbench.core.seeds import make_generator
from rsbench.core.threat import Balls, unit_length
from rsbench.repair.proposals import propose
from rsbench.repair.repaired import Repair

log = logging.getLogger(__name__)
T = TypeVar("T")
PILOT = 32
_COMPARED = 16  # samples on which two repairs must differ for both to be tried
_WALK = tuple(1.5**step / 16 for step in range(12))  # in ε; they add up to 16
_CLEARLY = 0.15  # steps of the walk, on average: about 6% of the distance
_JITTERS = (0.25, 1.0)  # of the change that a corner of the ball makes to a pixel


def with_repair(arena: Arena) -> Arena:
    """The arena with the best repair of its target, at the top of the grid. The judge keeps the original."""
    top = arena.balls(arena.rows, torch.full_like(arena.labels, len(arena.grid) - 1))
    repair = best_repair(arena.target, top)
    for remedy in repair.remedies + ["no_gradient"] * repair.blind:
        arena.tally.flag(remedy, arena.rows)
    return replace(arena, target=arena.target.repaired(repair))


def best_repair(target: Target, balls: Balls) -> Repair:
    """``balls`` are those of the target's first rows. The attack's generator and flags stay untouched."""
    if not target.model.foreign:
        return Repair()
    aside = replace(target, tally=target.tally.branch(PILOT), generator=make_generator("repair"))
    return _Trials(aside, balls[:PILOT]).best()


class _Trials:
    def __init__(self, target: Target, balls: Balls) -> None:
        self.target, self.balls = target, balls
        self.rows = torch.arange(len(balls.origin), device=balls.origin.device)
        self.draws = target.fresh_draws(1)
        self.margin = objectives.margin(target.labels)

    def best(self) -> Repair:
        target, x = self.target, self.balls.origin
        with torch.enable_grad():
            found = unless_it_fails(lambda: propose(target.model, x, self.draws, target.batcher, target.tally.count))
        best = Repair()
        if found:
            likeliest = next(iter(found.scores), None)
            best = self._fastest([replace(repair, scores=likeliest) for repair in (best, *found.gradients)])
            order = (None, *found.scores) if found.unsquashed else (*found.scores, None)
            best = self._fastest([replace(best, scores=scores) for scores in order])
        errors = slope_error(target.repaired(best), self.balls, self.rows)
        if errors.nanmedian() > ROUGH:
            pixel = float((self.balls.random_corner(target.generator) - x).abs().amax((1, 2, 3)).median())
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
        x, rows = self.balls.origin[:_COMPARED], self.rows[:_COMPARED]
        return unit_length(self.target.repaired(repair).look(x, rows, self.margin, self.draws).gradient)

    def _walk(self, repair: Repair) -> float:
        """The mean number of ever longer steps, with no ball to hold them, until the answer is wrong."""
        target, balls, rows = self.target.repaired(repair), self.balls, self.rows
        x, steps = balls.origin, 0
        for size in _WALK:
            look = target.look(x, rows, self.margin)
            right = (look.lead < 0).nonzero()[:, 0]
            if not len(right):
                break
            balls, rows, steps = balls[right], rows[right], steps + len(right)
            x = replace(balls, origin=x[right], radius=balls.radius * size).step(x[right], look.gradient[right], 1.0)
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
