"""``adaptive``: cheap stages for every sample, and costly ones only at its largest unbroken ε."""

import torch
from torch import Tensor

from rsbench.attacks import moves
from rsbench.attacks.arena import Arena
from rsbench.attacks.frontier import Frontier
from rsbench.attacks.schedule import SCHEDULES, Schedule
from rsbench.attacks.siege import Siege
from rsbench.attacks.trials import with_repair

_STRIDE = 4  # a descent skips this part of the levels left: a try that fails costs about four that succeed


def adaptive(arena: Arena, schedule: Schedule | None = None) -> None:
    """The top of the grid comes first, so its result is exactly that of a run at that ε alone.

    The samples broken there then move down the grid together, each to its own level.
    """
    schedule = schedule or SCHEDULES[arena.knobs.effort]
    arena, rows = with_repair(arena), arena.rows
    front = Frontier(arena)
    moves.untargeted(front, rows, schedule.untargeted)
    while True:
        _survey(front, schedule, rows)
        siege = Siege(front, schedule, rows)
        siege.each_rival()
        siege.take_turns()
        rows = rows[~front.holds(rows) & (arena.judge.level[rows] > 0)]
        if not len(rows):
            return
        _descend(front, rows, schedule.untargeted)


def _survey(front: Frontier, schedule: Schedule, rows: Tensor) -> None:
    """A margin can look safe because it faces the wrong rival, or because the gradients are masked."""
    if schedule.scout:
        for rivals in front.promising_rivals()[1:]:
            moves.targeted(front, front.standing(rows), schedule.scout, rivals)
    if schedule.probe:
        moves.probe(front, front.standing(rows), schedule.probe)


def _descend(front: Frontier, rows: Tensor, steps: int) -> None:
    """Cheap runs at ever smaller ε, until each sample holds just below its smallest break, or has none below."""
    judge = front.arena.judge
    lowest = torch.zeros_like(judge.level)
    while len(rows):
        below = judge.level[rows] - 1
        levels = below - (below - lowest[rows]).relu() // _STRIDE
        front.move(rows, levels)
        moves.untargeted(front, rows, steps)
        held = front.holds(rows)
        lowest[rows[held]] = levels[held] + 1
        rows = rows[torch.where(held, levels < below, judge.level[rows] > 0)]
