"""The costly part of ``adaptive``: which phase runs next, on which survivors, and when to stop.

A phase first runs on a first batch of the samples nearest to breaking. The most margin that it gains there
is its *reach*, and it goes on to every sample within reach. So each model sets its own shares: a smooth one
pays for little more than the first batches, and on a masked one the effort moves to Square. A group too small to fill
a batch gives its nearest samples several runs side by side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.state import SearchState
from rsbench.core.choices import Effort

_COPIES = 4  # the most runs of one sample in a batch
_SMALLEST_BATCH = 16
_SMALLEST_BUDGET = 32  # in samples: a handful of survivors still gets a few whole rounds
_MASKED_SHARES = 3  # more of the budget, for a sample that only Square can move
_WIDEST = 0.4  # of the survivors, in one round of a phase that breaks nothing, unless the first batch is wider
_GROWTH = 1.25  # of a phase's length from round to round, as its share of the survivors shrinks
_MANY_BREAKS, _MANY_SHARE = 8, 0.04  # samples, and their share of the survivors


@dataclass(frozen=True)
class Schedule:
    """The first eight are the phases' lengths, in steps or queries. A length of 0 leaves a phase out."""

    untargeted: int = 10
    screening: int = 1
    probe: int = 16
    targeted: int = 10
    shrink: int = 16
    restart: int = 14
    square: int = 120
    polish: int = 8

    max_passes: int = 100
    """Passes for the last five phases, for each sample that reaches them."""
    passes_per_success: int = 1500
    """Further passes for each sample that they break."""
    first_share: float = 0.2
    """The share of the survivors, nearest first, that a phase's first round tries. Each round halves it."""
    slack: float = 2.0
    """A phase goes on to the samples whose gap is less than this many times the most that it gained."""
    patience: int = 1
    """A phase stops after this many rounds in which no unbroken sample was close enough for it to succeed."""
    targets: int = 1000
    """Among over ten classes, the most targets of a sample whose distance is measured."""
    subsets: int = 2000
    """Queries of the last search, for rows and signals of a model that has no gradient."""
    acceptance: tuple[int, int] = (3, 40)
    """The targets, and the steps towards each, of the last phase for a model that may abstain."""
    minimum_norm: tuple[int, int] = (11, 100)
    """The runs, and the steps of each, of the search for the smallest example."""
    places: int = 1024
    """About how many places of a patch are tried at first."""
    fills_batches: bool = True
    """Whether a first batch of gradient runs is made as wide as a whole batch."""
    has_short_runs: bool = True
    """Whether the last five phases are worth a second, longer round once they have broken many."""

    def with_longer_runs(self) -> "Schedule":
        """With a repair, in L0 or on a rough surface, gains come from long runs and many rounds, not from copies."""
        doubled = ("screening", "targeted", "shrink", "restart", "square", "polish", "max_passes")
        longer = {name: 2 * getattr(self, name) for name in doubled}
        return replace(self, **longer, patience=self.patience + 1, fills_batches=False, has_short_runs=False)

    def for_noise(self) -> "Schedule":
        """On a random model, Square only fits the few draws that it sees. Long runs average it out."""
        longer = {"untargeted": 3 * self.untargeted, "restart": 2 * self.restart, "polish": 4 * self.polish}
        without = {
            "square": 0,
            "shrink": 0,
            "passes_per_success": self.passes_per_success // 2,
            "has_short_runs": False,
        }
        return replace(self, **longer, **without)  # type: ignore[arg-type]


SCHEDULES: dict[Effort, Schedule] = {
    "quick": Schedule(
        probe=8, targeted=6, shrink=8, restart=8, square=60, polish=5, max_passes=20, passes_per_success=300,
        first_share=0.05, targets=100, subsets=300, acceptance=(2, 20), minimum_norm=(2, 70), places=64,
        has_short_runs=False,
    ),
    "standard": Schedule(),
    "thorough": Schedule(
        20, 5, 100, 40, 60, 80, 400, 30, max_passes=2500, passes_per_success=10_000, first_share=0.6, slack=3,
        patience=4, targets=50_000, subsets=10_000, acceptance=(9, 100), minimum_norm=(20, 250), places=8192,
        has_short_runs=False,
    ),
}  # fmt: skip


class _Phase(NamedTuple):
    run: Callable[[SearchState, Tensor, int], None]
    length: int
    passes_a_step: int
    gap: Callable[[Tensor], Tensor]
    """Ranks rows for this phase. An infinite gap keeps a row out."""
    copies: int = _COPIES
    """The most runs of one row in a batch. With 0, the phase fills its batches itself."""


