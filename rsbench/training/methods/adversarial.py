"""PGD adversarial training (Madry et al. 2018).

The inner attack follows the log-odds of the class scores. On a model's own loss it would stall wherever that
saturates, and so reward the model for masking its gradients.
"""

from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any, cast

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor

from rsbench.attacks.losses import Outputs, input_gradient, log_odds
from rsbench.core.choices import Kind
from rsbench.core.course import Batch
from rsbench.core.grid import parse_eps
from rsbench.models.competitor import Competitor, Options
from rsbench.threats import NORMS, Ball, ThreatGrid, find_norm
from rsbench.training.methods.base import TrainingMethod


class AdversarialOptions(Options):
    eps: Annotated[float, BeforeValidator(lambda value: float(parse_eps(str(value)))), Field(gt=0)] | None = None
    norm: Annotated[str, AfterValidator(lambda name: find_norm(name) and name)] = "linf"
    steps: int = Field(7, ge=1, le=1000)
    ramp: float = Field(0.2, ge=0, le=1)
    """The first share of the training, over which ε grows from 0."""


class Adversarial(TrainingMethod):
    summary, options_type = "adversarially trained", AdversarialOptions

    def why_unsupported(self, kind: Kind, options: Any) -> str:
        if not issubclass(norm := NORMS[options.norm], Ball):
            return f"it cannot train under {options.norm}"
        if not (options.eps or norm.training_eps):
            return f"it needs an eps in {norm.symbol}"
        return norm.why_too_large(options.eps or 0) or ("tokens have no ε-ball to train in" if kind == "text" else "")

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model.plain_loss(replace(batch, x=perturbed(model, batch)))


def full_eps(model: Competitor) -> float:
    plan = model.blueprint
    data = "table" if plan.kind == "table" else "grey" if plan.shape[0] == 1 else "colour"
    return model.options.eps or cast(Ball, NORMS[model.options.norm]).training_eps[data]


def perturbed(model: Competitor, batch: Batch) -> Tensor:
    """In eval mode, so that the attack's passes leave batch norm's statistics alone."""
    options, rows = model.options, torch.arange(len(batch.x), device=batch.x.device)
    eps = full_eps(model) * (min(1.0, batch.progress / options.ramp) if options.ramp else 1.0)
    threat = ThreatGrid(NORMS[options.norm], (Fraction(eps),), batch.course.domain).around(batch.x)
    x, was_training = threat.random_point(batch.generator), model.training
    try:
        model.eval()
        for _ in range(options.steps):
            gradient = input_gradient(log_odds(Outputs(model, batch.run(x.requires_grad_()), batch.labels, rows)), x)
            threat, x = threat.advance(x.detach(), gradient.nan_to_num(0.0), 2.5 / options.steps)
    finally:
        model.train(was_training)
    return x
