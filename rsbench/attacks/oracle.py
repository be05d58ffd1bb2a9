"""The model as attacks see it: batched, counted, and averaged over fresh draws if it is random."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.losses import Loss, Outputs, input_gradient
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.repair.taps import Tap, with_features
from rsbench.attacks.soft_relu import Softened
from rsbench.core import noise
from rsbench.core.classifier import Classifier, attack_draws
from rsbench.core.compute import Batcher
from rsbench.core.domain import Domain
from rsbench.core.rejection import RejectRule

EOT_DRAWS = 4


class Response(NamedTuple):
    margin: Tensor
    """[B]: that of the goal. A wrong answer has one from 0 up."""
    scores: Tensor
    """[B, N]: the class scores that do not saturate, if a sample has one class."""
    gradient: Tensor
    """Of the loss, with zero for what is missing or NaN. Empty if there was no loss."""


@dataclass(frozen=True)
class ModelOracle:
    model: Classifier
    labels: Tensor
    batcher: Batcher
    counter: QueryCounter
    generator: torch.Generator
    margin: Loss = MISCLASSIFICATION.margin
    features_of: Tap | None = None
    """The dense layer whose input the losses need."""
    eot_draws: int = EOT_DRAWS
    jitter: float = 0.0
    """If above 0, a gradient is the mean of those at a few points nearby, up to this far in each pixel."""
    rule: RejectRule | None = None
    targets: Tensor | None = None
    """These two shape the scores that the losses and the attack see: see `Outputs`."""
    around: tuple[Tensor, Domain] | None = None
    """The samples, if they have constraints. The model is then asked about the possible row that a point stands for."""

    def of(self, rows: Tensor) -> Self:
        """For these samples, which may repeat, numbered from 0. Its passes count here too."""
        targets = None if self.targets is None else self.targets[rows]
        around, counter = self.around and (self.around[0][rows], self.around[1]), self.counter.branch(len(rows))
        return replace(self, labels=self.labels[rows], targets=targets, counter=counter, around=around)

    def repaired(self, repair: Repair) -> Self:
        draws = 1 if repair.removes_noise and not repair.jitter else self.eot_draws
        return replace(self, model=repair.applied_to(self.model), jitter=repair.jitter, eot_draws=draws)

    @property
    def draws_per_query(self) -> int:
        return self.eot_draws if self.model.random or self.jitter else 1

    def fresh_draws(self, count: int | None = None) -> list[int]:
        return attack_draws(count or self.eot_draws, self.generator) if self.model.random else []

    def query(self, x: Tensor, rows: Tensor, loss: Loss | None = None, draws: Sequence[int] | None = None) -> Response:
        """One forward pass gives both the test of success and, with a ``loss``, its gradient."""
        if loss and self.jitter:
            return self.query(x, rows, None, draws)._replace(gradient=self._smoothed(x, rows, loss))
        if self.around:
            x = self.around[1].project(self.around[0][rows], x)
        seeds = self.fresh_draws() if draws is None else draws
        response = Response(*self.batcher.map(lambda part, these: self._query(part, these, loss, seeds), x, rows))
        passes = len(x) * max(1, len(seeds))
        self.counter.count(passes, passes if loss and self.model.differentiable else 0)
        if loss:
            size = response.gradient.flatten(1).abs().amax(1)
            self.counter.flag("nan_gradient", rows, size.isnan())
            self.counter.flag("zero_gradient", rows, (size == 0) & (response.margin < 0))
            response.gradient.nan_to_num_(0.0)
        return response

    def values(self, x: Tensor, rows: Tensor, read: Callable[[Outputs], Tensor], draws: Sequence[int]) -> Tensor:
        """Whatever ``read`` makes of one forward pass, with no gradient."""
        (values,) = self.batcher.map(lambda part, these: (read(self._outputs(part, these, draws)),), x, rows)
        self.counter.count(len(x) * max(1, len(draws)))
        return values

    def _outputs(self, x: Tensor, rows: Tensor, draws: Sequence[int]) -> Outputs:
        raw, features = with_features(lambda x: self.model(x, draws), x, self.features_of)
        targets = None if self.targets is None else self.targets[rows]
        return Outputs(self.model, raw, self.labels[rows], rows, features, self.rule, targets)

    def _smoothed(self, x: Tensor, rows: Tensor, loss: Loss) -> Tensor:
        plain, total = replace(self, jitter=0.0, eot_draws=1), torch.zeros_like(x)
        for _ in range(self.eot_draws):
            nearby = x + self.jitter * (2 * noise.uniform(x.shape, self.generator, x.device) - 1)
            total += plain.query(nearby.clamp(x.min().clamp_max(0), x.max().clamp_min(1)), rows, loss).gradient
        return total / self.eot_draws

    def _query(self, x: Tensor, rows: Tensor, loss: Loss | None, draws: Sequence[int]) -> Response:
        with torch.set_grad_enabled(loss is not None):
            x = x.detach().requires_grad_(loss is not None)
            with loss.relus(rows) if isinstance(loss, Softened) else nullcontext():
                outputs = self._outputs(x, rows, draws)
            values = (loss or self.margin)(outputs)
            gradient = input_gradient(values, x) if loss else x.new_empty(0)
        outputs = outputs._replace(raw=outputs.raw.detach())
        if loss and loss != self.margin:
            values = self.margin(outputs)
        has_classes = isinstance(self.model, Classifier) and len(outputs.raw) == len(x)
        scores = outputs.class_scores() if has_classes else x.new_empty(len(x), 0)
        return Response(values.detach().float().to(x.device), scores, gradient)