class BudgetScheduler:
    def __init__(self, state: SearchState, schedule: Schedule, rows: Tensor) -> None:
        self.state, self.schedule, self.rows = state, schedule, state.unbroken(rows)
        self._counter = state.context.counter
        self._draws = state.context.oracle.draws_per_query
        self._batch = state.batch
        if state.has_many_classes:  # ranking them has been paid for, so a few survivors get fewer runs on top
            self._batch = min(state.batch, max(_SMALLEST_BATCH, len(self.rows)))
        shares = max(len(self.rows), _SMALLEST_BUDGET) + _MASKED_SHARES * int(state.masked[self.rows].sum())
        self._half = self._draws * schedule.max_passes * shares // 2  # the targeted runs get no more
        self._end = self._counter.passes + self._half

    def run(self) -> bool:
        """The last five phases. Gives whether they broke so many that the first local optimum is seldom the best."""
        state, before = self.state, self.rows
        self._each_target()
        if state.has_many_classes:  # there a new target often succeeds, however smooth the model
            before = state.unbroken(before)
        self._rounds()
        return int((~state.is_unbroken(before)).sum()) >= max(_MANY_BREAKS, _MANY_SHARE * len(before))

    def _each_target(self) -> None:
        """Targeted runs on pairs of a sample and a target, the nearest pairs first."""
        state, targets = self.state, self.state.promising_targets()[:, self.rows]
        rows, targets = self.rows.repeat(len(targets)), targets.flatten()

        def run(state: SearchState, pairs: Tensor, length: int) -> None:
            phases.targeted(state, rows[pairs], length, targets[pairs])

        phase = _Phase(run, self.schedule.targeted, 2, lambda pairs: -state.margins[rows[pairs], targets[pairs]], 1)
        if phase.length:
            self._spread(phase, torch.arange(len(rows), device=rows.device), rows, 0)

    def _rounds(self) -> None:
        """The last four phases in turn, until all have stopped or the passes run out."""
        state, schedule = self.state, self.schedule
        self._end += self._half
        every = (
            _Phase(phases.restart, schedule.restart, 2, state.gap),
            _Phase(phases.shrink, schedule.shrink, 2, state.gap),
            # With a first batch of their own: beside honest samples that are nearer, they would never be reached.
            _Phase(phases.square, 2 * schedule.square, 1, state.masked_gap, 0),
            _Phase(phases.square, schedule.square, 1, state.gap, 0),
            _Phase(phases.polish, schedule.polish, 2, state.gap),
        )
        idle = {phase: 0 for phase in every if phase.length}
        number = 0
        while idle and len(before := state.unbroken(self.rows)):
            for phase in list(idle):
                longer, rows = phase._replace(length=round(phase.length * _GROWTH**number)), state.unbroken(self.rows)
                reach = self._spread(longer, rows, rows, number)
                hopeful = (phase.gap(state.unbroken(self.rows)) < reach).any()
                idle[phase] = 0 if hopeful else idle[phase] + 1
                if idle[phase] == schedule.patience:
                    del idle[phase]
            if self._counter.passes >= self._end:
                self._counter.flag("broken_late", before, ~state.is_unbroken(before))
                return
            number += 1

    def _spread(self, phase: _Phase, items: Tensor, rows: Tensor, number: int) -> float:
        """Run a phase on the first batch, then in batches on the items within its reach. Gives the reach.

        An item is a row, or a pair of a row and a target. ``rows`` are theirs.
        """
        state, schedule, (run, length, passes_a_step, gap, copies) = self.state, self.schedule, phase
        gaps, order = gap(items).sort(stable=True)
        order = order[gaps < torch.inf]
        items, rows, gaps, n = items[order], rows[order], gaps[: len(order)], int(state.is_unbroken(self.rows).sum())
        batch = _SMALLEST_BATCH if copies and not schedule.fills_batches else self._batch
        least = math.ceil(batch / (copies or phases.AT_ONCE[1]))
        count = max(least, math.ceil(schedule.first_share * n / 2**number * bool(copies)))
        allowed = max(count, math.ceil(_WIDEST * n / _GROWTH**number))
        reach, count = 0.0, count * (self._counter.passes < self._end or (number == 0 and schedule.max_passes > 0))
        while count > 0 and len(items):
            group, before = items[:count], int(state.is_unbroken(self.rows).sum())
            run(state, group.repeat(copies)[: max(len(group), batch)] if copies else group, length)
            broken = before - int(state.is_unbroken(self.rows).sum())
            gains = (gaps[:count] - gap(group)).nan_to_num(0.0, posinf=0.0)
            reach = max(reach, schedule.slack * float(gains.max()))
            allowed += max(2 * broken, least * bool(broken)) - len(group)
            self._end += self._draws * schedule.passes_per_success * broken
            left = count + state.is_unbroken(rows[count:]).nonzero()[:, 0]
            items, rows, gaps = items[left], rows[left], gaps[left]
            affordable = math.ceil((self._end - self._counter.passes) / (length * passes_a_step * self._draws))
            count = min(int((gaps < reach).sum()), allowed, affordable, state.most_runs)
            count = max(count, least) * (count > 0 and allowed >= least / 2)
        return reach
