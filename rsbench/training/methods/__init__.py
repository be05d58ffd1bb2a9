"""The training methods, by the ending that they give a competitor's name."""

from rsbench.training.methods.adversarial import Adversarial
from rsbench.training.methods.base import TrainingMethod

METHODS: dict[str, TrainingMethod] = {
    "adv": Adversarial(),
}
