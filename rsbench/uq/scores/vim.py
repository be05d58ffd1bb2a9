"""ViM (Wang et al. 2022): the length of f outside the training features' principal subspace, less log Σ exp z."""

import torch
from torch import Tensor

from rsbench.uq.scores.base import FEATURES, LAST_LAYER, TRAINING_DATA, Fitted, Score, ScoreInputs, logits_of
from rsbench.uq.scores.mahalanobis import why_too_wide


class VirtualLogit(Score):
    """The subspace has half the dimensions, and the length is scaled to the size of the largest logit."""

    needs, is_signed, is_default = {FEATURES, LAST_LAYER, TRAINING_DATA}, True, False

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        outside = ((inputs.features - fitted["origin"]) @ fitted["residual"]).norm(dim=1)
        return fitted["scale"] * outside - logits_of(inputs.features, fitted).logsumexp(1)

    def why_unsupported(self, inputs: ScoreInputs) -> str:
        return why_too_wide(inputs)

    def fit_with(self, features: Tensor, labels: Tensor, last_layer: Fitted) -> dict[str, Tensor]:
        features, origin = features.double(), -torch.linalg.pinv(last_layer["weight"]) @ last_layer["bias"]
        centred, width = features - origin, features.shape[1]
        residual = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, : width - width // 2].contiguous()
        top, outside = logits_of(features, last_layer).amax(1).mean(), (centred @ residual).norm(dim=1).mean()
        # A head whose largest output is negative, as a belief's may be, must not turn the score round.
        return {"origin": origin, "residual": residual, "scale": top.abs() / outside.clamp_min(1e-12)}
