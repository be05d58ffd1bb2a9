"""``mc-dropout``: dropout before the dense layers, left on when predicting (Gal and Ghahramani 2016)."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.classifier import SampledClassifier
from rsbench.core.noise import Draws
from rsbench.models.competitor import Blueprint, HeadOnBackbone, Options


class DropoutOptions(Options):
    rate: float = Field(0.2, gt=0, lt=1)
    layers: Literal["dense", "head"] = "dense"


class MCDropout(HeadOnBackbone, SampledClassifier):
    """Each draw is one mask for the whole batch, so no sample's answer depends on the others."""

    name = "mc-dropout"
    classifies_elements = True
    summary = "A cnn whose dropout stays on; a random model"
    options_type = DropoutOptions
    random = True

    def __init__(self, blueprint: Blueprint, options: DropoutOptions) -> None:
        super().__init__(blueprint, options)
        inner = [
            part
            for part in self.backbone.learned.modules()
            if isinstance(part, nn.Linear) and options.layers == "dense"
        ]
        for layer in (*inner, self.head):
            layer.register_forward_pre_hook(self._drop)
        self.shares_features = not inner
        self._draws, self._shapes = Draws(is_normal=False), list[tuple[int]]()
        self._seed: int | None = None

    def _drop(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        x, rate = inputs[0], self.options.rate
        if self._seed is None:
            return F.dropout(x, rate, self.training)
        self._shapes.append((x.shape[-1],))  # a layer's mask follows those of the layers before it
        return x * (self._draws(self._seed, self._shapes, x.device)[-1] >= rate).to(x) / (1 - rate)

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        if not draws:
            return self.head(self.backbone(x))[:, None]
        x = self.backbone.frozen_part(x)
        shared, logits = self.backbone(x) if self.shares_features else None, []
        try:
            for seed in draws:
                self._seed, self._shapes = seed, []
                logits.append(self.head(self.backbone(x) if shared is None else shared))
        finally:
            self._seed = None
        return torch.stack(logits, dim=1)
