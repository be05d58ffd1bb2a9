"""``lb-bnn``: a last-layer Laplace approximation of ``cnn``, bridged to a Dirichlet (Hobbhahn et al. 2022).

The last layer's posterior precision is n·(G ⊗ A) + τI, with A = E[φφᵀ] over the features (and a 1 for the
bias) and G = E[diag(p) − ppᵀ]. The all-ones vector is an eigenvector of G, so conditioning the logits to
sum to zero just centres their mean and drops that eigenvector from their covariance.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.compute import Batcher, as_float64, full_precision
from rsbench.data.dataset import Split
from rsbench.models import dirichlet
from rsbench.models.competitor import Blueprint, Competitor, HeadOnBackbone, Options, Role
from rsbench.models.competitors.cnn import CNN

_PRIOR_PRECISIONS = [10 ** (k / 2) for k in range(-4, 13)]


class LaplaceOptions(Options):
    prior_precision: PositiveFloat | None = None
    """τ. By default, the value with the best likelihood on the validation split."""


class LaplaceBridge(HeadOnBackbone):
    """Raw outputs are [B, 2, N]: the logits' mean and variance, conditioned to sum to zero."""

    name = "lb-bnn"
    summary = "Last-layer Laplace approximation of cnn, bridged to a Dirichlet"
    options_type = LaplaceOptions
    feature_basis: Tensor
    class_basis: Tensor
    curvature: Tensor
    prior_precision: Tensor

    def __init__(self, blueprint: Blueprint, options: LaplaceOptions) -> None:
        super().__init__(blueprint, options)
        width, n_classes = self.backbone.width + 1, blueprint.n_classes
        self.register_buffer("feature_basis", torch.zeros(width, width))
        self.register_buffer("class_basis", torch.zeros(n_classes, n_classes - 1))
        self.register_buffer("curvature", torch.zeros(width, n_classes - 1))
        self.register_buffer("prior_precision", torch.ones(()))

    @classmethod
    def parts(cls, options: LaplaceOptions) -> list[Role]:
        return [Role(CNN.name, CNN.name)]

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return self._moments(self.backbone(x))

    def _moments(self, features: Tensor) -> Tensor:
        logits = self.head(features)
        projected = F.pad(features, (0, 1), value=1.0) @ self.feature_basis
        variance = projected.square() @ (self.curvature + self.prior_precision).reciprocal()
        variance = variance @ self.class_basis.square().T
        return torch.stack([logits - logits.mean(1, keepdim=True), variance], dim=1)

    def class_scores(self, raw: Tensor) -> Tensor:
        """log α, where α_k = (1 − 2/N + e^{μ_k}·Σ_l e^{−μ_l}/N²)/Σ_kk."""
        mean, variance = raw.unbind(1)
        n = self.n_classes
        second = mean + (-mean).logsumexp(1, keepdim=True) - 2 * math.log(n)
        return torch.logaddexp(second.new_full((), 1 - 2 / n).log(), second) - variance.log()

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.class_scores(raw).log_softmax(1)

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        log_alpha = self.class_scores(raw)
        # Past e^25 the differential entropy's terms cancel to rounding noise, so it is left out.
        scores = dirichlet.uncertainty_scores(log_alpha.clamp_max(math.log(torch.finfo(raw.dtype).max) / 2).exp())
        return {name: score for name, score in scores.items() if name != "differential_entropy"}

    @torch.no_grad()
    def assemble(self, parts: Sequence[Competitor], train: Split, validation: Split, batcher: Batcher) -> None:
        self.load_state_dict(parts[0].state_dict(), strict=False)
        with full_precision(self.curvature.device):
            self._fit_curvature(self._features(train, batcher))
            features = self._features(validation, batcher)
            chosen = self.options.prior_precision or min(
                _PRIOR_PRECISIONS, key=lambda precision: self._nll(precision, features, validation.labels)
            )
        self.prior_precision.fill_(chosen)

    def _features(self, split: Split, batcher: Batcher) -> Tensor:
        return split.map(self.backbone, self.curvature.device, batcher)

    def _fit_curvature(self, features: Tensor) -> None:
        probs = self.head(features).cpu().double().softmax(1)
        phi = F.pad(features.cpu().double(), (0, 1), value=1.0)
        feature_values, feature_basis = torch.linalg.eigh(phi.T @ phi)  # of n·A
        fisher = torch.diag(probs.mean(0)) - probs.T @ probs / len(probs)
        # G is zero on the all-ones vector and non-negative elsewhere; this shift puts that vector first.
        class_values, class_basis = torch.linalg.eigh(fisher - 1 / self.n_classes)
        self.feature_basis.copy_(feature_basis.float())
        self.class_basis.copy_(class_basis[:, 1:].float())
        self.curvature.copy_(torch.outer(feature_values.relu(), class_values[1:].relu()).float())

    def _nll(self, precision: float, features: Tensor, labels: Tensor) -> float:
        self.prior_precision.fill_(precision)
        raw = as_float64(self._moments(features))
        return float(self.loss(raw, labels.to(raw.device)).mean())
