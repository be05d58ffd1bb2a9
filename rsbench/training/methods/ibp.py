"""``+ibp``: the own loss at the worst outputs that interval bounds allow (Gowal et al. 2018).

While ε grows, the loss moves from the clean one to that.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from rsbench.core.classifier import decide
from rsbench.core.course import Batch
from rsbench.models.competitor import Competitor, HeadOnBackbone, Validation
from rsbench.models.intervals import Box, NoIntervals, propagate
from rsbench.threats import Linf
from rsbench.training.methods.base import OwnLoss
from rsbench.training.methods.robust import RobustMethod, RobustOptions, ball_around

_REVIVAL = 0.3  # the weight of the penalty on inactive units


class IBPOptions(RobustOptions):
    ramp: float = Field(0.5, ge=0, le=1)


class IBP(RobustMethod):
    serves_elements = False
    summary, options_type = "Training on interval bounds, for rsbench certify", IBPOptions

    def why_unsupported(self, model: Competitor) -> str:
        if why := super().why_unsupported(model):
            return why
        if model.options.norm != "linf":
            return "intervals bound only L∞"
        if model.random:
            return "a random model has no bounds"
        if type(model).forward is not HeadOnBackbone.forward:
            return "intervals need a backbone and a head, and it has a forward pass of its own"
        x = torch.zeros(2, *model.blueprint.shape)
        try:
            _worst(model.eval(), Box(x, x), torch.zeros(2, dtype=torch.long))
        except NoIntervals as error:
            return str(error)
        return ""

    def initialise(self, model: Competitor) -> None:
        """So that no layer widens the intervals (Shi et al. 2021). With wide ones, training switches all ReLUs off."""
        for layer in _layers(model):
            nn.init.normal_(layer.weight, 0, math.sqrt(2 * math.pi) / layer.weight[0].numel())
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def loss(self, model: Competitor, batch: Batch, own_loss: OwnLoss) -> Tensor:
        def run(x: Tensor, draws: Sequence[int] = ()) -> Tensor:
            """Any inputs after the batch's own, such as outliers, have no class to bound."""
            own, others = x.tensor_split([len(batch.x)])
            worst = _worst_around(own, model, batch)
            return torch.cat([worst, batch.run(others)]) if len(others) else worst

        with _inactivity(model) as penalties:
            worst, ramp = own_loss(replace(batch, run=run)), model.options.ramp
        worst = worst + _REVIVAL * sum(penalties)
        if batch.progress >= ramp:
            return worst
        return own_loss(batch).lerp(worst, batch.progress / ramp)

    def validation(self, model: Competitor) -> Validation:
        return Validation("interval_validation_accuracy", partial(_is_right_at_worst, model), model.options.ramp)


def _layers(model: Competitor) -> list[nn.Linear | nn.Conv2d]:
    parts = model.backbone.modules() if isinstance(model, HeadOnBackbone) else ()
    return [part for part in parts if isinstance(part, nn.Linear | nn.Conv2d)]


@contextmanager
def _inactivity(model: Competitor) -> Iterator[list[Tensor]]:
    """For each layer that runs: how far its units are from being active on any sample of the batch.

    A unit that is always off adds no width, and has no gradient. Without this penalty most end up so.
    """
    penalties: list[Tensor] = []

    def note(_: nn.Module, __: Any, outputs: Tensor) -> None:
        penalties.append((-outputs.amax([0, *range(2, outputs.ndim)])).relu().mean())

    with ExitStack() as hooks:
        for layer in _layers(model):
            hooks.enter_context(layer.register_forward_hook(note))
        yield penalties


def _worst(model: Any, inputs: Box, labels: Tensor) -> Tensor:
    return model.worst_outputs(propagate(model.backbone, inputs), labels)


def _worst_around(x: Tensor, model: Competitor, batch: Batch) -> Tensor:
    """In float32, since half precision would round the bounds by more than a small ε."""
    low, high = cast(Linf, ball_around(x.contiguous(memory_format=torch.channels_last), model, batch)).bounds
    return _worst(model, Box.between(low, high), batch.labels)


def _is_right_at_worst(model: Competitor, batch: Batch) -> Tensor:
    return decide(model.log_probs(_worst_around(batch.x, model, batch))) == batch.labels
