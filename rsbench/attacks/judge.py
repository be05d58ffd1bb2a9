"""The one place where a point counts as a success."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal
from rsbench.attacks.threats import ThreatGrid

CHANCES = 3  # for each sample, ε and column of a random model, so that luck does not add up


class Judge:
    """Accepts a point only if it lies inside the threat, and the deployed model's answer there improves on the goal.

    A *row* is a sample of ``x``, a *level* one of the E values of ε, and a *column* one of the goal's C values.
    No call names a row twice.
    """

    def __init__(
        self, model: DeployedModel, goal: Goal, x: Tensor, labels: Tensor, grid: ThreatGrid, counter: QueryCounter
    ) -> None:
        self.model, self.goal, self.x, self.labels, self.grid, self.counter = model, goal, x, labels, grid, counter
        start = torch.full((len(x), 1), -torch.inf) if goal.start is None else goal.start
        self.values = start.double()[:, None].repeat(1, len(grid), 1)
        """[n, E, C] on the CPU: the best value of a point that was submitted at that very level."""
        self.witnesses = x[:, None].repeat_interleave(start.shape[1], 1)
        """[n, C, ...]: the point that was accepted last, or the sample itself."""
        self.levels = labels.new_full(start.shape, len(grid))
        """[n, C]: the level of that point, or E."""
        self.level = self.levels[:, 0]
        """[n]: for a wrong answer, the lowest level at which each sample is broken."""
        self.found_at = torch.zeros_like(labels)
        """[n]: the passes spent on the whole shard when each sample first broke."""
        self._submitted = labels.new_zeros(self.values.shape)

    def chances(self, rows: Tensor, levels: Tensor, column: int = 0) -> Tensor:
        """How many more points will be checked. A deterministic model never runs out."""
        return CHANCES - self._submitted[rows, levels, column] * self.model.model.random

    def submit(self, rows: Tensor, points: Tensor, levels: Tensor, columns: Sequence[int] = (0,)) -> Tensor:
        """[B, len(columns)] bool: where a point beats all that was known within its ε."""
        points, won = points.detach().to(self.x), rows.new_zeros(len(rows), len(columns), dtype=torch.bool)
        points, inside = self.grid.rounded_inward(points, self.x[rows], levels)
        self.counter.flag("outside_threat", rows, ~inside & ~points.isnan().flatten(1).any(1))
        checked = (inside & (self.chances(rows, levels, columns[0]) > 0)).nonzero()[:, 0]
        if len(checked):
            won[checked] = self._check(rows[checked], points[checked], levels[checked], rows.new_tensor(columns))
        return won

    def _check(self, rows: Tensor, points: Tensor, levels: Tensor, columns: Tensor) -> Tensor:
        self._submitted[rows[:, None], levels[:, None], columns] += 1
        self.model.passes = 0, 0
        classes = self.labels if self.goal.target_classes is None else self.goal.target_classes
        found = self.goal.evaluate(self.model, points, classes[rows], columns.tolist()).cpu()
        self.counter.count(*self.model.passes)
        self.counter.flag("nan_output", rows, found.isnan().any(1).to(rows.device))
        found = found.masked_fill(found.isnan(), 0)
        cells = rows.cpu()[:, None], levels.cpu()[:, None], columns.cpu()
        known = self.values[rows.cpu()].cummax(1).values[torch.arange(len(rows))[:, None], cells[1], cells[2]]
        self.values[cells] = self.values[cells].maximum(found)
        won = (found > known).to(rows.device)
        places, kinds = won.nonzero().T
        rows, columns = rows[places], columns[kinds]
        self.found_at[rows[self.level[rows] == len(self.grid)]] = self.counter.passes
        self.witnesses[rows, columns], self.levels[rows, columns] = points[places], levels[places]
        return won
