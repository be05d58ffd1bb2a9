"""The attack on uncertainty scores. At each ε, from the smallest up, it has four phases.

1. Ascent on the class scores, towards several classes. No head has flattened those, so this moves a saturated input.
2. Ascent on each score itself, in its unsaturated form, from the best point known for it.
3. Square on each score for a few samples, and for all of them if that beats the gradients.
4. A new start by Square and then ascent for a few samples, and a far longer one for all if that gains much. A network
   that was trained against ascent has local optima, which hold the first three.

The first three use up the chances that the judge gives a sample, ε and score of a random model, so it gets no fourth.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.best import Best
from rsbench.attacks.context import AttackContext
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.select_repair import with_repair
from rsbench.attacks.square import FROM_A_START, PROBE, WHOLE, square_search
from rsbench.core.choices import Effort
from rsbench.threats import Ball
from rsbench.uq.goals import ScoreGoal
from rsbench.uq.scores import needing
from rsbench.uq.scores.base import GRADIENT
from rsbench.uq.scores.function import unsaturated

_FIRST_STEP = 0.75  # of ε, in a search that goes on from an earlier one
_MOMENTUM = 0.7
FIRST_BATCH = 8  # samples of each score that Square tries
_MASKED = 0.25  # of the first batch: if Square wins more, the gradients are not to be trusted
NEW_STARTS = 32  # samples of each score that phase 4 tries
_MUCH = 0.02  # of what the earlier phases have gained on those samples


class ScoreSchedule(NamedTuple):
    rounds: tuple[tuple[int, int], ...]
    """(classes, steps) of each round of phase 1."""
    steps: int
    probe: int
    queries: int
    long_queries: int


SCHEDULES: dict[Effort, ScoreSchedule] = {
    "quick": ScoreSchedule(((1, 5),), 5, 8, 50, 250),
    "standard": ScoreSchedule(((9, 2), (2, 10)), 10, 24, 200, 2000),
    "thorough": ScoreSchedule(((9, 15), (4, 50)), 40, 100, 1000, 10_000),
}


class _Search:
    """Keeps each row's best point. A row leaves once its margin is above its entry of ``enough``."""

    def __init__(self, oracle: ModelOracle, threat: Ball, enough: Tensor) -> None:
        self.oracle, self.threat, self.enough = oracle, threat, enough.to(threat.origin)
        self.rows = torch.arange(len(enough), device=self.enough.device)
        self.best = Best(threat.origin)
        (self.points,) = self.best.tables

    def ascend(self, start: Tensor, steps: int, first: float = _FIRST_STEP) -> Tensor:
        plan, start = [*cosine(self.oracle.margin, steps, first), (None, 0.0)], self.threat.project(start)
        projected_ascent(self.oracle, self.threat, self.rows, start, plan, self._observe, _MOMENTUM)
        return self.points

    def square(self, start: Tensor | None, queries: int, span: tuple[float, float]) -> Tensor:
        square_search(self.oracle, self.threat, self.rows, start, queries, span, self._observe)
        return self.points

    def _observe(self, rows: Tensor, points: Tensor, response: Response) -> Tensor | None:
        self.best.update(rows, response.margin, points)
        left = (self.best.values[rows] <= self.enough[rows]).nonzero()[:, 0]
        return None if len(left) == len(rows) else left


