"""``epinet``: an epistemic neural network (Osband et al. 2023).

For an index z ~ N(0, I), the logits are μ(φ) + [g(φ, z) + s·g₀(φ, z)]·z, where φ are the features, g is a small
network with an [N, D] output, and g₀ is another that is never trained.
"""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from rsbench.core.classifier import SampledClassifier
from rsbench.core.noise import Draws
from rsbench.models.competitor import Blueprint, HeadOnBackbone, Options

_TRAINING_INDICES = 8


class EpinetOptions(Options):
    index_size: int = Field(8, ge=1, le=1024)
    hidden: int = Field(50, ge=1, le=4096)
    prior_scale: NonNegativeFloat = 1.0


class Epinet(HeadOnBackbone, SampledClassifier):
    name = "epinet"
    summary = "Epistemic network: a cnn plus a small network of a random index; a random model"
    options_type = EpinetOptions
    random = True

    def __init__(self, blueprint: Blueprint, options: EpinetOptions) -> None:
        super().__init__(blueprint, options)
        inputs, outputs = self.backbone.width + options.index_size, self.n_classes * options.index_size
        self.learned, self.prior = (
            nn.Sequential(nn.Linear(inputs, options.hidden), nn.ReLU(), nn.Linear(options.hidden, outputs))
            for _ in range(2)
        )
        self.prior.requires_grad_(False)
        self._draws = Draws(is_normal=True)

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        features, size = self.backbone(x), self.options.index_size
        if draws:
            z = torch.stack([self._draws(seed, [(size,)], x.device)[0] for seed in draws])
        else:
            z = torch.randn(_TRAINING_INDICES, size)
        z = z.to(features)
        # Only training stops the gradient here. An attack must get all of it.
        seen = features.detach() if self.training else features
        joined = torch.cat([seen[:, None].expand(-1, len(z), -1), z.expand(len(x), -1, -1)], dim=2)
        matrices = self.learned(joined) + self.options.prior_scale * self.prior(joined)
        return self.head(features)[:, None] + (matrices.unflatten(2, (self.n_classes, size)) * z[:, None]).sum(3)
