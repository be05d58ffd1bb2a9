"""The tasks, by the value of ``--task``. No other file compares those names."""

from rsbench.tasks.base import Task
from rsbench.tasks.classification import Classification
from rsbench.tasks.elements import ElementTask, MultiLabel, Segmentation
from rsbench.tasks.regression import Regression

__all__ = ["CLASSIFICATION", "REGRESSION", "TASKS", "ElementTask", "Task"]
CLASSIFICATION, REGRESSION = Classification(), Regression()
TASKS: dict[str | None, Task] = {
    None: CLASSIFICATION,
    "classification": CLASSIFICATION,
    "segmentation": Segmentation(),
    "multilabel": MultiLabel(),
}
