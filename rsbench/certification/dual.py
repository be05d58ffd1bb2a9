"""Lower bounds with tuned slopes and multipliers for the splits: α- and β-CROWN (Xu et al. 2021; Wang et al. 2021).

Tensors have a column for each of B subproblems. Any slopes and multipliers give a valid bound, so they are tuned in
float32, and the bound is then computed in float64.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rsbench.certification.problem import Problem
from rsbench.core.deadline import Deadline

_RATE, _DECAY, _MULTIPLIER_SHARE = 0.2, 0.93, 0.3


@dataclass(frozen=True)
class Subproblems:
    """All but the first are [U, B] in float32."""

    objective: Tensor
    """[B]: which function each one bounds."""
    low: Tensor
    high: Tensor
    alpha: Tensor
    """Each slope's place among those that are worth trying, from 0 to 1."""
    beta: Tensor
    """Positive, it holds z above ``low``; negative, below ``high``."""

    @classmethod
    def whole(cls, problem: Problem, low: Tensor, high: Tensor, count: int) -> Self:
        """One for each objective, with CROWN's slopes."""
        alpha = torch.zeros_like(low)
        for layer in problem.layers:
            alpha[layer.units] = layer.activation.first_guess(low[layer.units], high[layer.units])
        return cls(torch.arange(count), *(one[:, None].repeat(1, count) for one in (low, high, alpha, 0 * alpha)))

    def __len__(self) -> int:
        return len(self.objective)

    def __getitem__(self, columns: Tensor | slice) -> Self:
        return type(self)(*(part[..., columns] for part in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            *(torch.cat(pair, -1) for pair in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Pass(NamedTuple):
    bound: Tensor
    offsets: Tensor
    """[D, B]: the input at which the relaxation is least."""
    worth: Tensor
    """[U, B]: the coefficient of each unit's output. Its line is the lower one where this is not negative."""
    slope: Tensor
    intercept: Tensor
    touch: Tensor


class Relaxation:
    """Of ``weights`` [size, R]·v + ``constants`` [R], in the precision of the ``problem``."""

    def __init__(self, problem: Problem, weights: Tensor, constants: Tensor, parts: Subproblems) -> None:
        self.problem, dtype = problem, problem.region.low.dtype
        self.weights, self.constants = weights.to(dtype)[:, parts.objective], constants.to(dtype)[parts.objective]
        self.low, self.high = parts.low.to(dtype), parts.high.to(dtype)
        self._slopes = [
            [layer.activation.slopes(self.low[layer.units], self.high[layer.units], below) for below in (True, False)]
            for layer in problem.layers
        ]

    def backward(self, alpha: Tensor, beta: Tensor) -> Pass:
        inputs, weights = self.problem.inputs, self.weights.clone()
        bound = self.constants + (beta * torch.where(beta > 0, self.low, self.high)).sum(0)
        worth, (slope, intercept, touch) = weights[inputs:], weights.new_empty(3, *alpha.shape)
        for layer, sides in zip(self.problem.layers[::-1], self._slopes[::-1], strict=True):
            own, below = layer.units, worth[layer.units] >= 0
            torch.where(below, *(torch.lerp(*side, alpha[own]) for side in sides), out=slope[own])
            touch[own] = layer.activation.touch(slope[own], self.low[own], self.high[own], below)
            torch.addcmul(layer.activation(touch[own]), slope[own], touch[own], value=-1, out=intercept[own])
            of_z = worth[own] * slope[own] - beta[own]
            weights[: inputs + own.start].addmm_(layer.products[1], of_z)
            bound += layer.bias[:, 0] @ of_z - layer.error @ of_z.abs()
        least, offsets = self.problem.region.minimise(weights[:inputs])
        return Pass(bound + least + (worth * intercept).sum(0), offsets, worth, slope, intercept, touch)

    def forward(self, found: Pass) -> Tensor:
        """z [U, B] at the relaxation's least point, from which the bound's gradients follow."""
        inputs, values, z = self.problem.inputs, torch.empty_like(self.weights), torch.empty_like(self.low)
        values[:inputs] = found.offsets
        for layer in self.problem.layers:
            own = layer.units
            z[own] = layer.products[0] @ values[: inputs + own.start] + layer.bias
            torch.addcmul(found.intercept[own], found.slope[own], z[own], out=values[inputs:][own])
        return z


def tuned(
    problem: Problem, weights: Tensor, constants: Tensor, parts: Subproblems, steps: int, deadline: Deadline,
    whole: tuple[Tensor, Tensor] | None = None,
) -> tuple[Subproblems, Pass]:  # fmt: skip
    """With the best slopes and multipliers of Adam's ``steps``. ``whole`` is (low, high) [U] before any split."""
    relaxation = Relaxation(problem.single, weights, constants, parts)
    alpha, beta, best = parts.alpha, parts.beta, torch.full((len(parts),), -torch.inf)
    ascents, rate = (_Adam(), _Adam()), _RATE
    if whole:
        most = torch.where(parts.low > whole[0][:, None], torch.inf, 0)
        least = torch.where(parts.high < whole[1][:, None], -torch.inf, 0)
    for _ in range(steps if problem.layers else 0):
        deadline.check()
        found = relaxation.backward(alpha, beta)
        better, best = found.bound > best, best.fmax(found.bound)
        rate *= _DECAY
        parts = replace(parts, alpha=alpha.where(better, parts.alpha), beta=beta.where(better, parts.beta))
        z = relaxation.forward(found)
        alpha = alpha.add(ascents[0](found.worth * (z - found.touch)), alpha=rate).clamp_(0, 1)
        if whole:
            limit = torch.where((beta > 0) | ((beta == 0) & (z < parts.low)), parts.low, parts.high)
            scale = found.worth.abs().add_(beta.abs())
            beta = beta.addcmul(
                ascents[1](limit - z), scale.add_(scale.mean(0)), value=rate * _MULTIPLIER_SHARE
            ).clamp_(least, most)
    return parts, relaxation.backward(parts.alpha, parts.beta)


def proved_bound(problem: Problem, weights: Tensor, constants: Tensor, parts: Subproblems) -> Tensor:
    return Relaxation(problem, weights, constants, parts).backward(parts.alpha.double(), parts.beta.double()).bound


class _Adam:
    """Its steps from given gradients, which cost a third of what autograd's would."""

    mean: Tensor | None = None

    def __call__(self, gradient: Tensor) -> Tensor:
        if self.mean is None:
            self.mean, self.square = gradient.clone(), gradient.square()
        self.mean.lerp_(gradient, 0.3)
        self.square.lerp_(gradient.square(), 0.1)
        return self.mean * (self.square + 1e-30).rsqrt_()
