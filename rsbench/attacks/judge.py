"""The one place where a point counts as a success."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor

from rsbench.attacks.best import Best
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal
from rsbench.core.compute import as_float64
from rsbench.threats import ThreatGrid
from rsbench.threats.base import per_sample

CHANCES = 3  # for each sample, ε and column of a random model, so that luck does not add up
_UNKNOWN_MARGIN = -1e30


class Judge:
    """Accepts a point only if it lies inside the threat, and the deployed model's answer there improves on the goal.

    A *row* is a sample of ``x``, a *level* one of the E values of ε, and a *column* one of the goal's C values.
    No call names a row twice. A *point* is given by the threat's parameters, which the judge applies itself.
    """

    def __init__(
        self, model: DeployedModel, goal: Goal, x: Tensor, labels: Tensor, grid: ThreatGrid, counter: QueryCounter
    ) -> None:
        self.model, self.goal, self.x, self.labels, self.grid, self.counter = model, goal, x, labels, grid, counter
        nothing = as_float64(x.new_full((len(x), 1), -torch.inf))
        start = nothing if goal.start is None else goal.start.to(nothing)
        self.values = start[:, None].repeat(1, len(grid), 1)
        """[n, E, C] float64: the best value of a point that was submitted at that very level."""
        self.witnesses = grid.norm.identity(x)[:, None].repeat_interleave(start.shape[1], 1)
        """[n, C, ...]: the point that was accepted last, or the one that changes nothing."""
        self.levels = torch.full(start.shape, len(grid), device=x.device)
        """[n, C]: the level of that point, or E."""
        self.level = self.levels[:, 0]
        """[n]: for a wrong answer, the lowest level at which each sample is broken."""
        self.found_at = torch.zeros_like(self.level)
        """[n]: the passes spent on the whole shard when each sample first broke."""
        self.answers = self.values.new_full((len(x), 2), torch.nan)
        """[n, 2]: for a wrong answer, the class and its probability at the witness."""
        self._submitted = self.levels.new_zeros(self.values.shape)
        self.first = 0
        """The row in the whole shard of this judge's row 0."""
        self._strongest: Best | None = None

    def keep_strongest(self) -> None:
        self._strongest = Best(self.witnesses[:, 0])

    def note(self, rows: Tensor, points: Tensor, margin: Tensor) -> None:
        """Of points that need not succeed, for `strongest`."""
        if self._strongest:
            self._strongest.update(self.first + rows, margin, points)

    def strongest(self) -> Tensor:
        """Each sample's witness, else the allowed point with the highest margin that was noted."""
        assert self._strongest
        points, inside = self.grid.rounded_inward(self._strongest.tables[0], self.x, torch.full_like(self.level, -1))
        return points.where(per_sample(inside & (self.level == len(self.grid)), points), self.witnesses[:, 0])

    def part(self, start: int, stop: int) -> Self:
        """For these rows, numbered from 0. It writes into this judge's tables, but has flags of its own."""
        part = copy.copy(self)
        vars(part).update({name: table[start:stop] for name, table in vars(self).items() if isinstance(table, Tensor)})
        part.counter, part.first = self.counter.branch(len(part.x)), start
        if (targets := self.goal.target_classes) is not None:
            part.goal = replace(cast(Any, self.goal), target_classes=targets[start:stop])
        return part

    def chances(self, rows: Tensor, levels: Tensor, column: int = 0) -> Tensor:
        """How many more points will be checked. A deterministic model never runs out."""
        return CHANCES - self._submitted[rows, levels, column] * self.model.model.random

    def submit(self, rows: Tensor, points: Tensor, levels: Tensor, columns: Sequence[int] = (0,)) -> Tensor:
        """[B, len(columns)] bool: where a point beats all that was known within its ε."""
        if not self.model.model.random:
            return self.check(rows, points, levels, columns)
        won, at = rows.new_zeros(len(rows), len(columns)).bool(), self.chances(rows, levels, columns[0]).nonzero()[:, 0]
        won[at] = self.check(rows[at], points.to(self.x)[at], levels[at], columns)
        return won

    def check(self, rows: Tensor, points: Tensor, levels: Tensor, columns: Sequence[int] = (0,)) -> Tensor:
        """As `submit`, with no wait for the device: a point that cannot count costs its passes all the same."""
        if not len(rows):
            return rows.new_zeros(0, len(columns), dtype=torch.bool)
        x = self.x[rows]
        points, inside = self.grid.rounded_inward(points.detach().to(x), x, levels)
        self.counter.flag("outside_threat", rows, ~inside & ~points.isnan().flatten(1).any(1))
        points = points.where(per_sample(inside, points), self.grid.norm.identity(x))
        self.note(rows, points, torch.full_like(rows, _UNKNOWN_MARGIN, dtype=torch.float32))
        counts = inside & (self.chances(rows, levels, columns[0]) > 0)
        self.model.passes = 0, 0
        classes = self.labels if self.goal.target_classes is None else self.goal.target_classes
        found = self.goal.evaluate(self.model, self.grid.norm.apply(x, points), classes[rows], [*columns]).to(
            self.values.device
        )
        self.counter.count(*self.model.passes)
        self.counter.flag("nan_output", rows, found.isnan().any(1).to(rows.device) & counts)
        found = found.masked_fill(found.isnan(), 0).where(counts[:, None].to(found.device), -torch.inf)
        was_unbroken = self.level[rows] == len(self.grid)
        won = [self._enter(rows, points, levels, column, found[:, k]) for k, column in enumerate(columns)]
        if self.goal.start is None and self.model.latest is not None:
            top, places = self.model.latest.max(1), rows.to(self.answers.device)
            answers = torch.stack([top.indices.to(top.values), top.values.exp()], 1)
            self.answers[places] = answers.where(won[0].to(places.device)[:, None], self.answers[places])
        for column in columns:
            self._submitted[rows, levels, column] += counts
        is_first = was_unbroken & (self.level[rows] < len(self.grid))
        self.found_at[rows] = self.found_at[rows].masked_fill(is_first, self.counter.passes)
        return torch.stack(won, dim=1)

    def _enter(self, rows: Tensor, points: Tensor, levels: Tensor, column: int, found: Tensor) -> Tensor:
        values, cells = self.values[..., column], (rows.to(found.device), levels.to(found.device))
        won = (found > values[cells[0]].cummax(1).values.gather(1, cells[1][:, None])[:, 0]).to(rows.device)
        values[cells] = values[cells].maximum(found)
        self.witnesses[rows, column] = points.where(per_sample(won, points), self.witnesses[rows, column])
        self.levels[rows, column] = levels.where(won, self.levels[rows, column])
        return won
