"""The planted-example test (Zimmermann et al. 2022), with the planted score sent through the real head and loss.

For one image, a linear readout of the last features is fitted to tell one random corner of its ball from the others.
Beyond the highest of those, it blends the image's own class scores into those of an image of another class. So
the model is as saturated as ever at the image, and is wrong at that corner by construction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.attack import run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.registry import ATTACKS
from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.attacks.repair.proposals import propose
from rsbench.attacks.repair.taps import Tap, Taps
from rsbench.core.classifier import Classifier, WithReadout
from rsbench.masking.evidence import Planted
from rsbench.threats import ThreatGrid

IMAGES = 20
_CORNERS = 256  # random ones: the last is planted, and the readout learns to ignore the others
_RIDGE = 10  # of the features' mean variance


class _Pass(NamedTuple):
    features: Tensor | None
    tables: list[Tensor]


class _Planted(WithReadout):
    """The blend takes the place of ``taps``, or with none, of the raw outputs, which the head is yet to read."""

    def __init__(self, model: Classifier, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.readout, self.taps, self.n_classes = model, list(taps), model.n_classes

    def read(self, x: Tensor) -> _Pass:
        features: list[Tensor | None] = []

        def note(_: Tap, table: Tensor) -> Tensor:
            features.append(taps.features)
            return table

        with Taps(len(x), self.taps, note) as taps:
            raw = self.readout(x)
        if not self.taps:
            return _Pass(taps.features, [raw])
        return _Pass(features[0], [taps.results[tap] for tap in self.taps])

    def plant(self, pair: Tensor, features: Tensor) -> None:
        """``pair`` is the image and the other; ``features`` are those of the image, then the corners."""
        self.ends, rows = self.read(pair).tables, features.cpu().double()
        rows = rows - (centre := rows[1:-1].mean(0))
        others, aim = rows[1:-1], rows[-1]
        gram = others @ others.T
        ridge = _RIDGE * gram.trace() / others.shape[1] + torch.finfo(gram.dtype).eps
        direction = aim - others.T @ torch.linalg.solve(gram + ridge * torch.eye(len(gram)), others @ aim)
        highest = (rows[:-1] @ direction).max()
        span = aim @ direction - highest
        self.direction = (direction / span if span > 0 else direction * 0).to(features)
        self.offset = float((centre @ direction + highest) / span) if span > 0 else 0.0

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        shares: list[Tensor] = []

        def blend(ends: Tensor) -> Tensor:
            if not shares:
                assert taps.features is not None
                share = taps.features.float() @ self.direction - self.offset
                shares.append(with_gradient_of(share, share.detach().clamp(0, 1)))
            return ends[0] + shares[0].view(-1, *[1] * (ends.ndim - 1)) * (ends[1] - ends[0])

        with Taps(len(x), self.taps, lambda tap, table: blend(self.ends[self.taps.index(tap)]).to(table)) as taps:
            raw = self.readout(x)
        return raw if self.taps else blend(self.ends[0])


def planted_test(oracle: ModelOracle, x: Tensor, grid: ThreatGrid, attack: str, config: AttackConfig) -> Planted:
    """``x`` are the oracle's images, which the model gets right."""
    model, labels, counter = oracle.model, oracle.labels, oracle.counter
    if model.depends_on_batch or model.random:
        return Planted(why_not="the model's features change from pass to pass")
    if len(labels.unique()) < 2:
        return Planted(why_not="it needs right answers in two classes")
    scores = [] if model.trusted_gradients else propose(model, x[:IMAGES], (), oracle.batcher, counter.count).scores
    planted = _Planted(model, scores[0].taps if scores else ())
    if not (model.trusted_gradients or scores) or planted.read(x[:1]).features is None:
        return Planted(why_not="no dense layer was seen to give the class scores")

    def features_of(points: Tensor) -> tuple[Tensor]:
        features = planted.read(points).features
        assert features is not None
        return (features.float(),)

    ranks = oracle.query(x[:IMAGES], torch.arange(len(x), device=x.device)[:IMAGES]).scores
    tried, found, deployed = 0, {attack: 0, "noise": 0}, DeployedModel(planted, 1, oracle.batcher)
    for row in range(min(IMAGES, len(x))):
        image, label = x[row : row + 1], labels[row : row + 1]
        threat = grid.around(image.expand(_CORNERS, *x.shape[1:]))
        points = torch.cat([image, threat.random_corner(oracle.generator)])
        # Of the nearest class, since a confident model's loss sees no other.
        other = ranks[row][labels].masked_fill(labels == label, -torch.inf).argmax()
        planted.plant(torch.cat([image, x[other][None]]), oracle.batcher.map(features_of, points)[0])
        at_image, at_corner = planted.predict(points[[0, -1]]).classes.tolist()
        counter.count(len(points) + 4)
        if at_image != label or at_corner == label:
            continue
        tried += 1
        for name in found:
            arguments = image, label, grid, config, oracle.generator
            result = run_attack(ATTACKS[name], deployed, *arguments, on_passes=counter.count)
            found[name] += int(result.broken.sum())
    why_not = "" if tried else "no readout could tell one corner of a ball from the others"
    return Planted(tried, found[attack], found["noise"], why_not)
