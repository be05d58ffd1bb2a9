"""The search for each sample's smallest example, by proximal steps on margin − λ·size (Matyasko and Chau 2021).

λ rises while the answer is wrong, and falls while it is right. From a tiny λ a run first goes far past the boundary,
and then takes back what it does not need. That finds a few strong changes to which no gradient in the ball points.
One run serves every ε of the grid.
"""

import math

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.adaptive import phases
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.adaptive.tuning import tuning_of
from rsbench.attacks.ascent import cosine
from rsbench.attacks.best import Best
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.soft_relu import narrowing
from rsbench.core.compute import constants
from rsbench.threats.base import per_sample, unit_peak

_LAST_STEP = 0.01
_RISE = 45.0  # of log λ in a whole run, if it kept its first rate; that rate falls to a tenth
_MOMENTUM, _MEMORY, _FLOOR = 0.6, 0.99, 1e-7  # Adam's
_WAVES = (0.2, 0.2, 0.6)
_SMALLEST_BATCH = 16
_POLISH = 0.15  # of a run's length
_SOFTNESS = 0.3  # of the ReLUs, which narrow throughout a run
_JUDGED_EVERY = 10  # steps
_UNTARGETED = 2  # runs
_BATCHES, _BATCH_SHARE = (32, 128), 0.6


