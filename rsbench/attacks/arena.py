"""All that an attack is given: the samples, the ε grid, the model to query and the way to the judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from rsbench.attacks.judge import Judge
from rsbench.attacks.tally import Tally
from rsbench.attacks.target import Target
from rsbench.core.classifier import DEFAULT_DRAWS
from rsbench.core.threat import Balls, Threat, around

Effort = Literal["quick", "standard", "thorough"]
CLEARANCE = 1e-3  # in log-probability: far more than two machines' rounding differs by


@dataclass(frozen=True)
class Knobs:
    steps: int = 10
    queries: int = 500
    draws: int = DEFAULT_DRAWS
    effort: Effort = "standard"


@dataclass
class Arena:
    """The samples are those of one shard that the model gets right when clean. Every ε of ``grid`` is above 0."""

    x: Tensor
    labels: Tensor
    grid: Sequence[Threat]
    knobs: Knobs
    target: Target
    surrogate: Target | None
    judge: Judge
    tally: Tally
    generator: torch.Generator
    _held: dict[int, tuple[float, int, Tensor]] = field(default_factory=dict)

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self.x), device=self.x.device)

    def balls(self, rows: Tensor, levels: Tensor) -> Balls:
        return around(self.x[rows], self.grid, levels)

    def unbroken_at(self, level: int) -> tuple[Tensor, Tensor]:
        """(rows, levels) for the samples that no point at this level or a lower one has broken."""
        rows = (self.judge.level > level).nonzero()[:, 0]
        return rows, torch.full_like(rows, level)

    def offer(self, rows: Tensor, points: Tensor, levels: Tensor, lead: Tensor) -> Tensor | None:
        """Pass on the points that look wrong by their ``lead``. Gives the places of those not yet broken,
        or None if that is all of them.

        A point that is barely wrong might not hold on another machine, and a random model's last chance is
        precious. Such points wait for `flush`, while the attack looks for better ones.
        """
        wrong = (lead >= 0).nonzero()[:, 0]  # the one host synchronisation of a step
        if not len(wrong):
            return None
        lead = lead[wrong]
        if self.target.model.random:  # a rehearsal with as many draws as the judge makes, but other ones
            draws = self.target.fresh_draws(self.knobs.draws)
            lead = self.target.look(points[wrong], rows[wrong], draws=draws).lead
        clear = (lead > CLEARANCE) & (self.judge.chances(rows[wrong], levels[wrong]) > 1)
        waiting = ~clear & (lead >= 0)
        for place, ahead in zip(wrong[waiting].tolist(), lead[waiting].tolist(), strict=True):
            row = int(rows[place])
            if row not in self._held or ahead > self._held[row][0]:
                self._held[row] = ahead, int(levels[place]), points[place].clone()
        ready = wrong[clear]
        if not self.judge.submit(rows[ready], points[ready], levels[ready]).any():
            return None
        return (self.judge.level[rows] > levels).nonzero()[:, 0]

    def flush(self) -> None:
        """Submit each sample's best waiting point. Call this at the end of every run of offers."""
        held = {row: best for row, best in self._held.items() if self.judge.level[row] > best[1]}
        self._held.clear()
        if held:
            _, levels, points = zip(*held.values(), strict=True)
            self.judge.submit(self.labels.new_tensor(list(held)), torch.stack(points), self.labels.new_tensor(levels))
