"""``cnn-adv``, ``rsnn-adv`` and ``edl-adv``: PGD adversarial training (Madry et al. 2018).

The inner attack follows the log-odds of the class scores. On a model's own loss it would stall wherever that
saturates, and so reward the model for masking its gradients.
"""

from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor

from rsbench.attacks.losses import Outputs, input_gradient, log_odds
from rsbench.attacks.threats import NORMS, ThreatGrid, find_norm
from rsbench.core.choices import Kind
from rsbench.core.course import Batch
from rsbench.core.grid import parse_eps
from rsbench.models.cnn import CNN
from rsbench.models.competitor import Blueprint, HeadOnBackbone, Options
from rsbench.models.edl import EDL, EvidentialOptions
from rsbench.models.rsnn import RSNN, BeliefOptions


class AdversarialOptions(Options):
    eps: Annotated[float, BeforeValidator(lambda value: float(parse_eps(str(value)))), Field(gt=0)] | None = None
    norm: Annotated[str, AfterValidator(lambda name: find_norm(name) and name)] = "linf"
    steps: int = Field(7, ge=1, le=1000)
    ramp: float = Field(0.2, ge=0, le=1)
    """The first share of the training, over which ε grows from 0."""


class Adversarial(HeadOnBackbone):
    """Put it before a deterministic competitor among a class's bases."""

    trains_on_pixels = True

    def __init__(self, blueprint: Blueprint, options: Any) -> None:
        super().__init__(blueprint, options)
        data = "table" if blueprint.kind == "table" else "grey" if blueprint.shape[0] == 1 else "colour"
        self.eps = options.eps or NORMS[options.norm].training_eps[data]

    @classmethod
    def obstacle(cls, kind: Kind, options: Any) -> str:
        norm = NORMS[options.norm]
        if not (options.eps or norm.training_eps):
            return f"it needs an eps in {norm.symbol}"
        return norm.objection(options.eps or 0) or "tokens have no ε-ball to train in" * (kind == "text")

    def training_loss(self, batch: Batch) -> Tensor:
        return super().training_loss(replace(batch, x=self.perturbed(batch)))

    def perturbed(self, batch: Batch) -> Tensor:
        """In eval mode, so that the attack's passes leave batch norm's statistics alone."""
        options, rows = self.options, torch.arange(len(batch.x), device=batch.x.device)
        eps = self.eps * (min(1.0, batch.progress / options.ramp) if options.ramp else 1.0)
        threat = ThreatGrid(NORMS[options.norm], (Fraction(eps),), batch.course.domain).around(batch.x)
        x, was_training = threat.random_point(batch.generator), self.training
        try:
            self.eval()
            for _ in range(options.steps):
                gradient = input_gradient(log_odds(Outputs(self, batch.run(x.requires_grad_()), batch.labels, rows)), x)
                threat, x = threat.advance(x.detach(), gradient.nan_to_num(0.0), 2.5 / options.steps)
        finally:
            self.train(was_training)
        return x


class AdversarialBeliefOptions(AdversarialOptions, BeliefOptions):
    pass


class AdversarialEvidentialOptions(AdversarialOptions, EvidentialOptions):
    pass


class AdversarialCNN(Adversarial, CNN):
    name = "cnn-adv"
    summary = "cnn, adversarially trained"
    options_type = AdversarialOptions


class AdversarialRSNN(Adversarial, RSNN):
    name = "rsnn-adv"
    summary = "rsnn, adversarially trained"
    options_type = AdversarialBeliefOptions


class AdversarialEDL(Adversarial, EDL):
    name = "edl-adv"
    summary = "edl, adversarially trained"
    options_type = AdversarialEvidentialOptions