class MinimumNorm:
    def __init__(self, state: SearchState, runs: int, steps: int) -> None:
        self.state, self.context, self.tuning = state, state.context, tuning_of(state.context.grid.norm)
        self.runs = runs + (self.tuning.cycles - 1) * max(0, runs - _UNTARGETED)
        self.steps = math.ceil(steps * self.tuning.run_length)
        self.smallest = Best(self.context.x)
        """Its values are the sizes, negated."""
        self._batch = min(max(round(_BATCH_SHARE * len(self.context.x)), _BATCHES[0]), _BATCHES[1])
        """How many runs share a batch, at the least. It follows the shard, so that every device gives one result."""
        self._done = torch.zeros(self.runs, len(state.level), dtype=torch.bool, device=state.level.device)
        self._targets = self.context.labels.new_zeros(state.promising_targets().shape)

    def search(self, rows: Tensor) -> None:
        """Two runs for each batch of survivors, while any comes near its ε. Those that do get one for each target.

        Each further cycle ranks the targets anew. Cycles alternate between exact and soft ReLUs, and end with soft.
        """
        state, rows = self.state, self.state.unbroken(rows)
        if not (self.tuning.min_norm_cutoff and self.runs and len(rows)):
            return
        self._refine(rows)
        new = rows[~self._done[0, rows]]
        self._targets[:, new], begin = state.promising_targets()[:, new], 0
        for share in _WAVES:
            group = new[begin : (begin := begin + max(_SMALLEST_BATCH, math.ceil(share * len(new))))]
            self._run(range(min(_UNTARGETED, self.runs)), group)
            if not self._is_near(group).any():
                break
        number, end = _UNTARGETED, min(self.runs, _UNTARGETED + len(self._targets) * len(self.tuning.starts))
        last_cycle = (end - 1 - _UNTARGETED) // len(self._targets)
        while number < end and len(near := state.unbroken(rows[self._is_near(rows)])):
            cycle, rank = divmod(number - _UNTARGETED, len(self._targets))
            if cycle and not rank:
                self._targets[:, near] = state.promising_targets()[:, near]
            count = min(end - number, len(self._targets) - rank, math.ceil(self._batch / len(near)))
            is_exact = (last_cycle - cycle) % 2 == 1
            self._run(range(number, number := number + count), near, cycle, 0.0 if is_exact else _SOFTNESS)

    def _is_near(self, rows: Tensor) -> Tensor:
        threat = self.context.threat(rows, self.state.level[rows])
        return -self.smallest.values[rows] < self.tuning.min_norm_cutoff * threat.radius.flatten()

    def _run(self, numbers: range, rows: Tensor, cycle: int = 0, softness: float = _SOFTNESS) -> None:
        """These runs of each row, side by side, unless it has had them."""
        state, before = self.state, self.smallest.values[rows]
        runs, places = (~self._done[numbers.start : numbers.stop, rows] & state.is_unbroken(rows)).nonzero().T
        if not len(runs):
            return
        self._done[numbers.start : numbers.stop, rows] = True
        runs, own, starts = runs + numbers.start, rows[places], self.tuning.starts
        loss: losses.Loss = MISCLASSIFICATION.loss
        if numbers.start:
            ranks = (runs - _UNTARGETED) % len(self._targets)
            loss = losses.towards(self._targets[ranks, own], self.context.labels[own], state.margins.shape[1])
            runs = _UNTARGETED + ranks + cycle
        chosen = constants(starts, self.context.x.dtype, rows.device)[runs % len(starts)]
        self._descend(own, loss, chosen, softness)
        self._refine(rows[self.smallest.values[rows] > before])

    def _refine(self, rows: Tensor) -> None:
        """The smallest example so far, cut to the ball, starts a short ascent."""
        rows = rows[self.state.is_unbroken(rows) & self._is_near(rows)]
        phases.refine(self.state, rows, math.ceil(_POLISH * self.steps), self.smallest.tables[0][rows])

    def _descend(self, rows: Tensor, loss: losses.Loss, starts: Tensor, softness: float) -> None:
        """``starts`` [B, 3] are each run's of `Ball.starts`."""
        context, grid, oracle = self.context, self.context.grid, self.context.oracle.of(rows)
        threat, runs = context.threat(rows, self.state.level[rows]), torch.arange(len(rows), device=rows.device)
        offsets, mean, square = (torch.zeros_like(threat.origin) for _ in range(3))
        weights, first, l1_share = (per_sample(part.contiguous(), offsets) for part in starts.T)
        shares = [start[2] for start in self.tuning.starts]
        for step, (own, size) in enumerate(narrowing(cosine(loss, self.steps), softness, 1.0)):
            points = (threat.origin + offsets).clamp_(*threat.limits)
            offsets, response = points - threat.origin, oracle.query(points, runs, own)
            sizes, wrong, progress = threat.distance(offsets), response.margin >= 0, step / self.steps
            self.smallest.update(rows, (-sizes).where(wrong, -torch.inf), points)
            if not oracle.model.random:  # whose few chances would go to points on the boundary
                levels = grid.levels_of(sizes)
                margin = response.margin.where(wrong & (levels < len(grid)), -torch.inf)
                context.hold(rows, points, levels.clamp_max(len(grid) - 1), margin)

            gradient = unit_peak(response.gradient)
            mean, square = mean.lerp_(gradient, 1 - _MOMENTUM), square.lerp_(gradient.square_(), 1 - _MEMORY)
            rates = (square / (1 - _MEMORY ** (step + 1))).sqrt_().add_(_FLOOR).reciprocal_()
            rates *= (size * (first - _LAST_STEP) + _LAST_STEP) * threat.span
            weights = weights * (per_sample(wrong * 2.0 - 1, points) * _RISE / self.steps * (1 - 0.9 * progress)).exp()
            moved, pull = offsets.addcmul(rates, mean, value=1 / (1 - _MOMENTUM ** (step + 1))), rates * weights
            kinds = [threat.shrunk(moved, pull, offsets, is_l1) for is_l1 in sorted({progress < one for one in shares})]
            offsets = kinds[0] if len(kinds) == 1 else kinds[1].where(progress < l1_share, kinds[0])
            if step % _JUDGED_EVERY == _JUDGED_EVERY - 1:
                context.flush()
                if len(left := (context.judge.level[rows] > 0).nonzero()[:, 0]) < len(rows):
                    threat, parts = threat[left], (rows, runs, offsets, mean, square, weights, first, l1_share)
                    rows, runs, offsets, mean, square, weights, first, l1_share = (one[left] for one in parts)
                if not len(rows):
                    break
        context.flush()
