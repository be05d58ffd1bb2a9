"""A form of ``--model``, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from rsbench.data.pictures import Framing


@dataclass(frozen=True)
class Built:
    module: nn.Module
    source: str
    """A hash of the code that was loaded to build it, or its name in a hub."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    framing: Framing | None = None
    class_names: tuple[str, ...] = ()


class Loader(ABC):
    """What the model can do is not declared here: `examine` finds that out by calling it."""

    form: ClassVar[str]
    summary: ClassVar[str]
    """These two make its line in ``rsbench list``."""

    @abstractmethod
    def matches(self, spec: str) -> bool: ...

    @abstractmethod
    def load(self, spec: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
        """It runs seeded, so that a model with random weights is the same each time."""

    def row_name(self, spec: str) -> str:
        return spec

    def anchored(self, spec: str, absolute: Callable[[str], str]) -> str:
        """With any path in it made ``absolute``."""
        return spec
