"""``+fast``: N-FGSM (de Jorge et al. 2022). Strong noise, then one step of ε that is not projected back."""

from dataclasses import replace

from pydantic import NonNegativeFloat
from torch import Tensor

from rsbench.attacks.losses import log_odds
from rsbench.core.course import Batch
from rsbench.models.competitor import Competitor
from rsbench.training.methods.base import OwnLoss
from rsbench.training.methods.robust import RobustMethod, RobustOptions, attacked, ball_around


class FastOptions(RobustOptions):
    noise: NonNegativeFloat = 2.0
    """Its size, over ε."""


class Fast(RobustMethod):
    summary, options_type = "Adversarial training with one step (N-FGSM)", FastOptions

    def loss(self, model: Competitor, batch: Batch, own_loss: OwnLoss) -> Tensor:
        noisy = ball_around(batch.x, model, batch, model.options.noise).random_start(batch.generator)
        points = attacked(model, batch, ball_around(noisy, model, batch), [(log_odds, 1.0)], noisy)
        return own_loss(replace(batch, x=points))
