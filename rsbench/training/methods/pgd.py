"""``+pgd``: the model's own loss at a point that PGD finds (Madry et al. 2018)."""

from dataclasses import replace

from pydantic import Field
from torch import Tensor

from rsbench.attacks.losses import log_odds
from rsbench.core.course import Batch
from rsbench.models.competitor import Competitor
from rsbench.training.methods.base import OwnLoss
from rsbench.training.methods.robust import RobustMethod, RobustOptions, attacked, ball_around, even_steps


class PGDOptions(RobustOptions):
    steps: int = Field(7, ge=1, le=1000)


class PGD(RobustMethod):
    summary, options_type = "Adversarial training on PGD's examples", PGDOptions

    def loss(self, model: Competitor, batch: Batch, own_loss: OwnLoss) -> Tensor:
        ball, steps = ball_around(batch.x, model, batch), even_steps(log_odds, model.options.steps)
        return own_loss(replace(batch, x=attacked(model, batch, ball, steps)))
