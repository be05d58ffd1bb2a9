"""A model as it answers in use."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import TypeVar

from rsbench.attacks.fuse import fused
from rsbench.core.classifier import Classifier, Model
from rsbench.core.compute import Batcher

M = TypeVar("M", bound=Model, default=Classifier)


@dataclass
class DeployedModel(Generic[M]):
    """Clean accuracy, the judge and `verify` all ask this. ``model`` is in eval mode."""

    model: M
    draws: int
    batcher: Batcher
    probe: Tensor | None = field(default=None, repr=False)
    """A few inputs, on which a faster copy is checked."""
    passes: tuple[int, int] = (0, 0)
    """The forwards and backwards so far."""
    latest: Tensor | None = field(default=None, repr=False)
    """The log-probabilities that `answers` gave last."""

    def count(self, samples: int, extra_forwards: int = 0, backwards: int = 0) -> None:
        forwards = (self.draws if self.model.random else 1) + extra_forwards
        self.passes = self.passes[0] + samples * forwards, self.passes[1] + samples * backwards

    def outputs(self, x: Tensor) -> Tensor:
        return self.model.deployed_outputs(x, self.draws)

    def log_probs(self: "DeployedModel", x: Tensor) -> Tensor:
        """[B, N] float64."""
        return self.answers(x)[0]

    def answers(self: "DeployedModel", x: Tensor, is_clean: bool = False) -> tuple[Tensor, Tensor]:
        """(`log_probs`, [B] that is above 0 where the model abstains)."""
        raw, log_probs = self._answers(x)
        self.latest = log_probs
        if is_clean:
            self.check_clean(x, raw)
        rule = self.model.reject_rule
        return log_probs, rule.excess(self.model, raw, log_probs) if rule else log_probs.new_full((len(x),), -torch.inf)

    def check_clean(self: "DeployedModel", x: Tensor, raw: Tensor) -> None:
        self.model.check_clean(x[: len(x) if self.batcher.size > 3 else self.batcher.size], raw)

    def _answers(self: "DeployedModel", x: Tensor) -> tuple[Tensor, ...]:
        self.count(len(x))
        return self.batcher.map(lambda part: (raw := self.outputs(part), self.model.log_probs(raw)), x)

    @cached_property
    def proposer(self: "DeployedModel") -> Classifier:
        """What attacks query in its place."""
        return self.model if self.probe is None else fused(self.model, self.probe)
