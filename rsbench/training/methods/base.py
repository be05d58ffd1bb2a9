"""A way of training that serves any competitor. Each pair is itself a competitor, called ``NAME+METHOD``."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

from torch import Tensor

from rsbench.core.course import Batch
from rsbench.core.errors import InputError
from rsbench.models.competitor import Blueprint, Competitor, Options, Role, Validation

OwnLoss = Callable[[Batch], Tensor]


class TrainingMethod(ABC):
    summary: ClassVar[str]
    """Its line in ``rsbench list``."""
    options_type: ClassVar[type[Options]] = Options
    """Its options join the competitor's."""
    combines: ClassVar[bool] = False
    """Whether it may follow another method."""
    takes_outliers: ClassVar[bool] = False
    """Whether its batches have outliers, if the run has any."""

    serves_elements: ClassVar[bool] = True
    """Whether it can train on masks and on several labels."""

    def why_unsupported(self, model: Competitor) -> str:
        return ""

    def initialise(self, model: Competitor) -> None:  # noqa: B027
        """It may change the first weights."""

    @abstractmethod
    def loss(self, model: Competitor, batch: Batch, own_loss: OwnLoss) -> Tensor:
        """The scalar to minimise. ``own_loss`` is what the competitor minimises without this method."""

    def validation(self, model: Competitor) -> Validation | None:
        """By which the epoch to keep is chosen. Without one, that is the last."""
        return None


@cache
def trained_by(plain: type[Competitor], suffix: str, method: TrainingMethod) -> type[Competitor]:
    """One that is assembled from trained parts hands the method, and its options, to those."""
    own_names = method.options_type.model_fields.keys()
    if not plain.methods and (shared := min(own_names & plain.options_type.model_fields.keys(), default="")):
        raise InputError(f"{plain.name} has an option {shared!r}, and so does {suffix}. Rename that of {plain.name}.")
    bases = [one for one in dict.fromkeys((plain.options_type, method.options_type)) if one is not Options]

    class Combined(plain):  # type: ignore[valid-type, misc]
        name, methods, trains_on_pixels = f"{plain.name}+{suffix}", (*plain.methods, suffix), True
        options_type = type("Options", (*bases,) or (Options,), {})
        classifies_elements = plain.classifies_elements and method.serves_elements
        takes_outliers = plain.takes_outliers or method.takes_outliers

        def __init__(self, blueprint: Blueprint, options: Any) -> None:
            # It may hand all its options on, as keywords, so it is built with its own alone.
            own = {name: getattr(options, name) for name in plain.options_type.model_fields}
            super().__init__(blueprint, plain.options_type.model_construct(**own))
            self.options = options
            method.initialise(self)

        @classmethod
        def parts(cls, options: Any) -> list[Role]:
            given = tuple((name, getattr(options, name)) for name in own_names)
            return [
                Role(f"{part.competitor}+{suffix}", f"{part.name}+{suffix}", part.member, (*part.options, *given))
                for part in plain.parts(options)
            ]

        def why_untrainable(self) -> str:
            return super().why_untrainable() or method.why_unsupported(self)

        def training_loss(self, batch: Batch) -> Tensor:
            return method.loss(self, batch, partial(plain.training_loss, self))

        def validation(self) -> Validation | None:
            return method.validation(self) or super().validation()

    return Combined
