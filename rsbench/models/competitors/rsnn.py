"""``rsnn``: the Random-Set Neural Network with the paper's belief head."""

from typing import ClassVar

from pydantic import NonNegativeFloat

from rsbench.models.competitor import Blueprint, Options
from rsbench.models.random_sets import BeliefHead, RandomSetNetwork


class BeliefOptions(Options):
    alpha: NonNegativeFloat = 1e-3
    beta: NonNegativeFloat = 1e-3
    clipped: bool = True


class RSNN(RandomSetNetwork):
    name = "rsnn"
    summary = "Random-Set Neural Network with the paper's belief head"
    options_type: ClassVar[type[Options]] = BeliefOptions

    def build_head(self, width: int, blueprint: Blueprint) -> BeliefHead:
        assert blueprint.focal_sets is not None
        return BeliefHead(width, blueprint.focal_sets, self.options.alpha, self.options.beta, self.options.clipped)
