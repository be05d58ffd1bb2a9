"""All that an attack is given: the samples, the ε grid, the model to query, and the judge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rsbench.attacks.ascent import Observer, Steps, projected_ascent
from rsbench.attacks.judge import Judge
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.square import WHOLE, square_search
from rsbench.attacks.threats import Threat
from rsbench.core.choices import Effort

CLEARANCE = 1e-3  # in log-probability: far more than two machines' rounding differs by
_ABOVE_NOISE = 0.3
Callback = Callable[[Tensor, Tensor, Response], object]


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
    holds_back: bool = False
    """Whether points that succeed only within a random model's noise wait for a final `flush`."""
    _waiting: dict[int, tuple[float, int, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.x, self.labels, self.grid, self.goal = self.judge.x, self.judge.labels, self.judge.grid, self.judge.goal
        self.counter, self.generator = self.oracle.counter, self.oracle.generator
        self.rows = torch.arange(len(self.x), device=self.x.device)

    def threat(self, rows: Tensor, levels: Tensor | int) -> Threat:
        return self.grid.around(self.x[rows], levels)

    def unbroken(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Up the grid: (rows, levels) of the samples that no point has broken so far, while there are any."""
        for level in range(len(self.grid)):
            if len(rows := (self.judge.level > level).nonzero()[:, 0]):
                yield rows, torch.full_like(rows, level)

    def ascend(self, rows: Tensor, levels: Tensor, start: Tensor, steps: Steps, see: Callback | None = None) -> None:
        """Projected gradient ascent that offers every iterate."""
        threat, observe = self.threat(rows, levels), self._observer(rows, levels, see)
        projected_ascent(self.oracle, threat, rows, threat.project(start), [*steps, (None, 0.0)], observe)
        self.flush()

    def search(
        self,
        rows: Tensor,
        levels: Tensor,
        queries: int,
        start: Tensor | None = None,
        span: tuple[float, float] = WHOLE,
        see: Callback | None = None,
        **variant: Any,
    ) -> None:
        """Square Attack that offers every improvement."""
        observe = self._observer(rows, levels, see)
        square_search(self.oracle, self.threat(rows, levels), rows, start, queries, span, observe, **variant)
        self.flush()

    def _observer(self, rows: Tensor, levels: Tensor, see: Callback | None) -> Observer:
        level_of = torch.zeros_like(self.rows).index_put_((rows,), levels)

        def observe(these: Tensor, points: Tensor, response: Response) -> Tensor | None:
            if see:
                see(these, points, response)
            return self.offer(these, points, level_of[these], response.margin)

        return observe

    def offer(self, rows: Tensor, points: Tensor, levels: Tensor, margin: Tensor) -> Tensor | None:
        """Submit the points whose ``margin`` says that they succeed. Gives the places of the rows that are still
        unbroken, or None if that is all of them.

        A point that barely succeeds might not hold on another machine, and a random model has few chances. Such
        points wait for `flush`, while the attack looks for better ones.
        """
        wrong = (margin >= 0).nonzero()[:, 0]  # the one host synchronisation of a step
        if not len(wrong):
            return None
        margin = margin[wrong]
        if self.oracle.model.random:  # a trial with as many draws as the judge makes, but other ones
            draws = self.oracle.fresh_draws(self.judge.model.draws)
            margin = self.oracle.query(points[wrong], rows[wrong], draws=draws).margin
        clear = (margin > (_ABOVE_NOISE if self.holds_back else CLEARANCE)) & (
            self.judge.chances(rows[wrong], levels[wrong]) > 1 + self.holds_back
        )
        waiting = ~clear & (margin >= 0)
        self.hold(rows[wrong[waiting]], points[wrong[waiting]], levels[wrong[waiting]], margin[waiting])
        ready = wrong[clear]
        if not len(ready) or not self.judge.submit(rows[ready], points[ready], levels[ready]).any():
            return None
        return (self.judge.level[rows] > levels).nonzero()[:, 0]

    def hold(self, rows: Tensor, points: Tensor, levels: Tensor, margin: Tensor) -> None:
        """Keep for `flush` those that beat their sample's waiting point."""
        for row, point, level, value in zip(rows.tolist(), points, levels.tolist(), margin.tolist(), strict=True):
            if row not in self._waiting or value > self._waiting[row][0]:
                self._waiting[row] = value, level, point.clone()

    def flush(self, final: bool = False) -> None:
        """Submit each sample's best waiting point. Call this at the end of every run of offers."""
        if self.holds_back and not final:
            return
        held = {row: best for row, best in self._waiting.items() if self.judge.level[row] > best[1]}
        self._waiting.clear()
        if held:
            _, levels, points = zip(*held.values(), strict=True)
            self.judge.submit(self.labels.new_tensor(list(held)), torch.stack(points), self.labels.new_tensor(levels))
