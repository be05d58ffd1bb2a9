"""``edl-prototype``: evidence e_k = g(κ·cos(features, prototype_k)), so that only a feature's direction counts."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.models.competitor import Blueprint
from rsbench.models.competitors.edl import EDL, Activation, EvidentialOptions


class PrototypeOptions(EvidentialOptions):
    activation: Activation = "exp"
    """With the others the evidence stays below κ + 1, and the vacuity high."""
    kappa: PositiveFloat = 10.0


class Prototypes(nn.Module):
    def __init__(self, width: int, n_classes: int, kappa: float) -> None:
        super().__init__()
        self.weight, self.kappa = nn.Parameter(torch.randn(n_classes, width) / width**0.5), kappa

    def forward(self, features: Tensor) -> Tensor:
        return self.kappa * F.linear(F.normalize(features), F.normalize(self.weight))


class PrototypeEDL(EDL):
    name = "edl-prototype"
    summary = "edl, with evidence from the cosine to a learned prototype of each class"
    options_type = PrototypeOptions

    def build_head(self, width: int, blueprint: Blueprint) -> Prototypes:
        return Prototypes(width, blueprint.n_classes, self.options.kappa)
