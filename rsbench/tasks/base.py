"""What a model is asked for: the goal of an attack on it, and the figures that are made of what is found."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal


class Task(ABC):
    @abstractmethod
    def goal(self, model: DeployedModel[Any], x: Tensor, targets: Tensor) -> Goal:
        """For these clean samples."""

    @abstractmethod
    def metrics(self, found: Tensor) -> dict[str, Tensor]:
        """The figures of a set of samples, from what was ``found`` of each at its worst point."""
