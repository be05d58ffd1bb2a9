"""Local search among a table's possible rows, where whole numbers, categories and rules leave gradients a poor guide.

For each target class, it first tries every single change, and all the helpful ones together, until none helps. That
is exact for a linear model in L∞. It then makes random changes of several cells at once, from several starts.
Some of the new values are those that served other samples best, since a tree's narrow interval is hard to hit and is
the same for all. Later starts go to the samples that have come nearest to breaking.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks.adaptive.state import MAX_TARGETS
from rsbench.attacks.context import AttackContext
from rsbench.attacks.swaps import AT_ONCE, every_swap
from rsbench.core import noise
from rsbench.core.compute import Batcher, constants

_SINGLE_ROUNDS = 4  # and one for each swap
_ROUNDS_OF_A_START = 16
_OF_RUNS = ("pairs", "rows", "targets", "x", "low", "high", "points", "values")
_FEWEST, _LEAST_SHARE = 4, 1 / 8  # of the runs, which get the later starts
_BLACK_BOX_BATCH = 4096  # a call of a pipeline takes about as long as so many rows


def search_possible_rows(context: AttackContext, queries: int) -> None:
    """Down the grid, each sample at the largest ε that has not broken it."""
    if context.oracle.model.is_black_box and context.oracle.batcher.stretches:
        context = replace(context, oracle=replace(context.oracle, batcher=Batcher(_BLACK_BOX_BATCH)))
    for level in reversed(range(len(context.grid))):
        if len(rows := (context.judge.level == level + 1).nonzero()[:, 0]):
            search = _Search(context, rows, level)
            search.change_single_cells()
            search.change_at_random(math.ceil(queries / AT_ONCE / search.n_targets))
            context.flush(final=True)


class _Search:
    """A *run* is a sample and a target class. Its point is held flat, and trials are [M, runs, F]."""

    def __init__(self, context: AttackContext, rows: Tensor, level: int) -> None:
        self.context, self.level, self.categories = context, level, context.grid.domain.swappable
        self.draws = context.oracle.fresh_draws()
        if context.goal.target_classes is None:
            scores = context.oracle.query(context.x[rows], rows).scores.to(rows.device)
            scores = scores.scatter(1, context.labels[rows, None], -torch.inf)
            targets = scores.topk(min(MAX_TARGETS, scores.shape[1] - 1)).indices.T
        else:
            targets = context.goal.target_classes[None, rows]
        self.n_targets, self.rows, self.targets = len(targets), rows.repeat(len(targets)), targets.flatten()
        self.x = context.judge.x[self.rows].flatten(1)
        threat = context.grid.around(context.judge.x[self.rows], level)
        reach = math.inf if threat.is_count else threat.radius
        self.low, self.high = ((threat.origin + way * reach).clamp(*threat.limits).flatten(1) for way in (-1, 1))
        self.movable = (self.low < self.high).any(0).nonzero()[:, 0]
        self.points, self.values = self.x.clone(), self.x.new_full((len(self.x),), -torch.inf)
        self.pairs, self.highest = torch.arange(len(self.x), device=rows.device), self.values.clone()
        """Each run's pair of a sample and a target, and each pair's highest value."""
        self.best = self.x.clone()
        """Each pair's point of that value."""
        self._first = {name: getattr(self, name).clone() for name in _OF_RUNS}

    def _uniform(self, *shape: int) -> Tensor:
        return noise.uniform(shape, self.context.generator, self.x.device)

    def _try(self, trials: Tensor) -> Tensor:
        """[M, runs]: the target's lead at each trial. A run moves to its best one, unless that is worse."""
        context, domain, rows = self.context, self.context.grid.domain, self.rows.repeat(len(trials))
        x = context.judge.x[rows]
        points = trials.reshape(x.shape)
        numbers = context.grid.around(x, self.level).project(domain.with_categories_of(x, points))
        points = domain.project(x, domain.with_categories_of(points, numbers))
        response = context.oracle.query(points, rows, draws=self.draws)
        pairs = torch.stack([self.targets.repeat(len(trials)), context.labels[rows]], 1)
        target, truth = response.scores.to(x).gather(1, pairs).T
        values = (target - truth).nan_to_num(-torch.inf).view(len(trials), -1)
        runs, (top, leader) = torch.arange(len(self.rows), device=x.device), values.max(0)
        moves = top >= self.values
        self.points[moves], self.values[moves] = points.view(trials.shape)[leader, runs][moves], top[moves]
        self.highest.scatter_reduce_(0, self.pairs, top, "amax")
        is_best = top >= self.highest[self.pairs]
        self.best[self.pairs[is_best]] = self.points[is_best]
        strongest = response.margin.view(len(trials), -1).argmax(0) * len(runs) + runs
        context.offer(self.rows, points[strongest], torch.full_like(runs, self.level), response.margin[strongest])
        return values

    def _has_runs(self) -> bool:
        """Drops those whose sample is broken."""
        left = self.context.judge.level[self.rows] > self.level
        for name in _OF_RUNS:
            setattr(self, name, getattr(self, name)[left])
        return bool(len(self.rows))

    def _with_states(self, trials: Tensor, states: Tensor) -> Tensor:
        """Where these are too many swaps, one of the earlier ones is taken back."""
        assert self.categories
        own = self.categories.states(self.x)
        is_earlier = (states != own) & (states == self.categories.states(self.points))
        lots = (self._uniform(*states.shape) + 1) * is_earlier
        is_over = (states != own).sum(2, keepdim=True) > self.categories.swaps
        states = own.where(is_over & is_earlier & (lots == lots.amax(2, keepdim=True)), states)
        return self.categories.with_states(trials.flatten(0, 1), states.flatten(0, 1)).view(trials.shape)

    def _single_changes(self, base: Tensor) -> Iterator[Tensor]:
        features = torch.arange(base.shape[1], device=base.device)
        for edge in (self.low, self.high):
            for places in self.movable.split(AT_ONCE) if len(self.movable) else ():
                yield edge.where(features == places[:, None, None], base)

    def change_single_cells(self) -> None:
        self._try(self.points[None])
        for _ in range(_SINGLE_ROUNDS + (self.categories.swaps if self.categories else 0)):
            if not self._has_runs():
                return
            base, before = self.points.clone(), self.values.clone()
            together, gains = base.clone(), torch.zeros_like(base)
            for trials in self._single_changes(base):
                gain, leader = ((self._try(trials) - before)[..., None] * (trials != base)).nan_to_num(0.0).max(0)
                together, gains = trials.gather(0, leader[None])[0].where(gain > gains, together), gains.maximum(gain)
            self._try(together[None])
            if self.categories:
                for states in every_swap(self.categories, self.categories.states(self.points)):
                    self._try(self._with_states(self.points.expand(len(states), -1, -1), states))
            if not (self.values > before).any():
                return

    def change_at_random(self, rounds: int) -> None:
        for number in range(1, rounds + 1):
            is_start = number % _ROUNDS_OF_A_START == 0
            if is_start:
                self._start_again(max(_LEAST_SHARE, 0.5 ** (number // _ROUNDS_OF_A_START - 1)))
            if not self._has_runs():
                continue
            shape = AT_ONCE, *self.x.shape
            # Half of the new values lie at an edge of their range. Where that is long, the others are spread over it.
            drawn = self.low.lerp(self.high, (2 * self._uniform(*shape) - 0.5).clamp(0, 1))
            donors = (self._uniform(*shape) * len(self.best)).long().clamp_max(len(self.best) - 1)
            copied, lots = self.best.gather(0, donors.flatten(0, 1)).view(shape), self._uniform(*shape)
            drawn = copied.where((lots > 0.5) & (self.low < copied) & (copied < self.high), drawn)
            drawn = drawn.where(lots > 0.1, self.x)
            shares = 1 if is_start else max(1, len(self.movable)) ** -self._uniform(*shape[:2], 1)
            is_drawn = (self._uniform(*shape) < shares) & (self.low < self.high)
            self._try(self._with_random_swap(drawn.where(is_drawn, self.points), 1 if is_start else 0.3))

    def _start_again(self, share: float) -> None:
        """As many runs as there are unbroken pairs, all on the nearest ``share`` of them."""
        pairs = self._first["pairs"][self.context.judge.level[self._first["rows"]] > self.level]
        nearest = pairs[self.highest[pairs].argsort(descending=True)][: max(_FEWEST, math.ceil(share * len(pairs)))]
        chosen = nearest.repeat(math.ceil(1 / share))[: max(len(pairs), _FEWEST**2)]
        for name, table in self._first.items():
            setattr(self, name, table[chosen])

    def _with_random_swap(self, trials: Tensor, share: float) -> Tensor:
        if not self.categories:
            return trials
        choices, lots = (
            constants(self.categories.choices, torch.long, trials.device),
            self._uniform(2, *trials.shape[:2]),
        )
        group, value = choices[(lots[0] * len(choices)).long().clamp_max(len(choices) - 1)].split(1, dim=2)
        is_swapped = (torch.arange(len(self.categories.groups), device=trials.device) == group) & (
            lots[1, ..., None] < share
        )
        return self._with_states(trials, value.where(is_swapped, self.categories.states(self.points)))
