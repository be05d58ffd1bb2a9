"""What the methods that train within an ε-ball share: their options, the ball, and the inner attack.

That attack follows class scores that cannot saturate. On a model's own loss it would stall wherever that is flat, and
so reward the model for masking its gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, cast

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.losses import Loss, Outputs, log_odds
from rsbench.attacks.oracle import ModelOracle
from rsbench.core.classifier import WithReadout, attack_draws, decide
from rsbench.core.compute import Batcher
from rsbench.core.course import Batch
from rsbench.core.grid import parse_eps
from rsbench.models.competitor import Competitor, Options, Validation
from rsbench.threats import NORMS, Ball, find_norm
from rsbench.training.methods.base import TrainingMethod

_VALIDATION_STEPS = 10
_Steps = Sequence[tuple[Loss, float]]


class RobustOptions(Options):
    eps: Annotated[float, BeforeValidator(lambda value: float(parse_eps(str(value)))), Field(gt=0)] | None = None
    norm: Annotated[str, AfterValidator(lambda name: find_norm(name) and name)] = "linf"
    ramp: float = Field(0.2, ge=0, le=1)
    """The first share of the training, over which ε grows from 0."""


class RobustMethod(TrainingMethod):
    def why_unsupported(self, model: Competitor) -> str:
        options = model.options
        if model.blueprint.kind == "text":
            return "texts have no ε-ball to train in"
        if not issubclass(norm := NORMS[options.norm], Ball):
            return f"it cannot train under {options.norm}"
        if not (options.eps or norm.training_eps):
            return f"it needs an eps in {norm.symbol}"
        return norm.why_too_large(options.eps or 0)

    def validation(self, model: Competitor) -> Validation | None:
        return Validation("robust_validation_accuracy", partial(_survives, model), model.options.ramp)


def full_eps(model: Competitor) -> float:
    plan = model.blueprint
    data = "table" if plan.kind == "table" else "grey" if plan.shape[0] == 1 else "colour"
    return model.options.eps or cast(Ball, NORMS[model.options.norm]).training_eps[data]


def ball_around(x: Tensor, model: Competitor, batch: Batch, scale: float = 1.0) -> Ball:
    """Of ``scale`` times the ε that the training has reached."""
    ramp, norm = model.options.ramp, cast(Any, NORMS[model.options.norm])
    eps = scale * full_eps(model) * (min(1.0, batch.progress / ramp) if ramp else 1.0)
    return norm(x, x.new_full((len(x), *[1] * (x.ndim - 1)), eps), batch.course.domain)


def even_steps(loss: Loss, count: int) -> _Steps:
    """Together they can cross the ball (Madry et al. 2018)."""
    return [(loss, 2.5 / count)] * count


class _ThroughBatch(WithReadout):
    """The model, run as the training loop runs it."""

    def __init__(self, model: Competitor, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.readout, self.run, self.n_classes, self.random = model, run, model.n_classes, model.random

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return self.run(x, draws)


@contextmanager
def in_eval_mode(model: Competitor) -> Iterator[None]:
    """So that passes leave batch norm's statistics alone."""
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def attacked(model: Competitor, batch: Batch, ball: Ball, steps: _Steps, start: Tensor | None = None) -> Tensor:
    """The last point of an ascent, by default from a random one. A random model makes a fresh draw at each step."""
    count, device = len(ball.origin), ball.origin.device
    counter, rows = QueryCounter(count, device), torch.arange(count, device=device)
    if len(batch.labels) != count:
        steps = [(partial(_over_elements, loss, batch.labels), size) for loss, size in steps]
    network, loss = _ThroughBatch(model, batch.run), steps[0][0]
    oracle = ModelOracle(
        network,
        batch.labels if len(batch.labels) == count else rows,
        Batcher(count),
        counter,
        batch.generator,
        loss,
        eot_draws=1,
    )
    start = ball.random_start(batch.generator) if start is None else start
    with in_eval_mode(model):
        return projected_ascent(oracle, ball, rows, start, steps)


def _over_elements(loss: Loss, labels: Tensor, outputs: Outputs) -> Tensor:
    """The softplus takes the weight from elements that are far from turning wrong."""
    each = loss(outputs._replace(labels=labels, rows=torch.arange(len(labels), device=labels.device)))
    return F.softplus(each).sum().expand(len(outputs.rows))


def run_as_deployed(model: Competitor, batch: Batch, x: Tensor) -> Tensor:
    """The raw outputs in eval mode, with a fresh draw if the model is random."""
    with in_eval_mode(model):
        return batch.run(x, attack_draws(1, batch.generator) if model.random else [])


def _survives(model: Competitor, batch: Batch) -> Tensor:
    points = attacked(model, batch, ball_around(batch.x, model, batch), cosine(log_odds, _VALIDATION_STEPS))
    return decide(model.log_probs(run_as_deployed(model, batch, points))) == batch.labels
