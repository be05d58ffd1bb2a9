"""A way of training that serves several competitors. Each pair is a competitor called ``NAME-METHOD``."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from rsbench.core.choices import Kind
from rsbench.core.course import Batch
from rsbench.models.competitor import Competitor, Options


class TrainingMethod(ABC):
    summary: ClassVar[str]
    """It follows the competitor's name in ``rsbench list``."""
    options_type: ClassVar[type[Options]] = Options
    """Its options join the competitor's."""

    def why_unsupported(self, kind: Kind, options: Any) -> str:
        return ""

    @abstractmethod
    def loss(self, model: Competitor, batch: Batch) -> Tensor:
        """The scalar to minimise. ``model.plain_loss(batch)`` is the competitor's own."""


def trained_by(method: TrainingMethod, suffix: str, plain: type[Competitor]) -> type[Competitor]:
    class Combined(plain):  # type: ignore[valid-type, misc]
        name, summary, trains_on_pixels = f"{plain.name}-{suffix}", f"{plain.name}, {method.summary}", True
        bases = sorted(
            {method.options_type, plain.options_type}, key=lambda one: (one is Options, one is plain.options_type)
        )
        options_type = type("Options", (*bases,), {})
        plain_loss = plain.training_loss

        @classmethod
        def why_unsupported(cls, kind: Kind, options: Any) -> str:
            return method.why_unsupported(kind, options) or plain.why_unsupported(kind, options)

        def training_loss(self, batch: Batch) -> Tensor:
            return method.loss(self, batch)

    return Combined
