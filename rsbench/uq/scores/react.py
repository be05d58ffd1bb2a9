"""ReAct (Sun et al. 2021): the energy, with f clipped at the 90th percentile of the training activations."""

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.uq.scores.base import FEATURES, LAST_LAYER, TRAINING_DATA, Fitted, Score, ScoreInputs, logits_of

PERCENTILE = 90
_SOFTNESS = 0.1  # of the activations' deviation


class Rectified(Score):
    """The gradient is that of a rounded clip, so that an activation just above the limit still has one."""

    needs, is_signed, is_default = {FEATURES, LAST_LAYER, TRAINING_DATA}, True, False

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        features, limit, width = inputs.features, fitted["limit"], fitted["width"]
        rounded = width * torch.nn.functional.logsigmoid((features - limit) / width)
        return -logits_of(with_gradient_of(rounded, features.detach().minimum(limit)), fitted).logsumexp(1)

    def fit(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        limit = torch.tensor(np.percentile(features.numpy(), PERCENTILE)).double()
        return {"limit": limit, "width": _SOFTNESS * features.std().double().clamp_min(1e-12)}
