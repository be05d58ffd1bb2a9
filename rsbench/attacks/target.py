"""The model as attacks see it: batched, counted, and averaged over fresh draws if it is random."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks.tally import Tally
from rsbench.core.classifier import Classifier, attack_draws, lead
from rsbench.core.compute import Batcher, as_float64

EOT_DRAWS = 4

Objective = Callable[[Classifier, Tensor, Tensor], Tensor]
"""(model, raw outputs, rows) to the values [B] that an attack raises."""


class Look(NamedTuple):
    lead: Tensor
    """[B]: the best rival's log-probability less the true class's, and +inf for a NaN. Wrong from 0 up."""
    scores: Tensor
    """[B, N]: the class scores that do not saturate."""
    gradient: Tensor
    """Of the objective, with zero for what is missing or NaN. Empty if there was no objective."""


class Target:
    def __init__(
        self, model: Classifier, labels: Tensor, batcher: Batcher, tally: Tally, generator: torch.Generator
    ) -> None:
        self.model, self.labels, self.batcher = model, labels, batcher
        self._tally, self._generator = tally, generator

    @property
    def draws_per_look(self) -> int:
        return EOT_DRAWS if self.model.random else 1

    def fresh_draws(self, count: int = EOT_DRAWS) -> list[int]:
        return attack_draws(count, self._generator) if self.model.random else []

    def look(
        self, x: Tensor, rows: Tensor, objective: Objective | None = None, draws: Sequence[int] | None = None
    ) -> Look:
        """One forward pass gives both the test of success and, with an ``objective``, its gradient."""
        seeds = self.fresh_draws() if draws is None else draws
        look = Look(*self.batcher.map(lambda part, these: self._look(part, these, objective, seeds), x, rows))
        passes = len(x) * max(1, len(seeds))
        self._tally.count(passes, passes if objective else 0)
        if objective:
            size = look.gradient.flatten(1).abs().amax(1)
            self._tally.flag("nan_gradient", rows, size.isnan())
            self._tally.flag("zero_gradient", rows, (size == 0) & (look.lead < 0))
            look.gradient.nan_to_num_(0.0)
        return look

    def _look(self, x: Tensor, rows: Tensor, objective: Objective | None, draws: Sequence[int]) -> Look:
        gradient = x.new_empty(0)
        with torch.set_grad_enabled(objective is not None):
            x = x.detach().requires_grad_(objective is not None)
            raw = self.model(x, draws)
            if objective:
                gradient = _input_gradient(objective(self.model, raw, rows), x)
        raw = raw.detach()
        log_probs = self.model.log_probs(as_float64(raw))
        ahead = lead(log_probs, self.labels[rows].to(log_probs.device)).float().to(x.device)
        return Look(ahead.nan_to_num(torch.inf), self.model.class_scores(raw), gradient)


def _input_gradient(values: Tensor, x: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(values.sum(), x, allow_unused=True, materialize_grads=True)[0].contiguous()
