"""The regression competitors: one hidden layer, as in the usual UCI protocol, on standardised features and targets."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.classifier import Model
from rsbench.models.competitor import Options
from rsbench.regression.heads import NIGHead, RegressionPrediction, gaussian_mixture, positive


class HiddenOptions(Options):
    hidden: int = Field(50, ge=1, le=4096)


class EvidentialOptions(HiddenOptions):
    penalty: NonNegativeFloat = 0.01


class EnsembleOptions(HiddenOptions):
    members: int = Field(5, ge=1, le=100)


class DropoutOptions(HiddenOptions):
    rate: float = Field(0.05, gt=0, lt=1)
    draws: int = Field(100, ge=2, le=1024)


class Regressor(Model):
    """Takes rows [B, F] of features, each with a training range of [0, 1]."""

    summary: ClassVar[str]
    options_type: ClassVar[type[HiddenOptions]] = HiddenOptions
    mean: Tensor
    std: Tensor

    def __init__(self, n_features: int, options: Any) -> None:
        super().__init__()
        self.options, self.members = options, getattr(options, "members", 1)
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("std", torch.ones(n_features))
        self.hidden = nn.Linear(n_features, self.members * options.hidden)

    def features(self, x: Tensor) -> Tensor:
        return self.hidden((x - self.mean) / self.std).relu()

    def predictive(self, raw: Tensor) -> RegressionPrediction:
        raise NotImplementedError

    def training_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError


class Evidential(Regressor):
    summary = "Evidential regression, with a normal-inverse-gamma head"
    options_type = EvidentialOptions

    def __init__(self, n_features: int, options: EvidentialOptions) -> None:
        super().__init__(n_features, options)
        self.head = NIGHead(options.hidden, options.penalty)

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return self.head(self.features(x))

    def predictive(self, raw: Tensor) -> RegressionPrediction:
        return self.head.predictive(raw)

    def training_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return self.head.get_loss(self(x), targets)


class Gaussian(Regressor):
    """Raw outputs are [B, S, 2]: the mean and the variance before its softplus, of S members or draws.

    Members lie side by side in the same tensors, and share no weight.
    """

    summary = "A mean and a variance, trained on the Gaussian likelihood"

    def __init__(self, n_features: int, options: Any) -> None:
        super().__init__(n_features, options)
        bound = options.hidden**-0.5
        self.weight = nn.Parameter(torch.empty(self.members, options.hidden, 2).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(self.members, 2))

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return self._read(self.features(x))

    def _read(self, features: Tensor) -> Tensor:
        return torch.einsum("bmh,mhk->bmk", features.view(len(features), self.members, -1), self.weight) + self.bias

    def predictive(self, raw: Tensor) -> RegressionPrediction:
        return gaussian_mixture(raw[..., 0], positive(raw[..., 1]))

    def training_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        mean, spread = self(x).unbind(2)
        variance = positive(spread)
        return (variance.log() + (targets[:, None] - mean).square() / variance).mean() / 2


class Ensemble(Gaussian):
    summary = "Several gaussian networks from different starts"
    options_type = EnsembleOptions


class Dropout(Gaussian):
    """It predicts with masks that are drawn once, and the attacker knows them."""

    summary = "A gaussian network whose dropout stays on"
    options_type = DropoutOptions
    masks: Tensor

    def __init__(self, n_features: int, options: DropoutOptions) -> None:
        super().__init__(n_features, options)
        self.register_buffer("masks", F.dropout(torch.ones(options.draws, options.hidden), options.rate))

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        if self.training:
            return self._read(F.dropout(self.features(x), self.options.rate))
        return torch.einsum("bh,shk->bsk", self.features(x), self.masks[:, :, None] * self.weight) + self.bias


REGRESSORS: dict[str, type[Regressor]] = {
    "nig": Evidential,
    "gaussian": Gaussian,
    "ensemble": Ensemble,
    "mc-dropout": Dropout,
}
