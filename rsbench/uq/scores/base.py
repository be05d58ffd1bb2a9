"""A score that applies to any model, beside those of its own `uncertainty`. Higher always means less sure."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from rsbench.core.classifier import Classifier

LOGITS, FEATURES, GRADIENT, TRAINING_DATA = "logits", "features", "gradient", "training data"
LAST_LAYER = "last layer"
Fitted = Mapping[str, Tensor]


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
    is_default: ClassVar[bool] = True
    most_fitted: ClassVar[int] = 20_000
    """Training samples."""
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

    def fit_with(self, features: Tensor, labels: Tensor, last_layer: Fitted) -> dict[str, Tensor]:
        """For one that also needs the ``weight`` and ``bias`` of the last layer, which join what it has fitted."""
        return self.fit(features, labels)

    def moved(self, model: Classifier, x: Tensor) -> Tensor:
        """For a score that needs the gradient: the inputs at which it is read."""
        return x


def logits_of(features: Tensor, fitted: Fitted) -> Tensor:
    """For a score that needs the last layer."""
    return features @ fitted["weight"].T + fitted["bias"]
