"""Interval bounds through a backbone, with gradients for its weights. They guide training, and prove nothing."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.models.backbones import Backbone, Residual, Standardise

_LOWEST_AT = {nn.SiLU: -1.278465, nn.GELU: -0.751792}


class NoIntervals(Exception):
    """Its text says which part cannot be bounded."""


class Box(NamedTuple):
    middle: Tensor
    radius: Tensor

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> Self:
        radius = (high - low) / 2
        return cls(low + radius, radius)

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.middle - self.radius, self.middle + self.radius


def worst_scores(layer: nn.Linear, features: Box, labels: Tensor) -> Tensor:
    """[B, N]: the true class at its lowest, and each other as far ahead of that as it can be of the true class."""
    middle, own = layer(features.middle), layer.weight[labels]
    leads = middle + (features.radius[:, None] * (layer.weight - own[:, None]).abs()).sum(2)
    return leads - (features.radius * own.abs()).sum(1, keepdim=True)


@singledispatch
def propagate(layer: nn.Module, box: Box) -> Box:
    raise NoIntervals(f"rsbench has no intervals for a {type(layer).__name__}. Use --backbone strided-cnn")


def _rule(*kinds: type) -> Callable[[Callable[[Any, Box], Box]], None]:
    def register(rule: Callable[[Any, Box], Box]) -> None:
        for kind in kinds:
            propagate.register(kind, rule)

    return register


@_rule(Backbone)
def _backbone(backbone: Backbone, box: Box) -> Box:
    return propagate(nn.Sequential(backbone.standardise, backbone.resize, backbone.net, backbone.dense), box)


@_rule(nn.Sequential)
def _sequence(layers: nn.Sequential, box: Box) -> Box:
    out = box
    for layer in layers:
        out = propagate(layer, out)
    return Box(out.middle + box.middle, out.radius + box.radius) if isinstance(layers, Residual) else out


@_rule(nn.Identity, nn.Flatten, nn.AdaptiveAvgPool2d, nn.Upsample)
def _averaging(layer: nn.Module, box: Box) -> Box:
    return Box(*map(layer, box))


@_rule(Standardise)
def _standardising(layer: Standardise, box: Box) -> Box:
    return Box(layer(box.middle), box.radius / layer.std)


@_rule(nn.Linear)
def _dense(layer: nn.Linear, box: Box) -> Box:
    return Box(layer(box.middle), F.linear(box.radius, layer.weight.abs()))


@_rule(nn.Conv2d)
def _convolution(layer: nn.Conv2d, box: Box) -> Box:
    return Box(layer(box.middle), layer._conv_forward(box.radius, layer.weight.abs(), None))


@_rule(nn.BatchNorm2d)
def _batch_norm(layer: Any, box: Box) -> Box:
    """Its statistics are those of the middles."""
    variance = box.middle.var((0, 2, 3), correction=0) if layer.training else layer.running_var
    return Box(layer(box.middle), box.radius * (layer.weight.abs() * (variance + layer.eps).rsqrt())[:, None, None])


@_rule(nn.ReLU, nn.MaxPool2d)
def _rising(layer: nn.Module, box: Box) -> Box:
    return Box.between(*map(layer, box.ends))


@_rule(*_LOWEST_AT)
def _falling_then_rising(layer: nn.Module, box: Box) -> Box:
    low, high = box.ends
    lowest = low.new_full((), _LOWEST_AT[type(layer)]).clamp(low, high)
    return Box.between(layer(lowest), torch.maximum(layer(low), layer(high)))
