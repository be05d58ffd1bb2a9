"""The costly part of ``adaptive``: which phase runs next, on which survivors, and when to stop.

A phase first runs on a first batch of the samples nearest to breaking. The most margin that it gains there sets its
*reach*, and it goes on to the samples within reach. So a smooth model pays for little more than the first batches,
and on a masked one the effort moves to Square.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.schedule import Schedule, is_still_breaking
from rsbench.attacks.adaptive.state import SearchState

_LONGER = 2.5  # every round but the first
_FULL_BATCH = 144  # keeps a GPU busy, where fewer runs would take as long
_MASKED_SHARES = 12  # more of the budget, for a sample that only Square can move
_USUAL_SHARE, _USUAL_BREAKS = 0.1, 3  # of the survivors, which these phases break on a smooth model too
_WIDEST = 0.4  # of the survivors, in one round of a phase that breaks nothing


class _Phase(NamedTuple):
    run: Callable[[SearchState, Tensor, int, int], None]
    """Of the items, the length and the runs of each item."""
    length: int
    copies: tuple[int, int]
    """The runs of each item, in the first round and at most in a later one."""
    gap: Callable[[Tensor], Tensor]
    """Ranks the items. An infinite gap keeps one out."""


class Scheduler:
    def __init__(self, state: SearchState, schedule: Schedule, rows: Tensor) -> None:
        self.state, self.schedule, self.rows = state, schedule, state.unbroken(rows)
        self._counter, n = state.context.counter, len(self.rows)
        self._runs = max(math.ceil(schedule.runs * n), schedule.fewest_runs)
        if self._runs > _FULL_BATCH / 2:
            self._runs = max(self._runs, _FULL_BATCH)
        shares = max(n, 2 * schedule.fewest_runs) + _MASKED_SHARES * int(state.masked[self.rows].sum())
        self._start, self._max_passes = self._counter.passes, schedule.max_passes * shares

    def run(self) -> None:
        if self.schedule.targeted and len(self.rows):
            self._each_target()
        self._rounds()

    def _left(self) -> int:
        return int(self.state.is_unbroken(self.rows).sum())

    def _has_passes(self) -> bool:
        n, schedule = len(self.rows), self.schedule
        unusual = max(0, n - self._left() - max(_USUAL_BREAKS, _USUAL_SHARE * n))
        spent = (self._counter.passes - self._start) / self.state.context.oracle.draws_per_query
        return spent < self._max_passes + schedule.passes_per_success * unusual

    def _each_target(self) -> None:
        """Targeted runs on pairs of a sample and a target, the nearest pairs first."""
        state, targets = self.state, self.state.promising_targets()[:, self.rows]
        rows, targets = self.rows.repeat(len(targets)), targets.flatten()

        def run(state: SearchState, pairs: Tensor, length: int, _: int) -> None:
            phases.targeted(state, rows[pairs], length, targets[pairs])

        def gap(pairs: Tensor) -> Tensor:
            return -state.margins[rows[pairs], targets[pairs]]

        pairs = (targets != state.followed[rows]).nonzero()[:, 0]
        self._spread(_Phase(run, self.schedule.targeted, (1, 1), gap), pairs, rows[pairs], is_first=True)

    def _rounds(self) -> None:
        """These phases in turn, until none is close to succeeding or the passes run out."""
        state, schedule = self.state, self.schedule
        every = (
            _Phase(phases.restarts, schedule.restarts, (2, 6), state.gap),
            _Phase(phases.shrink, schedule.shrink, (1, 3), state.gap),
            _Phase(phases.polish, schedule.polish, (1, 1), state.gap),
            # With a first batch of their own: beside honest samples that are nearer, they would never be reached.
            _Phase(phases.square, 2 * schedule.square, (4, 4), state.masked_gap),
            _Phase(phases.square, schedule.square, (8, 8), state.gap),
        )
        idle = {phase: 0 for phase in every if phase.length}
        is_first = True
        while idle and len(before := state.unbroken(self.rows)):
            for phase in list(idle):
                rows = state.unbroken(self.rows)
                reach = self._spread(phase, rows, rows, is_first)
                is_close = (phase.gap(state.unbroken(self.rows)) < reach).any()
                idle[phase] = 0 if is_close else idle[phase] + 1
                if idle[phase] == schedule.patience:
                    del idle[phase]
            broken = ~state.is_unbroken(before)
            goes_on = not schedule.stops_early and (is_first or is_still_breaking(int(broken.sum()), len(state.level)))
            if not (goes_on or self._has_passes()):
                self._counter.flag("broken_late", before, broken & schedule.stops_early)
                return
            is_first = False

    def _spread(self, phase: _Phase, items: Tensor, rows: Tensor, is_first: bool) -> float:
        """Run a phase on the first batch, then in batches on the items within its reach. Gives the reach.

        An item is a row, or a pair of a row and a target. ``rows`` are theirs.
        """
        state, (fewest, most) = self.state, phase.copies
        length, most = (phase.length, fewest) if is_first else (round(_LONGER * phase.length), most)
        gaps, order = phase.gap(items).sort(stable=True)
        order = order[gaps < torch.inf]
        items, rows, gaps = items[order], rows[order], gaps[: len(order)]
        least = count = math.ceil(self._runs / most)
        allowed, reach = max(count, math.ceil(_WIDEST * len(self.rows))), 0.0
        while count and len(items):
            group, before = items[:count], self._left()
            phase.run(state, group, length, min(most, max(fewest, self._runs // len(group))))
            broken = before - self._left()
            gains = (gaps[:count] - phase.gap(group)).nan_to_num(0.0, posinf=0.0)
            reach = max(reach, self.schedule.slack * float(gains.max()))
            allowed += max(2 * broken, least * bool(broken)) - len(group)
            left = count + state.is_unbroken(rows[count:]).nonzero()[:, 0]
            items, rows, gaps = items[left], rows[left], gaps[left]
            count = min(int((gaps < reach).sum()), allowed, state.most_runs // fewest)
            may_go_on = self._has_passes() or (broken and not self.schedule.stops_early)
            count = max(count, least) if count > 0 and allowed >= least / 2 and may_go_on else 0
        return reach
