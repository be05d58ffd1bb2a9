"""One class for each sample."""

from typing import Any

from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import MISCLASSIFICATION, Goal
from rsbench.tasks.base import Task


class Classification(Task):
    def goal(self, model: DeployedModel[Any], x: Tensor, targets: Tensor) -> Goal:
        return MISCLASSIFICATION

    def metrics(self, found: Tensor) -> dict[str, Tensor]:
        """``found`` [n, ...] says which samples are right."""
        return {"correct": found.sum(0)}
