"""The points on which a readout is fitted: blends of the samples, and then those to which its own gradient leads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.repair.calls import frozen
from rsbench.attacks.repair.readout import Features, fit_readout
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.repair.steps import Passage, StraightThrough
from rsbench.core.classifier import Classifier
from rsbench.threats.base import Ball, per_sample

_OPENED: tuple[Passage, ...] = ("steps",)
_MOST_CANDIDATES, _PAIRS, _BLENDS = 6, 256, 24
_ROUNDS, _STEPS, _WALKERS = 2, 6, 128


def _candidates(model: Classifier, x: Tensor, draws: Sequence[int]) -> list[int]:
    """The numbers of the distinct `Features` from the last layer on."""
    x, distinct = x.detach().requires_grad_(), list[int]()
    with frozen(model), torch.enable_grad(), StraightThrough(_OPENED), Features(x) as seen:
        model(x, draws)
    for number, values in seen.results.items():
        if not any(torch.equal(values, seen.results[other]) for other in distinct):
            distinct.append(number)
    return distinct[:_MOST_CANDIDATES]


def with_readout(oracle: ModelOracle, threat: Ball) -> Repair | None:
    """``threat`` is that of all the oracle's rows. None if no layer has a gradient."""
    x, generator, model = threat.origin, oracle.generator, oracle.model
    oracle.counter.count(len(x[:2]))
    if not (candidates := _candidates(model, x[:2], oracle.fresh_draws(1))):
        return None

    def some(count: int) -> Tensor:
        return torch.randint(len(x), (count,), generator=generator).to(x.device)

    def answers(points: Tensor) -> tuple[Tensor, ...]:
        oracle.counter.count(len(points))
        points, draws = points.detach().requires_grad_(), oracle.fresh_draws(1)
        with (
            frozen(model),
            torch.enable_grad(),
            StraightThrough(_OPENED),
            Features(points, candidates) as seen,
        ):
            raw = model(points, draws)
        probs = model.log_probs(raw.detach()).exp().float().nan_to_num(0.0)
        return probs, *(seen.results[number].detach() for number in candidates)

    def blends() -> Iterator[tuple[Tensor, ...]]:
        """Each pair's blend moves to where the answer turns, and is asked at a new corner of the ball each time."""
        rows, others = some(_PAIRS), some(_PAIRS)
        share = x.new_full((_PAIRS,), 0.25)
        for step in range(_BLENDS):
            around = replace(threat[rows], origin=x[rows].lerp(x[others], per_sample(share, x)))
            yield (found := oracle.batcher.map(answers, around.random_corner(generator)))
            is_right = found[0].argmax(1) == oracle.labels[rows]
            share = (share + torch.where(is_right, 0.25, -0.25) / (1 + step)).clamp(0, 1)

    def note(_: Tensor, points: Tensor, __: Response) -> None:
        seen.append(oracle.batcher.map(answers, points))

    def fitted() -> Repair:
        probs, *features = map(torch.cat, zip(*seen, strict=True))
        with torch.enable_grad():
            return Repair(passages=_OPENED, readout=fit_readout(dict(zip(candidates, features, strict=True)), probs))

    seen = [*blends()]
    for _ in range(_ROUNDS):
        targets = torch.randint(model.n_classes, (len(x),), generator=generator).to(x.device)
        towards = losses.towards(targets, oracle.labels, model.n_classes)
        rows, steps = some(_WALKERS), cosine(towards, _STEPS)
        projected_ascent(oracle.repaired(fitted()), threat[rows], rows, x[rows], steps, note)
    return fitted()
