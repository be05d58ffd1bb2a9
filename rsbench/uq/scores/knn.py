"""The distance from f/‖f‖ to its 50th nearest normalised training feature (Sun et al. 2022)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.calls import with_gradient_of
from rsbench.uq.scores.base import FEATURES, TRAINING_DATA, Fitted, Score, ScoreInputs

NEIGHBOUR = 50
_AT_ONCE = 2**23  # similarities


class NearestNeighbours(Score):
    """The 50th neighbour changes at every step of an attack, so the gradient is that of the mean of the nearest."""

    needs, is_default, most_fitted = {FEATURES, TRAINING_DATA}, False, 50_000

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        bank, units = fitted["bank"], F.normalize(inputs.features)
        parts = units.detach().to(bank).split(max(1, _AT_ONCE // len(bank)))
        offsets = fitted["offsets"]
        nearest = torch.cat(
            [torch.addmm(offsets, part, bank.T).topk(min(NEIGHBOUR, len(bank))).indices for part in parts]
        )
        distance = (units - bank[nearest[:, -1]]).norm(dim=1)
        if not units.requires_grad:
            return distance
        return with_gradient_of((units[:, None] - bank[nearest]).norm(dim=2).mean(1), distance.detach())

    def fit(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The offsets turn products into distances. They differ only where a feature vector is 0."""
        bank = F.normalize(features.float())
        return {"bank": bank, "offsets": bank.norm(dim=1).square() / -2}
