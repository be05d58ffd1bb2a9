"""The costly part of the cascade: which stage runs next, on which survivors, and when to stop.

A stage first runs on a pilot group of the samples nearest to breaking. The most margin that it gains there
is its *reach*, and it goes on to every sample within reach. So each model sets its own shares: a smooth one
pays for little more than the pilots, and on a masked one the effort moves to Square.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks import moves
from rsbench.attacks.frontier import Frontier
from rsbench.attacks.schedule import Schedule

_SMALLEST_PILOT = 8
_SMALLEST_BUDGET = 32  # in samples: a handful of survivors still gets a few whole turns
_WIDEST = 0.4  # of the survivors, in one turn of a stage that breaks nothing, unless the pilot is wider
_GROWTH = 1.25  # of a stage's length from turn to turn, as its share of the survivors shrinks
_MEMORY = 0.5  # of a stage's reach that lasts into its next turn, since a small pilot may be unlucky


class _Stage(NamedTuple):
    move: Callable[[Frontier, Tensor, int], None]
    length: int
    passes_a_step: int
    gap: Callable[[Tensor], Tensor]
    """Ranks rows for this stage. An infinite gap keeps a row out."""


class Siege:
    def __init__(self, front: Frontier, schedule: Schedule, rows: Tensor) -> None:
        self.front, self.schedule, self.rows = front, schedule, front.standing(rows)
        self._tally = front.arena.tally
        self._draws = front.arena.target.draws_per_look
        # Half is held back from the targeted runs, or on a small budget no other stage would get its pilot.
        self._half = self._draws * schedule.budget * max(len(self.rows), _SMALLEST_BUDGET) // 2
        self._end = self._tally.passes + self._half

    def each_rival(self) -> None:
        """Targeted runs, from each sample's most promising rival to its least."""
        front, length, reach = self.front, self.schedule.targeted, 0.0
        for turn, rivals in enumerate(front.promising_rivals() if length else ()):
            stage = _Stage(partial(moves.targeted, rivals=rivals), length, 2, partial(front.gap, rivals=rivals))
            reach = self._spread(stage, reach, turn)

    def take_turns(self) -> None:
        """The last four stages in turn, until all have retired or the passes run out."""
        front, schedule = self.front, self.schedule
        self._end += self._half
        stages = (
            _Stage(moves.shrink, schedule.shrink, 2, front.gap),
            _Stage(moves.restart, schedule.restart, 2, front.gap),
            _Stage(moves.square, schedule.square, 1, front.gap),
            # With a pilot of their own: beside honest samples that are nearer, they would never be reached.
            _Stage(moves.square, schedule.square, 1, front.masked_gap),
            _Stage(moves.polish, schedule.polish, 2, front.gap),
        )
        idle = {stage: 0 for stage in stages if stage.length}
        reach, turn = dict.fromkeys(idle, 0.0), 0
        while idle and len(before := front.standing(self.rows)):
            for stage in list(idle):
                longer = stage._replace(length=round(stage.length * _GROWTH**turn))
                reach[stage] = self._spread(longer, _MEMORY * reach[stage], turn)
                hopeful = (stage.gap(front.standing(self.rows)) < reach[stage]).any()
                idle[stage] = 0 if hopeful else idle[stage] + 1
                if idle[stage] == schedule.patience:
                    del idle[stage]
            if self._tally.passes >= self._end:
                self._tally.flag("broken_late", before, ~front.holds(before))
                return
            turn += 1

    def _spread(self, stage: _Stage, reach: float, turn: int) -> float:
        """Run a stage on the pilot group, then in waves on the samples within its reach. Gives the reach."""
        front, schedule, (move, length, passes_a_step, gap) = self.front, self.schedule, stage
        rows = front.standing(self.rows)
        rows = rows[gap(rows) < torch.inf]
        gaps, order = gap(rows).sort(stable=True)
        pilot = max(_SMALLEST_PILOT, math.ceil(schedule.pilot * len(rows) / 2**turn))
        allowed, done = max(pilot, math.ceil(_WIDEST * len(rows) / _GROWTH**turn)), 0
        while True:
            affordable = math.ceil((self._end - self._tally.passes) / (length * passes_a_step * self._draws))
            end = min(max(pilot, int((gaps < reach).sum())), allowed, done + affordable, len(rows))
            if end <= done:
                return reach
            wave = rows[order[done:end]]
            move(front, wave, length)
            broken = int((~front.holds(wave)).sum())
            gains = (gaps[done:end] - gap(wave)).nan_to_num(0.0, posinf=0.0)
            reach, done = max(reach, schedule.slack * float(gains.max())), end
            allowed += 2 * broken
            self._end += self._draws * schedule.reward * broken
