"""The Mahalanobis score (Lee et al. 2018): how far a sample's features lie from the nearest class."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rsbench.uq.scores.base import FEATURES, TRAINING_DATA, Score, ScoreInputs

MAX_WIDTH = 4096


def why_too_wide(inputs: ScoreInputs) -> str:
    width = inputs.features.shape[1]
    return f"its {width} features are more than the limit of {MAX_WIDTH}" if width > MAX_WIDTH else ""


def class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """(of each class that occurs, of each sample's class)."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    means = features.new_zeros(len(counts), features.shape[1]).index_add_(0, classes, features) / counts[:, None]
    return means, means[classes]


class Mahalanobis(Score):
    """The smallest squared distance from a class's Gaussian. All classes share one covariance."""

    needs, stored_as = {FEATURES, TRAINING_DATA}, "gaussians"

    def __call__(self, inputs: ScoreInputs, fitted: Mapping[str, Tensor]) -> Tensor:
        whitened, centres = inputs.features @ fitted["whitening"], fitted["centres"]
        return (whitened - centres[torch.cdist(whitened.detach(), centres).argmin(1)]).square().sum(1)

    def why_unsupported(self, inputs: ScoreInputs) -> str:
        return why_too_wide(inputs)

    def fit(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """A W [D, D] such that W·Wᵀ is the precision, and the classes' centres after it.

        Dead units make the plain covariance singular, so it is shrunk (Ledoit and Wolf 2004).
        """
        from sklearn.covariance import LedoitWolf

        features = features.cpu().double()
        means, own = class_means(features, labels)
        fitted = LedoitWolf(assume_centered=True, store_precision=False).fit((features - own).numpy())
        variances, axes = torch.linalg.eigh(torch.from_numpy(fitted.covariance_))
        whitening = axes / variances.clamp_min(torch.finfo(torch.float32).tiny).sqrt()
        return {"whitening": whitening, "centres": means @ whitening}
