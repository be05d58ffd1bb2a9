"""``bnn``: mean-field variational weights, trained on the ELBO by local reparameterisation (Kingma et al. 2015)."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.classifier import SampledClassifier
from rsbench.core.course import Batch
from rsbench.core.noise import Draws
from rsbench.models.competitor import Blueprint, HeadOnBackbone, Options

_KEPT_DRAWS = 4


class VariationalOptions(Options):
    layers: Literal["all", "head"] = "all"
    """Which convolutions and dense layers are variational."""
    prior_std: PositiveFloat = 0.1
    initial_std: PositiveFloat = 0.01
    kl_weight: NonNegativeFloat = 0.1
    """1 is the plain ELBO; less tempers the posterior, as is usual for networks with more weights than data."""


class Variational(nn.Module):
    """A convolution or dense layer with a Gaussian for each weight. Its bias stays a point estimate."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, initial_std: float) -> None:
        super().__init__()
        self.mean = layer
        self.log_std = nn.Parameter(torch.full_like(layer.weight, math.log(initial_std)))
        self.drawn: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """The weights of the current draw. Some networks read a layer's weights instead of calling it."""
        if self.drawn is not None:
            return self.drawn
        return torch.addcmul(self.mean.weight, self.log_std.exp(), torch.randn_like(self.log_std))

    @property
    def bias(self) -> Tensor | None:
        return self.mean.bias

    def forward(self, x: Tensor) -> Tensor:
        if self.drawn is not None:
            return self._apply_weights(x, self.weight, self.bias)
        mean = self.mean(x)
        with torch.autocast(x.device.type, enabled=False):  # variances underflow in half precision
            variance = self._apply_weights(x.float().square(), (2 * self.log_std).exp(), None)
        return torch.addcmul(mean, (variance.relu() + 1e-12).sqrt(), torch.randn_like(variance))

    def _apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(self.mean, nn.Conv2d):
            return self.mean._conv_forward(x, weight, bias)
        return F.linear(x, weight, bias)

    def kl(self, prior_std: float) -> Tensor:
        """KL[N(μ, σ²) ‖ N(0, prior_std²)], summed over the weights."""
        spread = (2 * self.log_std).exp().sum() + self.mean.weight.square().sum()
        constant = self.log_std.numel() * (math.log(prior_std) - 0.5)
        return spread / (2 * prior_std**2) - self.log_std.sum() + constant


def _make_variational(module: nn.Module, initial_std: float) -> None:
    for name, child in module.named_children():
        # Subclasses have a forward pass of their own, which the wrapper would lose.
        if type(child) is nn.Conv2d or type(child) is nn.Linear:
            setattr(module, name, Variational(child, initial_std))
        else:
            _make_variational(child, initial_std)


class BNN(HeadOnBackbone, SampledClassifier):
    """Each draw is one set of weights for the whole batch, so no sample's answer depends on the others."""

    name = "bnn"
    summary = "Mean-field variational weights; a random model"
    options_type = VariationalOptions
    random = True

    def __init__(self, blueprint: Blueprint, options: VariationalOptions) -> None:
        super().__init__(blueprint, options)
        if options.layers == "all":
            _make_variational(self.backbone.learned, options.initial_std)
        self.layers = [module for module in self.modules() if isinstance(module, Variational)]
        self._draws = Draws(is_normal=True)
        self._last: tuple[tuple[object, ...], list[list[Tensor]]] = (), []

    def build_head(self, width: int, blueprint: Blueprint) -> Variational:
        return Variational(nn.Linear(width, blueprint.n_classes), self.options.initial_std)

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        if not draws:
            return self.head(self.backbone(x))[:, None]
        x = self.backbone.frozen_part(x)
        shared = self.backbone(x) if self.options.layers == "head" else None
        logits = []
        try:
            for weights in self._weights(draws, x.device):
                for layer, drawn in zip(self.layers, weights, strict=True):
                    layer.drawn = drawn
                logits.append(self.head(self.backbone(x) if shared is None else shared))
        finally:
            for layer in self.layers:
                layer.drawn = None
        return torch.stack(logits, dim=1)

    def _weights(self, draws: Sequence[int], device: torch.device) -> Iterable[list[Tensor]]:
        """Of each draw and layer. An attack's last few are kept, since it asks for them batch after batch."""
        parts = [*self.parameters()]
        is_learning = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
        key = (*draws, *((part.data_ptr(), part._version) for part in parts))
        if key == self._last[0] and not is_learning:
            return self._last[1]
        means, stds = [layer.mean.weight for layer in self.layers], [layer.log_std.exp() for layer in self.layers]
        noises = (self._draws(seed, [std.shape for std in stds], device) for seed in draws)
        weights = ([*map(torch.addcmul, means, stds, noise)] for noise in noises)
        if is_learning or len(draws) > _KEPT_DRAWS or not all(seed & 1 for seed in draws):
            return weights
        self._last = (), []  # so that the new ones can take their memory
        self._last = key, [*weights]
        return self._last[1]

    def training_loss(self, batch: Batch) -> Tensor:
        fit = super().training_loss(batch)
        kl = sum(layer.kl(self.options.prior_std) for layer in self.layers)
        return fit + self.options.kl_weight * kl / len(batch.course.labels)
