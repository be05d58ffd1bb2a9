"""``rsnn-mass``: the Random-Set Neural Network with a head that outputs masses."""

from typing import Literal

from pydantic import NonNegativeFloat

from rsbench.models.competitor import Blueprint, Options
from rsbench.models.random_sets import MassHead, RandomSetNetwork


class MassOptions(Options):
    alpha: NonNegativeFloat = 1e-3
    soft_target: bool = False
    activation: Literal["sigmoid", "softmax"] = "sigmoid"


class MassRSNN(RandomSetNetwork):
    name = "rsnn-mass"
    classifies_elements = True
    summary = "Random-Set Neural Network with a mass head"
    options_type = MassOptions

    def build_head(self, width: int, blueprint: Blueprint) -> MassHead:
        assert blueprint.focal_sets is not None
        return MassHead(width, blueprint.focal_sets, **self.options.model_dump())
