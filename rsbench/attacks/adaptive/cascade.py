"""``adaptive``: cheap phases for every sample, and costly ones only at its largest unbroken ε."""

from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.acceptance import seek_acceptance
from rsbench.attacks.adaptive.minimum_norm import MinimumNorm
from rsbench.attacks.adaptive.parameters import search_parameters
from rsbench.attacks.adaptive.places import search_places
from rsbench.attacks.adaptive.possible_rows import search_possible_rows
from rsbench.attacks.adaptive.schedule import SCHEDULES, Schedule
from rsbench.attacks.adaptive.scheduler import Scheduler
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.adaptive.subsets import search_subsets
from rsbench.attacks.adaptive.targets import nearest_targets
from rsbench.attacks.adaptive.tuning import tuning_of
from rsbench.attacks.context import AttackConfig, AttackContext
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.select_repair import Selection, applied, select_repairs
from rsbench.attacks.text.answers import adaptive as on_texts
from rsbench.threats.base import ThreatGrid, as_images

_STRIDE = 4  # a descent skips this part of the levels left: a try that fails costs about four that succeed


def adaptive_passes(config: AttackConfig, grid: ThreatGrid) -> float:
    """A grid costs up to twice one ε."""
    return (
        {"quick": 60, "standard": 150, "thorough": 1400}[config.effort]
        * tuning_of(grid.norm).cost
        * (2 - 1 / max(1, len(grid)))
    )


def adaptive(context: AttackContext, schedule: Schedule | None = None, selection: Selection | None = None) -> None:
    """The top of the grid comes first, so its result is exactly that of a run at that ε alone.

    The samples broken there then move down the grid together, each to its own level. Further repairs then get a short
    run on the survivors, and go on if that breaks any. One that keeps the model's values always does.
    """
    if context.grid.norm.takes_text:
        return on_texts(context)
    if not context.grid.is_ball:
        return search_parameters(context)
    schedule = schedule or SCHEDULES[context.config.effort]
    if context.grid.domain.constraints and context.oracle.model.is_black_box:  # few calls, since each is costly
        search_possible_rows(context, schedule.subsets)
        applied(context, Repair(blind=True))
        return None
    selection = selection or select_repairs(context.oracle, context.grid.around(context.x))
    repairs = [*selection.repairs]
    if context.oracle.model.random and not context.oracle.model.trusted_gradients:
        context = replace(context, defer_marginal=True)
        repairs.sort(key=lambda repair: repair is not selection.exact)  # which gets the judge's few chances first
    schedule = schedule.for_noise() if context.oracle.model.random and not repairs[0].blind else schedule
    if selection.is_approximate or tuning_of(context.grid.norm).is_discrete:
        schedule = schedule.with_longer_runs()
    elif tuning_of(context.grid.norm).min_norm_cutoff:
        schedule = schedule.for_sparse_changes()
    for repair in repairs:
        state = SearchState(replace(context, oracle=context.oracle.repaired(repair)))
        rows, before = context.rows[context.judge.level > 0], context.judge.level.clone()
        state.move(rows, before[rows] - 1)
        phases.untargeted(state, rows, schedule.untargeted)
        if repair in (selection.repairs[0], selection.exact) or not state.is_unbroken(rows).all():
            # Square is for where the gradients fail, and would learn nothing of the model from altered values.
            searches = repair is selection.exact or not selection.exact
            own = schedule if searches else replace(schedule, square=0, probe=0)
            _cascade(state, replace(own, minimum_norm=(0, 0)) if repair.blind else own, rows)
        if context.oracle.rule and repair is selection.repairs[0] and not repair.blind:
            seek_acceptance(state, *schedule.acceptance)
        if repair is selection.repairs[0] or (context.judge.level < before).any():
            applied(context, repair)
    if context.grid.domain.constraints:
        search_possible_rows(context, schedule.subsets)
    elif repairs[0].blind and as_images(context.x).shape[2] == 1:
        search_subsets(context, schedule.subsets)
    context.flush(final=True)
    context.counter.flags.get("untried_rivals", context.rows < 0).logical_and_(context.judge.level > 0)


def _cascade(state: SearchState, schedule: Schedule, rows: Tensor) -> None:
    context, smallest = state.context, MinimumNorm(state, *schedule.minimum_norm)
    while True:
        _survey(state, schedule, rows)
        smallest.search(rows)
        search_places(state, rows, schedule.places)
        Scheduler(state, schedule, rows).run()
        if context.defer_marginal:  # the judge's draws are other ones, so a point that fails our own may yet hold
            left = state.unbroken(rows)
            context.hold(left, state.point[left], state.level[left], torch.full_like(left, -1.0, dtype=torch.float32))
        context.flush(final=True)
        rows = rows[~state.is_unbroken(rows) & (context.judge.level[rows] > 0)]
        if not len(rows):
            return
        _descend(state, rows, schedule.untargeted)


def _survey(state: SearchState, schedule: Schedule, rows: Tensor) -> None:
    """A margin can look safe because it faces the wrong target, or because the gradients are masked."""
    if schedule.screening and len(rows := state.unbroken(rows)):
        ranked = (
            nearest_targets(state, rows, schedule.targets) if state.has_many_classes else state.promising_targets()[1:]
        )
        targets = ranked[:, rows]
        for runs, own in zip(
            *(part.split(state.most_runs) for part in (rows.repeat(len(targets)), targets.flatten())), strict=True
        ):
            phases.targeted(state, runs, schedule.screening, own, softer=0)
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
