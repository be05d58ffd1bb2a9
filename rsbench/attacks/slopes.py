"""Whether a gradient says anything about the ground a step away."""

import torch
from torch import Tensor

from rsbench.attacks import objectives
from rsbench.attacks.target import Target
from rsbench.core.classifier import lead
from rsbench.core.threat import Balls

SMALL_STEP = 0.05  # of ε
ROUGH = 0.5
"""Above this error the surface counts as rough."""


def slope_error(target: Target, balls: Balls, rows: Tensor) -> Tensor:
    """[B]: the relative error of the margin that the gradient promises for a small step. NaN with no gradient.

    It starts from a random point, since a clean image often lies on a kink: its background ties in every pooling.
    """
    start, draws, labels = balls.random_point(target.generator), target.fresh_draws(1), target.labels[rows]
    look = target.look(start, rows, objectives.margin(target.labels), draws)
    end = balls.step(start, look.gradient, SMALL_STEP)
    gained = lead(target.look(end, rows, draws=draws).scores, labels) - lead(look.scores, labels)
    promised = (look.gradient * (end - start)).flatten(1).sum(1)
    return (gained / promised - 1).abs().where(promised > 0, torch.nan)
