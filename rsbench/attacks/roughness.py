"""Whether a gradient predicts the change over a small step."""

import torch
from torch import Tensor

from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import ModelOracle
from rsbench.core.classifier import margin_against
from rsbench.threats import Ball

SMALL_STEP = 0.05  # of ε
ROUGH = 0.5
"""Above this error the surface counts as rough."""


def slope_error(oracle: ModelOracle, threat: Ball, rows: Tensor) -> Tensor:
    """[B]: the relative error of the margin that the gradient promises for a small step. NaN with no gradient.

    It starts from a random point, since a clean image often lies on a kink: its background ties in every pooling.
    """
    start, draws, labels = threat.random_point(oracle.generator), oracle.fresh_draws(1), oracle.labels[rows]
    response = oracle.query(start, rows, MISCLASSIFICATION.loss, draws)
    end = threat.step(start, response.gradient, SMALL_STEP)
    gained = margin_against(oracle.query(end, rows, draws=draws).scores, labels) - margin_against(
        response.scores, labels
    )
    promised = (response.gradient * (end - start)).flatten(1).sum(1)
    return (gained / promised - 1).abs().where(promised > 0, torch.nan)
