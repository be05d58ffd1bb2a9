"""ASH-S (Djurisic et al. 2023): the energy, with the smallest 65% of f set to 0 and the rest scaled up."""

import torch
from torch import Tensor

from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.uq.scores.base import FEATURES, LAST_LAYER, Fitted, Score, ScoreInputs, logits_of

PRUNED = 0.65
_SOFTNESS = 0.1  # of the deviation of a sample's activations


class Shaped(Score):
    """The gradient is that of a soft mask, which shows an attack what is gained by letting an activation in or out."""

    needs, is_signed, is_default = {FEATURES, LAST_LAYER}, True, False

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        features, width = inputs.features, inputs.features.shape[1]
        largest = features.topk(max(1, width - round(width * PRUNED)))
        scale = _SOFTNESS * features.detach().std(1, keepdim=True).clamp_min(1e-12)
        soft = ((features - largest.values[:, -1:]) / scale).sigmoid()
        kept = features * with_gradient_of(soft, torch.zeros_like(features).scatter(1, largest.indices, 1.0))
        sharpened = kept * (features.sum(1, keepdim=True) / kept.sum(1, keepdim=True)).exp()
        return -logits_of(sharpened, fitted).logsumexp(1)
