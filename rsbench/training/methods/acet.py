"""``+acet``: no confidence on outliers, even after an attack has moved them (Hein et al. 2019)."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.ascent import cosine
from rsbench.core import noise
from rsbench.core.course import Batch
from rsbench.models.competitor import Competitor
from rsbench.training.methods.base import OwnLoss
from rsbench.training.methods.robust import RobustMethod, RobustOptions, attacked, ball_around, run_as_deployed

_BLUR = 1 / 28, 3 / 28  # σ, as a share of the side
_MOST_CONTRAST = 4.0


class ACETOptions(RobustOptions):
    acet_steps: int = Field(7, ge=1, le=1000)
    acet_weight: NonNegativeFloat = 1.0


class ACET(RobustMethod):
    serves_elements = False
    summary, options_type = "Low confidence on attacked outliers. It may follow another method", ACETOptions
    combines = takes_outliers = True

    def loss(self, model: Competitor, batch: Batch, own_loss: OwnLoss) -> Tensor:
        outliers = batch.outliers
        if outliers is None:
            shuffle = shuffled_columns if model.blueprint.kind == "table" else blurred_noise
            outliers = shuffle(batch.x, batch.generator)
        steps = cosine(lambda outputs: model.confidence(outputs.raw), model.options.acet_steps)
        points = attacked(model, batch, ball_around(outliers, model, batch), steps)
        # In eval mode: with statistics of their own, batch norm would tell outliers by the batch that they come in.
        penalty = model.outlier_loss(run_as_deployed(model, batch, points))
        return own_loss(batch) + model.options.acet_weight * penalty.mean()

    def validation(self, model: Competitor) -> None:
        """It makes no answer robust, so robust accuracy cannot choose its epoch."""


def shuffled_columns(x: Tensor, generator: torch.Generator) -> Tensor:
    """Rows whose every value comes from another row."""
    return x.gather(0, noise.uniform(x.shape, generator, x.device).argsort(0))


def blurred_noise(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each image's pixels shuffled, blurred, and stretched to a random contrast."""
    count, channels, height, width = x.shape
    order = noise.uniform((count, 1, height * width), generator, x.device).argsort(2).expand(-1, channels, -1)
    x = x.flatten(2).gather(2, order).view(x.shape)
    blur, contrast, black = noise.uniform((3, count, 1, 1, 1), generator, x.device)
    sigma = (_BLUR[0] + blur * (_BLUR[1] - _BLUR[0])) * min(height, width)
    x = _blurring(height, sigma) @ x @ _blurring(width, sigma).mT
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    contrast = _MOST_CONTRAST**contrast
    return ((x - low) / (high - low).clamp_min(1e-6) * contrast - black * (contrast - 1)).clamp(0, 1)


def _blurring(side: int, sigma: Tensor) -> Tensor:
    """[B, 1, side, side]: a Gaussian along one axis."""
    places = torch.arange(side, device=sigma.device)
    return F.softmax(-(((places[:, None] - places) / sigma) ** 2) / 2, dim=3)
