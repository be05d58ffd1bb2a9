"""Tuned bounds on the hidden units, and branch and bound on their intervals."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rsbench.certification.dual import Pass, Subproblems, proved_bound, tuned
from rsbench.certification.problem import Reduced
from rsbench.core.deadline import Deadline

_FIRST_STEPS, _HIDDEN_STEPS, _STEPS = 30, 12, 8
_BATCH_VALUES, _WAITING_VALUES = 2**19, 2**24
_TIE_BREAK, _RETRIES = 0.05, 20


class Search:
    """Shows that each objective stays above 0. ``refutes`` is given an offset [D] at which one seems not to."""

    def __init__(self, reduced: Reduced, refutes: Callable[[Tensor], bool]) -> None:
        self.problem, self.weights, self.constants = reduced.problem, reduced.weights, reduced.constants
        self.low, self.high = _outward(reduced.low, -1), _outward(reduced.high, 1)
        self.refutes, self.is_refuted = refutes, False
        self.batch = min(512, max(4, _BATCH_VALUES // self.problem.size))

    @property
    def is_over(self) -> bool:
        return self.is_refuted or not len(self.constants)

    @property
    def reduced(self) -> Reduced:
        """The objectives that are still open, and the best bounds so far."""
        return Reduced(self.problem, self.weights, self.constants, self.low.double(), self.high.double())

    def _keep(self, objectives: Tensor | slice) -> None:
        self.weights, self.constants = self.weights[:, objectives], self.constants[objectives]

    def _bound(self, parts: Subproblems, steps: int, deadline: Deadline) -> tuple[Subproblems, Pass, Tensor]:
        """The last is the mask of those that stay open."""
        whole = self.low, self.high
        parts, found = tuned(self.problem, self.weights, self.constants, parts, steps, deadline, whole)
        if (closed := found.bound > 0).any():
            closed[closed.clone()] = proved_bound(self.problem, self.weights, self.constants, parts[closed]) > 0
        values = (self.weights.float()[:, parts.objective] * self.problem.single.run(found.offsets)).sum(0)
        least, place = (values + self.constants[parts.objective]).min(0)
        self.is_refuted = self.is_refuted or bool(least <= 0 and self.refutes(found.offsets[:, place]))
        return parts, found, ~closed

    def tune(self, deadline: Deadline) -> None:
        """Drops the objectives that tuned slopes prove. The others are put in order, the lowest first."""
        parts, bounds = Subproblems.whole(self.problem, self.low, self.high, len(self.constants)), []
        for start in range(0, len(parts), self.batch):
            _, found, is_open = self._bound(parts[start : start + self.batch], _FIRST_STEPS, deadline)
            bounds.append(found.bound.nan_to_num(-1).clamp_max(0).where(is_open, 1))
        ordered, order = torch.cat(bounds).sort()
        self._keep(order[ordered <= 0])

    def tighten(self, deadline: Deadline) -> None:
        for depth, layer in [*enumerate(self.problem.layers)][1:]:
            own, earlier, start = layer.units, self.problem.before(depth), layer.units.start
            unstable = layer.activation.is_unstable(self.low[own], self.high[own]).nonzero()[:, 0]
            for units in filter(len, unstable.split(self.batch // 2)):
                weights, bias = torch.from_numpy(layer.matrix[units.numpy()].toarray()).T, layer.bias[units, 0]
                error = layer.error[units]
                objectives = torch.cat([weights, -weights], 1), torch.cat([bias - error, -bias - error])
                parts = Subproblems.whole(earlier, self.low[:start], self.high[:start], 2 * len(units))
                parts = tuned(earlier, *objectives, parts, _HIDDEN_STEPS, deadline)[0]
                down, up = _outward(proved_bound(earlier, *objectives, parts), -1).chunk(2)
                self.low[start + units] = self.low[start + units].fmax(down)
                self.high[start + units] = self.high[start + units].fmin(-up).maximum(self.low[start + units])

    def branch(self, deadline: Deadline) -> None:
        """Depth first, so that few subproblems wait. Those with no unit left to split get a few more rounds."""
        while self.problem.layers and not self.is_over:
            waiting, steps, retries = [Subproblems.whole(self.problem, self.low, self.high, 1)], _FIRST_STEPS, 0
            while waiting:
                parts = waiting.pop()
                while waiting and len(parts) + len(waiting[-1]) <= self.batch:
                    parts += waiting.pop()
                parts, found, is_open = self._bound(parts, steps, deadline)
                if self.is_refuted or retries > _RETRIES or sum(part.low.numel() for part in waiting) > _WAITING_VALUES:
                    return
                halves, leaves = self._split(parts[is_open], Pass(*(one[..., is_open] for one in found)))
                steps, retries = (_FIRST_STEPS, retries + 1) if len(leaves) else (_STEPS, retries)
                parts = halves + leaves
                waiting += [parts[start : start + self.batch] for start in range(0, len(parts), self.batch)]
            self._keep(slice(1, None))

    def _split(self, parts: Subproblems, found: Pass) -> tuple[Subproblems, Subproblems]:
        """On the unit whose line costs the bound most at the point of the split (De Palma et al. 2022).

        Gives the halves, and the subproblems that cannot be split.
        """
        gain, points = torch.empty_like(parts.low), torch.empty_like(parts.low)
        for layer in self.problem.layers:
            f, own = layer.activation, layer.units
            low, high, worth = parts.low[own], parts.high[own], found.worth[own]
            points[own] = z = f.split(low, high)
            lost = worth * (f(z) - found.slope[own] * z - found.intercept[own])
            width = (worth.abs() + 1e-12) * (f(low) + f.chord(low, high) * (z - low) - f(z)).abs()
            gain[own] = (lost.relu() + _TIE_BREAK * width).where(f.is_unstable(low, high) & (low < z) & (z < high), -1)
        best, units = gain.max(0, keepdim=True)
        at, can_split = points.gather(0, units), best[0] >= 0
        upper = replace(parts, low=parts.low.scatter(0, units, at))[can_split]
        return upper + replace(parts, high=parts.high.scatter(0, units, at))[can_split], parts[~can_split]


def _outward(bound: Tensor, direction: int) -> Tensor:
    """In float32, and no tighter."""
    return torch.nextafter(bound.float(), torch.tensor(direction * torch.inf))
