"""The relative Mahalanobis distance (Ren et al. 2021): that from the nearest class, less that from all the data."""

import torch
from torch import Tensor

from rsbench.uq.scores.base import Fitted, ScoreInputs
from rsbench.uq.scores.mahalanobis import Mahalanobis, class_means

_RIDGE = 1e-9  # of the mean variance


class RelativeMahalanobis(Mahalanobis):
    """Directions without variance cancel in the difference, so the covariances need no shrinkage."""

    is_signed, is_default, stored_as = True, False, ""

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        overall = ((inputs.features - fitted["mean"]) @ fitted["overall"]).square().sum(1)
        return super().__call__(inputs, fitted) - overall

    def fit(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = features.cpu().double()
        (means, own), mean = class_means(features, labels), features.mean(0)
        ridge = _RIDGE * features.var(0).mean().clamp_min(1e-12)

        def whitening(centred: Tensor) -> Tensor:
            variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
            return axes / (variances.relu() + ridge).sqrt()

        within = whitening(features - own)
        return {"whitening": within, "centres": means @ within, "mean": mean, "overall": whitening(features - mean)}
