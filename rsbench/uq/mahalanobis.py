"""The Mahalanobis score (Lee et al. 2018): how far a sample's features lie from the nearest class."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

MAX_WIDTH = 4096
MAX_SAMPLES = 20_000


@dataclass(frozen=True)
class Gaussians:
    """One for each class, with a shared covariance. Tensors are float64."""

    whitening: Tensor
    """[D, D]: W, such that W·Wᵀ is the precision."""
    centres: Tensor
    """[classes, D], whitened."""

    @cached_property
    def _uploaded(self) -> dict[torch.device, tuple[Tensor, Tensor]]:
        return {}

    def distance(self, features: Tensor) -> Tensor:
        """[B]: the smallest squared distance."""
        if features.device not in self._uploaded:
            self._uploaded[features.device] = self.whitening.to(features), self.centres.to(features)
        whitening, centres = self._uploaded[features.device]
        whitened = features @ whitening
        nearest = torch.cdist(whitened.detach(), centres).argmin(1)
        return (whitened - centres[nearest]).square().sum(1)


def fit_gaussians(features: Tensor, labels: Tensor) -> Gaussians:
    """Dead units make the plain covariance singular, so it is shrunk (Ledoit and Wolf 2004)."""
    from sklearn.covariance import LedoitWolf

    features = features.cpu().double()
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    means = features.new_zeros(len(counts), features.shape[1]).index_add_(0, classes, features) / counts[:, None]
    fitted = LedoitWolf(assume_centered=True, store_precision=False).fit((features - means[classes]).numpy())
    variances, axes = torch.linalg.eigh(torch.from_numpy(fitted.covariance_))
    whitening = axes / variances.clamp_min(torch.finfo(torch.float32).tiny).sqrt()
    return Gaussians(whitening, means @ whitening)
