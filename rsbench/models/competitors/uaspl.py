"""``uaspl``: uncertainty-aware self-paced learning (arXiv 2607.06638), in its variants for tables and for images."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.classifier import decide
from rsbench.models import dirichlet
from rsbench.models.competitor import Blueprint
from rsbench.models.competitors.edl import EvidentialNetwork
from rsbench.models.competitors.self_paced import ROUNDS, PaceOptions, SelfPaced

_IMAGE_KL_WEIGHT = 0.1


class UncertainPaceOptions(PaceOptions):
    variant: Literal["table", "image"] | None = None
    """By default ``table`` for tables, else ``image``."""


class UASPL(SelfPaced, EvidentialNetwork):
    name = "uaspl"
    summary = "Self-paced evidential learning, whose KL and ranking follow the vacuity"
    options_type = UncertainPaceOptions

    def __init__(self, blueprint: Blueprint, options: UncertainPaceOptions) -> None:
        super().__init__(blueprint, options)
        self.for_tables = (options.variant or blueprint.kind) == "table"

    @property
    def activation(self) -> str:
        return "relu" if self.for_tables else "exp"

    def loss(self, raw: Tensor, labels: Tensor, progress: float | Tensor = 1.0) -> Tensor:
        """The squared-error fit plus w·KL, with w = u if the answer is right and 1 − u if not; w carries gradient.

        For images the KL counts a tenth, and −u·min(z_y, 0), with u detached, lifts a negative true output.
        """
        alpha, truth = self.concentration(raw), F.one_hot(labels, self.n_classes).to(raw)
        vacuity = self.n_classes / alpha.sum(1)
        weight = torch.where(decide(alpha) == labels, vacuity, 1 - vacuity)
        fit, kl = dirichlet.fit(alpha, truth, "squared"), dirichlet.kl_to_uniform(truth + (1 - truth) * alpha)
        if self.for_tables:
            return fit + weight * kl
        return fit + _IMAGE_KL_WEIGHT * weight * kl - vacuity.detach() * (raw * truth).sum(1).clamp_max(0)

    def difficulty(self, raw: Tensor, labels: Tensor, round_: int) -> Tensor:
        """For images (1 − r)·loss + r·(1 − u), each scaled to [0, 1], with r = (t + 1)/6."""
        losses = self.loss(raw, labels)
        if self.for_tables:
            return losses
        r = (round_ + 1) / ROUNDS
        return (1 - r) * _min_max(losses) + r * _min_max(1 - self.n_classes / self.concentration(raw).sum(1))


def _min_max(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp_min(torch.finfo(values.dtype).tiny)
