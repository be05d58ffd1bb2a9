"""One number for each sample."""

from typing import Any

from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Goal
from rsbench.regression.attack import ERROR, OUTSIDE, Deviation
from rsbench.tasks.base import Task


class Regression(Task):
    def goal(self, model: DeployedModel[Any], x: Tensor, targets: Tensor) -> Goal:
        goal = Deviation()
        goal.start = goal.evaluate(model, x, targets, (ERROR, OUTSIDE)).cpu()
        return goal

    def metrics(self, found: Tensor) -> dict[str, Tensor]:
        """``found`` [n, 2] has the columns of `Deviation`."""
        return {"rmse": found[:, ERROR].square().mean().sqrt(), "coverage95": (found[:, OUTSIDE] <= 1).double().mean()}
