"""The costly part of ``adaptive``: which phase runs next, on which survivors, and when to stop.

A phase first runs on a pilot group of the samples nearest to breaking. The most margin that it gains there
is its *reach*, and it goes on to every sample within reach. So each model sets its own shares: a smooth one
pays for little more than the pilots, and on a masked one the effort moves to Square.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.state import SearchState
from rsbench.core.choices import Effort

_SMALLEST_PILOT = 8
_SMALLEST_BUDGET = 32  # in samples: a handful of survivors still gets a few whole turns
_WIDEST = 0.4  # of the survivors, in one turn of a phase that breaks nothing, unless the pilot is wider
_GROWTH = 1.25  # of a phase's length from turn to turn, as its share of the survivors shrinks
_MEMORY = 0.5  # of a phase's reach that lasts into its next turn, since a small pilot may be unlucky


@dataclass(frozen=True)
class Schedule:
    """The first eight are the phases' lengths, in steps or queries. A length of 0 leaves a phase out."""

    untargeted: int = 10
    scout: int = 2
    probe: int = 16
    targeted: int = 15
    shrink: int = 30
    restart: int = 30
    square: int = 120
    polish: int = 15

    budget: int = 200
    """Passes for the last five phases, for each sample that reaches them."""
    reward: int = 1500
    """Further passes for each sample that they break."""
    pilot: float = 0.2
    """The share of the survivors, nearest first, that a phase's first turn tries. Each turn halves it."""
    slack: float = 2.0
    """A phase goes on to the samples whose gap is less than this many times the most that it gained."""
    patience: int = 2
    """A phase stops after this many turns in which no unbroken sample was close enough for it to succeed."""
    rivals: int = 1000
    """Among over ten classes, the most rivals of a sample whose distance is measured."""
    subsets: int = 2000
    """Queries of the last search, for rows and signals of a model that has no gradient."""
    acceptance: tuple[int, int] = (3, 40)
    """The rivals, and the steps towards each, of the last phase for a model that may abstain."""
    minimum_norm: tuple[int, int] = (11, 100)
    """The runs, and the steps of each, of the search for the smallest example."""
    places: int = 1024
    """About how many places of a patch are tried at first."""

    def for_noise(self) -> "Schedule":
        """Against a defence's strong noise, Square only fits the few draws that it sees. Long runs average it out."""
        longer = replace(self, untargeted=3 * self.untargeted, polish=2 * self.polish)
        return replace(longer, square=0, shrink=0, budget=self.budget // 2, reward=self.reward // 2)


SCHEDULES: dict[Effort, Schedule] = {
    "quick": Schedule(
        scout=1, probe=8, targeted=10, shrink=20, restart=20, square=60, budget=30, reward=300, pilot=0.05, rivals=100,
        subsets=300, acceptance=(2, 20), minimum_norm=(2, 70), places=64,
    ),
    "standard": Schedule(),
    "thorough": Schedule(
        20, 5, 100, 40, 60, 80, 400, 30, budget=2500, reward=10_000, pilot=0.6, slack=3, patience=4, rivals=50_000,
        subsets=10_000, acceptance=(9, 100), minimum_norm=(20, 250), places=8192,
    ),
}  # fmt: skip


class _Phase(NamedTuple):
    run: Callable[[SearchState, Tensor, int], None]
    length: int
    passes_a_step: int
    gap: Callable[[Tensor], Tensor]
    """Ranks rows for this phase. An infinite gap keeps a row out."""


class BudgetScheduler:
    def __init__(self, state: SearchState, schedule: Schedule, rows: Tensor) -> None:
        self.state, self.schedule, self.rows = state, schedule, state.unbroken(rows)
        self._tally = state.context.counter
        self._draws = state.context.oracle.draws_per_query
        # Half is held back from the targeted runs, or on a small budget no other phase would get its pilot.
        self._half = self._draws * schedule.budget * max(len(self.rows), _SMALLEST_BUDGET) // 2
        self._end = self._tally.passes + self._half

    def each_rival(self) -> None:
        """Targeted runs, from each sample's most promising rival to its least."""
        state, length, reach = self.state, self.schedule.targeted, 0.0
        for turn, rivals in enumerate(state.promising_rivals() if length else ()):
            phase = _Phase(partial(phases.targeted, rivals=rivals), length, 2, partial(state.gap, rivals=rivals))
            reach = self._spread(phase, reach, turn)

    def take_turns(self) -> None:
        """The last four phases in turn, until all have stopped or the passes run out."""
        state, schedule = self.state, self.schedule
        self._end += self._half
        every = (
            _Phase(phases.shrink, schedule.shrink, 2, state.gap),
            _Phase(phases.restart, schedule.restart, 2, state.gap),
            _Phase(phases.square, schedule.square, 1, state.gap),
            # With a pilot of their own: beside honest samples that are nearer, they would never be reached.
            _Phase(phases.square, schedule.square, 1, state.masked_gap),
            _Phase(phases.polish, schedule.polish, 2, state.gap),
        )
        idle = {phase: 0 for phase in every if phase.length}
        reach, turn = dict.fromkeys(idle, 0.0), 0
        while idle and len(before := state.unbroken(self.rows)):
            for phase in list(idle):
                longer = phase._replace(length=round(phase.length * _GROWTH**turn))
                reach[phase] = self._spread(longer, _MEMORY * reach[phase], turn)
                hopeful = (phase.gap(state.unbroken(self.rows)) < reach[phase]).any()
                idle[phase] = 0 if hopeful else idle[phase] + 1
                if idle[phase] == schedule.patience:
                    del idle[phase]
            if self._tally.passes >= self._end:
                self._tally.flag("broken_late", before, ~state.is_unbroken(before))
                return
            turn += 1

    def _spread(self, phase: _Phase, reach: float, turn: int) -> float:
        """Run a phase on the pilot group, then in waves on the samples within its reach. Gives the reach."""
        state, schedule, (run, length, passes_a_step, gap) = self.state, self.schedule, phase
        rows = state.unbroken(self.rows)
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
            run(state, wave, length)
            broken = int((~state.is_unbroken(wave)).sum())
            gains = (gaps[done:end] - gap(wave)).nan_to_num(0.0, posinf=0.0)
            reach, done = max(reach, schedule.slack * float(gains.max())), end
            allowed += 2 * broken
            self._end += self._draws * schedule.reward * broken
