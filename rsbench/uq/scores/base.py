"""A score that applies to any model, beside those of its own `uncertainty`. Higher always means less sure."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from rsbench.core.classifier import Classifier

LOGITS, FEATURES, GRADIENT, TRAINING_DATA = "logits", "features", "gradient", "training data"


class ScoreInputs(NamedTuple):
    """One pass of a batch, in float64."""

    model: Classifier
    raw: Tensor
    features: Tensor
    """The input of the last dense layer, for a score that needs it."""


class Score(ABC):
    needs: ClassVar[set[str]] = set()
    is_signed: ClassVar[bool] = False
    """Whether it may be negative. Attacks follow the logarithm of any other."""
    stored_as: ClassVar[str] = ""
    """The word in the key of what it fits, if that is not its name."""

    @abstractmethod
    def __call__(self, inputs: ScoreInputs, fitted: Mapping[str, Tensor]) -> Tensor:
        """[B], differentiably."""

    def why_unsupported(self, inputs: ScoreInputs) -> str:
        """For a model that meets its ``needs``."""
        return ""

    def fit(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """For a score that needs training data."""
        return {}

    def moved(self, model: Classifier, x: Tensor) -> Tensor:
        """For a score that needs the gradient: the inputs at which it is read."""
        return x
