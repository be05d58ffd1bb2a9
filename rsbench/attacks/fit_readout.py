"""The points on which a readout is fitted: blends of the samples, and then those to which its own gradient leads."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks import losses
from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.repair.calls import frozen
from rsbench.attacks.repair.readout import Features, fit_readout
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.repair.steps import StraightThrough
from rsbench.attacks.threats.base import Threat, per_sample

_BLENDS = 1500
_ROUNDS, _STEPS, _WALKERS = 2, 6, 128


def with_readout(oracle: ModelOracle, threat: Threat, repair: Repair, candidates: Sequence[int]) -> Repair:
    """``threat`` is that of all the oracle's rows, and ``candidates`` are numbers of `Features`."""
    x, generator, model = threat.origin, oracle.generator, oracle.model

    def some(count: int) -> Tensor:
        return torch.randint(len(x), (count,), generator=generator).to(x.device)

    def answers(points: Tensor) -> tuple[Tensor, ...]:
        oracle.counter.count(len(points))
        points, draws = points.detach().requires_grad_(), oracle.fresh_draws(1)
        with (
            frozen(model),
            torch.enable_grad(),
            StraightThrough(repair.passages or ()),
            Features(len(points), candidates) as seen,
        ):
            raw = model(points, draws)
        probs = model.log_probs(raw.detach()).exp().float().nan_to_num(0.0)
        return probs, *(seen.results[number].detach() for number in candidates)

    def blends(rows: Tensor) -> tuple[Tensor, ...]:
        share = per_sample(torch.rand(len(rows), generator=generator).to(x) / 2, x)
        return answers(replace(threat[rows], origin=x[rows].lerp(x[some(len(rows))], share)).random_point(generator))

    def note(_: Tensor, points: Tensor, __: Response) -> None:
        seen.append(oracle.batcher.map(answers, points))

    def fitted() -> Repair:
        probs, *features = map(torch.cat, zip(*seen, strict=True))
        with torch.enable_grad():
            return replace(repair, readout=fit_readout(dict(zip(candidates, features, strict=True)), probs))


    seen = [oracle.batcher.map(blends, some(_BLENDS))]
    for _ in range(_ROUNDS):
        rivals = torch.randint(model.n_classes, (len(x),), generator=generator).to(x.device)
        towards = (F.one_hot(rivals, model.n_classes) - F.one_hot(oracle.labels, model.n_classes)).to(x)
        rows, steps = some(_WALKERS), cosine(losses.weighted(towards), _STEPS)
        projected_ascent(oracle.repaired(fitted()), threat[rows], rows, x[rows], steps, note)
    return fitted()
