"""All that an attack is given: the samples, the ε grid, the model to query, and the judge."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rsbench.attacks.ascent import Observer, Steps, projected_ascent
from rsbench.attacks.best import Best
from rsbench.attacks.judge import Judge
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.square import WHOLE, square_search
from rsbench.core.choices import Effort
from rsbench.core.compute import places_of
from rsbench.threats import Ball

CLEARANCE = 1e-3  # in log-probability: far more than two machines' rounding differs by
_ABOVE_NOISE = 0.3
Callback = Callable[[Tensor, Tensor, Response], object]
Wrapper = Callable[[Observer], Observer]


@dataclass(frozen=True)
class AttackConfig:
    steps: int = 10
    queries: int = 500
    effort: Effort = "standard"


@dataclass
class AttackContext:
    """Every ε of the grid is above 0. Attacks for a wrong answer get only samples that are right when clean."""

    judge: Judge
    oracle: ModelOracle
    surrogate: ModelOracle | None
    config: AttackConfig
    defer_marginal: bool = False
    """Whether points that succeed only within a random model's noise wait for a final `flush`."""
    compact_at: float = 1 / 32
    """The share of a batch that may have succeeded already, before the judge is asked and the batch shrinks."""
    start: Tensor | None = None
    """What the attack takes for the samples, if some of their categories are swapped already."""
    _waiting: Any = None
    """A `Best` of (point, level, whether it succeeds clearly), shared by all copies of the context."""

    def __post_init__(self) -> None:
        self.x = self.judge.x if self.start is None else self.start
        self.labels, self.grid, self.goal = self.judge.labels, self.judge.grid, self.judge.goal
        self.counter, self.generator = self.oracle.counter, self.oracle.generator
        self.rows = torch.arange(len(self.x), device=self.x.device)
        self._waiting = self._waiting or Best(
            self.grid.norm.identity(self.x), torch.zeros_like(self.rows), self.rows < 0
        )

    def threat(self, rows: Tensor, levels: Tensor | int) -> Ball:
        return self.grid.around(self.x[rows], levels)

    def unbroken(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Up the grid: (rows, levels) of the samples that no point has broken so far, while there are any."""
        for level in range(len(self.grid)):
            if len(rows := (self.judge.level > level).nonzero()[:, 0]):
                yield rows, torch.full_like(rows, level)

    def ascend(
        self,
        rows: Tensor,
        levels: Tensor,
        start: Tensor,
        steps: Steps,
        see: Callback | None = None,
        side_by_side: bool = False,
        through: Wrapper = lambda offer: offer,
    ) -> None:
        """Projected gradient ascent that offers every iterate. ``through`` wraps the observer that does so.

        With ``side_by_side``, a row may come several times, and the losses number the runs instead of the samples.
        """
        threat, oracle, runs, observe = self._runs(rows, levels, see, side_by_side, through)
        projected_ascent(oracle, threat, runs, threat.project(start), [*steps, (None, 0.0)], observe)
        self.flush()

    def search(
        self,
        rows: Tensor,
        levels: Tensor,
        queries: int,
        start: Tensor | None = None,
        span: tuple[float, float] = WHOLE,
        see: Callback | None = None,
        side_by_side: bool = False,
        through: Wrapper = lambda offer: offer,
        **variant: Any,
    ) -> None:
        """Square Attack that offers every improvement."""
        threat, oracle, runs, observe = self._runs(rows, levels, see, side_by_side, through)
        square_search(oracle, threat, runs, start, queries, span, observe, **variant)
        self.flush()

    def _runs(
        self, rows: Tensor, levels: Tensor, see: Callback | None, side_by_side: bool, through: Wrapper
    ) -> tuple[Ball, ModelOracle, Tensor, Observer]:
        """The threat, the oracle, the numbers by which it knows the runs, and an observer that offers their points."""
        threat = self.threat(rows, levels)
        if side_by_side:
            oracle, numbers = self.oracle.of(rows), torch.arange(len(rows), device=rows.device)
        else:
            oracle, numbers = self.oracle, rows
            rows, levels = self.rows, torch.zeros_like(self.rows).index_put_((rows,), levels)

        @through
        def offer(runs: Tensor, points: Tensor, response: Response) -> Tensor | None:
            return self.offer(rows[runs], points, levels[runs], response.margin)

        def observe(runs: Tensor, points: Tensor, response: Response) -> Tensor | None:
            if see:
                see(rows[runs], points, response)
            return offer(runs, points, response)

        return threat, oracle, numbers, observe

    def offer(self, rows: Tensor, points: Tensor, levels: Tensor, margin: Tensor) -> Tensor | None:
        """Collect the points whose ``margin`` says that they succeed, and submit them in bulk. Gives the places of
        the rows that go on, or None if that is all of them. It waits for the device once, or twice if it submits.

        A point that barely succeeds might not hold on another machine, and a random model has few chances. Such
        points wait for `flush`, while the attack looks for better ones.
        """
        succeeds, is_random = margin >= 0, self.oracle.model.random
        self.judge.note(rows, points, margin)
        if not is_random:
            self.hold(rows, points, levels, margin.where(succeeds, -torch.inf))
        is_ready = self._is_waiting() & self._waiting.tables[2]
        is_done = (self.judge.level[rows] <= levels) | is_ready[rows]
        ready, done, untried = places_of(is_ready, is_done, succeeds & ~is_done & is_random)
        if len(untried):  # a trial with as many draws as the judge makes, but other ones
            draws = self.oracle.fresh_draws(self.judge.model.draws)
            tried = self.grid.norm.apply(self.x[rows[untried]], points[untried])
            margin = self.oracle.query(tried, rows[untried], draws=draws).margin
            self.hold(rows[untried], points[untried], levels[untried], margin.where(margin >= 0, -torch.inf))
        if len(done) <= self.compact_at * len(rows):
            return None
        self._submit(ready)
        left = (self.judge.level[rows] > levels).nonzero()[:, 0]
        return left if len(left) < len(rows) else None

    def hold(self, rows: Tensor, points: Tensor, levels: Tensor, margin: Tensor) -> None:
        """Keep each sample's best point for the judge: the clear success at the least ε, else the highest margin."""
        if margin.is_cpu and margin.isneginf().all():  # elsewhere, asking would take longer than the work
            return
        clear = margin > (_ABOVE_NOISE if self.defer_marginal else CLEARANCE)
        clear &= self.judge.chances(rows, levels) > 1 + self.defer_marginal
        is_news = (self.judge.level[rows] > levels) & (margin > -torch.inf)
        rank = margin.atan() + math.tau * clear * (len(self.grid) - levels)
        self._waiting.update(rows, rank.where(is_news, -torch.inf), points, levels, clear)

    def flush(self, final: bool = False) -> None:
        """Submit each sample's best waiting point. Call this at the end of every run of offers."""
        is_due = self._waiting.tables[2] | (final or not self.defer_marginal)
        has_chance = self.judge.chances(self.rows, self._waiting.tables[1]) > 0
        self._submit((self._is_waiting() & is_due & has_chance).nonzero()[:, 0])
        self._waiting.values.masked_fill_(is_due, -torch.inf)

    def _is_waiting(self) -> Tensor:
        return (self._waiting.values > -torch.inf) & (self.judge.level > self._waiting.tables[1])

    def _submit(self, rows: Tensor) -> None:
        points, levels, _ = self._waiting.tables
        self._waiting.values.index_fill_(0, rows, -torch.inf)
        self.judge.check(rows, points[rows], levels[rows])
