"""The search for each sample's smallest example, by proximal steps on margin − λ·size (Matyasko and Chau 2021).

λ rises while the answer is wrong, and falls while it is right. From a tiny λ a run first goes far past the boundary,
and then takes back what it does not need. That finds a few strong changes to which no gradient in the ball points.
One run serves every ε of the grid.
"""

import math
from itertools import product

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.ascent import cosine
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.threats.base import per_sample, unit_peak

_LAST_STEP = 0.01
_RISE = 45.0  # of log λ in a whole run, if it kept its first rate; that rate falls to a tenth
_MOMENTUM, _MEMORY, _FLOOR = 0.6, 0.99, 1e-7  # Adam's
_WAVES = (0.2, 0.2, 0.6)
_SMALLEST_WAVE = 16
_POLISH = 0.15  # of a run's length


class MinimumNorm:
    def __init__(self, state: SearchState, runs: int, steps: int) -> None:
        self.state, self.context, self.runs, self.steps = state, state.context, runs, steps
        self.sizes, self.points = self.context.x.new_full((len(state.level),), torch.inf), self.context.x.clone()
        self._done = torch.zeros(runs, len(state.level), dtype=torch.bool, device=state.level.device)
        self._starts = self.context.grid.norm.starts
        self._rivals = self.context.labels.new_zeros(state.promising_rivals().shape)

    def search(self, rows: Tensor) -> None:
        """Two runs for each wave of survivors, while any comes near its ε. Those that do get one for each rival."""
        state, rows = self.state, self.state.unbroken(rows)
        if not (self.context.grid.norm.near and self.runs and len(rows)):
            return
        self._refine(rows)
        new = rows[~self._done[0, rows]]
        self._rivals[:, new], begin = state.promising_rivals()[:, new], 0
        for share in _WAVES:
            wave = new[begin : (begin := begin + max(_SMALLEST_WAVE, math.ceil(share * len(new))))]
            for number in range(min(2, self.runs)):
                self._run(number, wave, MISCLASSIFICATION.loss, number)
            if not self._is_near(wave).any():
                break
        pairs = product(range(len(self._starts)), enumerate(self._rivals, start=2))
        for number, (lap, (rank, rivals)) in zip(range(2, self.runs), pairs, strict=False):
            towards = losses.towards(rivals, self.context.labels, state.margins.shape[1])
            self._run(number, rows[self._is_near(rows)], towards, rank + lap)

    def _is_near(self, rows: Tensor) -> Tensor:
        threat = self.context.threat(rows, self.state.level[rows])
        return self.sizes[rows] < threat.near * threat.radius.flatten()

    def _run(self, number: int, rows: Tensor, loss: losses.Loss, start: int) -> None:
        state = self.state
        rows = rows[state.is_unbroken(rows) & ~self._done[number, rows]]
        self._done[number, rows], before = True, self.sizes[rows]
        if len(rows):
            self._descend(rows, loss, *self._starts[start % len(self._starts)])
            self._refine(rows[self.sizes[rows] < before])

    def _refine(self, rows: Tensor) -> None:
        """The smallest example so far, cut to the ball, starts a short ascent."""
        rows = rows[self.state.is_unbroken(rows) & self._is_near(rows)]
        phases.refine(self.state, rows, math.ceil(_POLISH * self.steps), self.points[rows])

    def _descend(self, rows: Tensor, loss: losses.Loss, weight: float, first: float, l1_share: float) -> None:
        context, grid = self.context, self.context.grid
        threat = context.threat(rows, self.state.level[rows])
        offsets, mean, square = (torch.zeros_like(threat.origin) for _ in range(3))
        weights = torch.full_like(threat.radius, weight)
        for step, (_, size) in enumerate(cosine(loss, self.steps, first - _LAST_STEP)):
            points = (threat.origin + offsets).clamp(*threat.limits)
            offsets, response = points - threat.origin, context.oracle.query(points, rows, loss)
            sizes, wrong, progress = threat.distance(offsets), response.margin >= 0, step / self.steps
            smaller = wrong & (sizes < self.sizes[rows])
            self.sizes[rows] = sizes.where(smaller, self.sizes[rows])
            self.points[rows] = points.where(per_sample(smaller, points), self.points[rows])
            if not context.oracle.model.random:  # whose few chances would go to points on the boundary
                is_new = (levels := grid.levels_of(sizes)) < context.judge.level[rows]
                context.offer(rows, points, levels, response.margin.where(is_new, -torch.inf))

            gradient = unit_peak(response.gradient)
            mean, square = gradient.lerp(mean, _MOMENTUM), gradient.square().lerp(square, _MEMORY)
            rates = (size + _LAST_STEP) * threat.span / ((square / (1 - _MEMORY ** (step + 1))).sqrt() + _FLOOR)
            weights = weights * (per_sample(wrong * 2.0 - 1, points) * _RISE / self.steps * (1 - 0.9 * progress)).exp()
            moved = offsets + rates * mean / (1 - _MOMENTUM ** (step + 1))
            offsets = threat.shrunk(moved, rates * weights, offsets, progress < l1_share)
            if not (left := context.judge.level[rows] > 0).all():
                rows, offsets, mean, square, weights = (part[left] for part in (rows, offsets, mean, square, weights))
                threat = threat[left]
                if not len(rows):
                    break
        context.flush()
