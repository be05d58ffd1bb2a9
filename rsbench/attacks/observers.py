"""Observers that wrap another, to make a long Square Attack cheaper. Both need one trial of each run in a query."""

import math

import torch
from torch import Tensor

from rsbench.attacks.ascent import Observer
from rsbench.attacks.oracle import Response
from rsbench.threats.base import per_sample

_STRETCHES, _SHORTEST_STRETCH = 16, 30  # of queries, over which a pace is measured
_FEWEST_COMPARED = 32


class BestOfSeveral:
    """Passes on the first query, and then each run's best point of every so many."""

    def __init__(self, observe: Observer, queries: int, every: int) -> None:
        self._observe, self._queries, self._every, self._asked = observe, queries, every, 0
        self._best: tuple[Tensor, Tensor] | None = None

    def __call__(self, runs: Tensor, points: Tensor, response: Response) -> Tensor | None:
        margin = response.margin
        if self._best:
            points = points.where(per_sample(margin >= self._best[1], points), self._best[0])
            margin = margin.fmax(self._best[1])
        self._asked += 1
        is_due = (self._asked - 1) % self._every == 0 or self._asked == self._queries
        self._best = None if is_due else (points, margin)
        return self._observe(runs, points, response._replace(margin=margin)) if is_due else None


class GivingUp:
    """A run leaves once it could not succeed even at the pace of the run that has lately gained most.

    Random search gains about as the logarithm of its queries, so that pace is taken to fall as 1/queries.
    It is called once in ``every`` queries.
    """

    def __init__(self, observe: Observer, queries: int, every: int = 1) -> None:
        self._observe, self._calls, self._called = observe, math.ceil(queries / every), 0
        self._stretch = math.ceil(max(_SHORTEST_STRETCH, queries // _STRETCHES) / every)

    def __call__(self, runs: Tensor, points: Tensor, response: Response) -> Tensor | None:
        left, margin = self._observe(runs, points, response), response.margin
        if not self._called:
            self._best, self._earlier, self._fastest = margin, margin, margin.new_zeros(())
        self._best, self._called = self._best.fmax(margin), self._called + 1
        is_due = self._called % self._stretch == 0
        if is_due or left is not None:
            gains = (self._best - self._earlier).nan_to_num(torch.inf, torch.inf)
            self._fastest = self._fastest.maximum(gains.amax())
        if is_due:
            if self._called < self._calls and self._fastest > 0 and len(runs) >= _FEWEST_COMPARED:
                stretches = self._called / self._stretch * math.log(self._calls / self._called)
                hopeful = self._best + self._fastest * stretches >= 0
                left = hopeful.nonzero()[:, 0] if left is None else left[hopeful[left]]
            self._earlier, self._fastest = self._best, margin.new_zeros(())
        if left is not None:
            self._best, self._earlier = self._best[left], self._earlier[left]
        return left
