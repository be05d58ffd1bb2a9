"""``adaptive``: cheap phases for every sample, and costly ones only at its largest unbroken ε."""

import torch
from torch import Tensor

from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.scheduler import SCHEDULES, BudgetScheduler, Schedule
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.context import AttackConfig, AttackContext
from rsbench.attacks.select_repair import with_repair

_STRIDE = 4  # a descent skips this part of the levels left: a try that fails costs about four that succeed


def adaptive_passes(config: AttackConfig, _: int) -> float:
    return {"quick": 90, "standard": 300, "thorough": 2400}[config.effort]


def adaptive(context: AttackContext, schedule: Schedule | None = None) -> None:
    """The top of the grid comes first, so its result is exactly that of a run at that ε alone.

    The samples broken there then move down the grid together, each to its own level.
    """
    schedule = schedule or SCHEDULES[context.config.effort]
    context, rows = with_repair(context), context.rows
    state = SearchState(context)
    phases.untargeted(state, rows, schedule.untargeted)
    while True:
        _survey(state, schedule, rows)
        scheduler = BudgetScheduler(state, schedule, rows)
        scheduler.each_rival()
        scheduler.take_turns()
        rows = rows[~state.is_unbroken(rows) & (context.judge.level[rows] > 0)]
        if not len(rows):
            return
        _descend(state, rows, schedule.untargeted)


def _survey(state: SearchState, schedule: Schedule, rows: Tensor) -> None:
    """A margin can look safe because it faces the wrong rival, or because the gradients are masked."""
    if schedule.scout:
        for rivals in state.promising_rivals()[1:]:
            phases.targeted(state, state.unbroken(rows), schedule.scout, rivals)
    if schedule.probe:
        phases.probe(state, state.unbroken(rows), schedule.probe)


def _descend(state: SearchState, rows: Tensor, steps: int) -> None:
    """Cheap runs at ever smaller ε, until each sample survives just below its smallest break, or has no ε below."""
    judge = state.context.judge
    lowest = torch.zeros_like(judge.level)
    while len(rows):
        below = judge.level[rows] - 1
        levels = below - (below - lowest[rows]).relu() // _STRIDE
        state.move(rows, levels)
        phases.untargeted(state, rows, steps)
        held = state.is_unbroken(rows)
        lowest[rows[held]] = levels[held] + 1
        rows = rows[torch.where(held, levels < below, judge.level[rows] > 0)]
