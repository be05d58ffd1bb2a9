"""``temperature``: ``cnn`` with its logits divided by the T of least validation loss (Guo et al. 2017)."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.compute import Batcher, full_precision
from rsbench.data.dataset import Split
from rsbench.models.competitor import Blueprint, Competitor, HeadOnBackbone, Options, Role
from rsbench.models.competitors.cnn import CNN

log = logging.getLogger(__name__)
_WIDEST = math.log(20)


class Temperature(HeadOnBackbone):
    name = "temperature"
    summary = "cnn, calibrated by one temperature on the validation split"
    is_softmax = True
    temperature: Tensor

    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        super().__init__(blueprint, options)
        self.register_buffer("temperature", torch.ones(()))

    @classmethod
    def parts(cls, options: Options) -> list[Role]:
        return [Role(CNN.name, CNN.name)]

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return super().forward(x) / self.temperature

    @torch.no_grad()
    def assemble(self, parts: Sequence[Competitor], train: Split, validation: Split, batcher: Batcher) -> None:
        from scipy.optimize import minimize_scalar

        self.load_state_dict(parts[0].state_dict(), strict=False)
        with full_precision(device := self.temperature.device):
            logits = validation.map(parts[0], device, batcher).cpu().double()
        if (logits.argmax(1) == validation.labels).all():  # the best T would be 0
            log.warning("cnn makes no error on the %d validation samples, so the temperature stays 1.", len(logits))
            return
        best = minimize_scalar(
            lambda log_t: float(F.cross_entropy(logits / math.exp(log_t), validation.labels)),
            bounds=(-_WIDEST, _WIDEST),
        )
        self.temperature.fill_(math.exp(best.x))