@dataclass
class ScoreAttack:
    """The ``run`` of an `Attack` with this goal. It serves one shard."""

    goal: ScoreGoal
    enough: Tensor
    """[E, S]. A score that passes this is left there, since more changes no metric."""
    keeps_witnesses: bool = False
    found: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """(cells [k, 3] of row, level and column, their points [k, ...]) of each improvement, if those are kept."""
    probed: int = 0
    probe_wins: int = 0

    def _begin(self, context: AttackContext) -> None:
        self._context, self._judge = context, context.judge
        if not self._judge.first:  # after running out of memory, the shard starts again
            self.found, self.probed, self.probe_wins = [], 0, 0
        self._stops = torch.tensor([self._stops_at(limits) for limits in self.enough]).to(context.x)

    def __call__(self, context: AttackContext) -> None:
        self._begin(context)
        self._schedule = SCHEDULES[context.config.effort]
        self._oracle = replace(with_repair(context, keep_values=True).oracle, margin=MISCLASSIFICATION.margin)
        self._limits = (self.goal.aim.sign * self.enough).to(self._judge.values.device)
        self._clean = self._judge.values[:, 0].clone()
        class_scores = self._oracle.query(context.x, context.rows).scores
        classes = self.goal.aim.classes_to_try(class_scores, context.labels, self._schedule.rounds[0][0])
        for self._level in range(len(context.grid)):
            self._follow_classes(classes)
            # Only where an allowed answer has been found: phase 1 is the better search for one.
            for search, rows, columns in self._on_scores(self._open() & (self._best() > -torch.inf).to(classes.device)):
                self._submit(rows, search.ascend(self._judge.witnesses[rows, columns], self._schedule.steps), columns)
            self._probe()
            if not self._oracle.model.random:
                self._leave_local_optima()
            self._keep_witnesses()

    def _keep_witnesses(self) -> None:
        if self.keeps_witnesses:
            rows, columns = (self._judge.levels == self._level).nonzero().T
            cells = torch.stack([self._judge.first + rows, self._judge.levels[rows, columns], columns], dim=1)
            self.found.append((cells.cpu(), self._judge.witnesses[rows, columns].cpu()))

    def _best(self) -> Tensor:
        return self._judge.values[:, : self._level + 1].amax(1)

    def _open(self) -> Tensor:
        """[n, S] bool: not yet pushed far enough."""
        return (self._best() <= self._limits[self._level]).to(self._context.x.device)

    def _stops_at(self, limits: Tensor) -> list[float | Tensor]:
        """A search stops early only if it sees the score that the judge will see."""
        sign, is_random = self.goal.aim.sign, self._context.oracle.model.random
        return [
            torch.inf if is_random or needing(GRADIENT, [name]) else sign * unsaturated(name, value)
            for name, value in zip(self.goal.names, limits, strict=True)
        ]

    def _search(self, rows: Tensor, enough: Tensor, **changes: object) -> _Search:
        return _Search(replace(self._oracle.of(rows), **changes), self._context.threat(rows, self._level), enough)  # type: ignore[arg-type]

    def _follow_classes(self, classes: Tensor) -> None:
        """A few steps towards each class, and then more towards the best."""
        if not len(rows := self._open().any(1).nonzero()[:, 0]):
            return
        classes, points = classes[rows], self._context.x[rows, None]
        for ways, steps in self._schedule.rounds:
            first, classes = 1.0 if points.shape[1] == 1 else _FIRST_STEP, classes[:, :ways]
            loss = replace(self.goal, choices=classes.flatten()).loss
            never = points.new_full((classes.numel(),), torch.inf)
            search = self._search(rows.repeat_interleave(classes.shape[1]), never, margin=loss)
            search.ascend(points[:, :ways].expand(*classes.shape, *points.shape[2:]).flatten(0, 1), steps, first)
            order = search.best.values.view_as(classes).argsort(dim=1, descending=True, stable=True)
            classes, points = classes.gather(1, order), search.points[search.rows.view_as(order).gather(1, order)]
        self._judge.submit(rows, points[:, 0], torch.full_like(rows, self._level), range(len(self.goal.names)))

    def _probe(self) -> None:
        still_open = self._open()
        first = still_open & (still_open.cumsum(0) <= FIRST_BATCH)
        masked = first.new_zeros(first.shape[1])
        for search, rows, columns in self._on_scores(first):
            won = self._submit(rows, search.square(None, self._schedule.probe, PROBE), columns)
            self.probed, self.probe_wins = self.probed + len(won), self.probe_wins + int(won.sum())
            masked = columns[won].bincount(minlength=len(masked)) > _MASKED * first.sum(0)
        spared = first & self._oracle.model.random  # these have had their three chances
        for search, rows, columns in self._on_scores(self._open() & masked & ~spared):
            start = self._judge.witnesses[rows, columns]
            self._submit(rows, search.square(start, self._schedule.queries, FROM_A_START), columns)

    def _leave_local_optima(self) -> None:
        still_open, before = self._open(), self._unsaturated(self._best())
        first = still_open & (still_open.cumsum(0) <= NEW_STARTS)
        self._start_again(first, self._schedule.queries)
        earlier, gains = before - self._unsaturated(self._clean), self._unsaturated(self._best()) - before
        # A gain is infinite where an allowed answer is found for the first time. Later gains there have no scale.
        counted = first.to(gains.device) & (earlier.isfinite() | gains.isposinf())
        earlier, gains = (one.where(counted & ~one.isnan(), 0).sum(0) for one in (earlier, gains))
        is_held = (gains > _MUCH * earlier).to(first.device)
        self._start_again(self._open() & is_held, self._schedule.long_queries)

    def _start_again(self, chosen: Tensor, queries: int) -> None:
        for search, rows, columns in self._on_scores(chosen):
            start = search.square(None, queries, WHOLE).clone()
            self._submit(rows, search.ascend(start, 2 * self._schedule.steps), columns)

    def _unsaturated(self, values: Tensor) -> Tensor:
        """Of the judge's values [n, S]."""
        sign = self.goal.aim.sign
        forms = [sign * unsaturated(name, sign * values[:, k]) for k, name in enumerate(self.goal.names)]
        return torch.stack(forms, dim=1).where(values.isfinite(), values)

    def _on_scores(self, chosen: Tensor) -> Iterator[tuple[_Search, Tensor, Tensor]]:
        """One search for the ``chosen`` [n, S] pairs, if any. Sorted by column, a batch holds few kinds of score."""
        (columns, rows), goal = chosen.T.nonzero().T, self.goal
        if len(rows):
            reading = {
                "margin": replace(goal, choices=columns).margin,
                "features_of": goal.scores.layer_for(goal.names),
            }
            yield self._search(rows, self._stops[self._level, columns], **reading), rows, columns

    def _submit(self, rows: Tensor, points: Tensor, columns: Tensor) -> Tensor:
        """[B] bool: which improved their own score. A point serves the other scores too, where that is free."""
        won, levels = torch.zeros_like(rows, dtype=torch.bool), torch.full_like(rows, self._level)
        costly = self.goal.names if self._oracle.model.random else needing(GRADIENT, self.goal.names)
        free = [k for k, name in enumerate(self.goal.names) if name not in costly]
        end = 0
        for column, count in enumerate(columns.bincount().tolist()):
            at, checked = slice(end, end := end + count), [column, *(k for k in free if k != column)]
            won[at] = self._judge.submit(rows[at], points[at], levels[at], checked)[:, 0]
        return won
