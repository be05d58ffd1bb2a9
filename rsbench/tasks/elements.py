"""A class for each element of a sample: for each pixel, or for each label."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.core.seeds import make_generator
from rsbench.dense.goal import WrongElements
from rsbench.tasks.base import Task

_RESAMPLES = 1000


def resamples(count: int) -> Tensor:
    """[1 + R, n]: how often each sample is drawn in each resample. The first row takes each once."""
    drawn = torch.randint(count, (_RESAMPLES, count), generator=make_generator("bootstrap"))
    times = torch.zeros(drawn.shape, dtype=torch.float64).scatter_add_(
        1, drawn, torch.ones(drawn.shape, dtype=torch.float64)
    )
    return torch.cat([torch.ones(1, count, dtype=torch.float64), times])


class ElementTask(Task):
    """Its ``found`` is [n, 3, C]: the hits, the answers and the truths that each sample has of each class or label."""

    elements: ClassVar[str]
    figures: ClassVar[dict[str, str]]
    """The names of its metrics beside accuracy, and their titles."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Of the settings."""

    def goal(self, model: DeployedModel[Any], x: Tensor, targets: Tensor) -> WrongElements:
        return WrongElements(start=torch.full((len(x), 2), -torch.inf))

    @abstractmethod
    def counts(self, answers: Tensor, targets: Tensor, n_classes: int) -> Tensor:
        """[3, C], from one sample's answers and targets [P]. Either is −1 where there is none."""

    @abstractmethod
    def summed(self, found: Tensor) -> Tensor:
        """[n, ...]: what the metrics need the sum of."""

    @abstractmethod
    def of_sums(self, sums: Tensor) -> dict[str, Tensor]:
        """From sums [R, ...] over R sets of samples: each metric [R], and those of the classes [R, C]."""

    def metrics(self, found: Tensor) -> dict[str, Tensor]:
        """Each is [1 + R, ...]: of the samples, and then of their `resamples`."""
        return self.of_sums(torch.tensordot(resamples(len(found)), self.summed(found), 1))


class Segmentation(ElementTask):
    elements, figures = "pixels", {"miou": "mIoU", "dice": "Dice"}
    defaults = {"backbone": "unet", "train_batch_size": 8, "method": "confusion"}

    def counts(self, answers: Tensor, targets: Tensor, n_classes: int) -> Tensor:
        answers, targets = answers[targets >= 0], targets[targets >= 0]
        parts = targets[answers == targets], answers[answers >= 0], targets
        return torch.stack([part.bincount(minlength=n_classes) for part in parts])

    def summed(self, found: Tensor) -> Tensor:
        return found.double()

    def of_sums(self, sums: Tensor) -> dict[str, Tensor]:
        """The means are over the classes that the masks have, so that clean and attacked ones average the same."""
        hits, answers, truths = sums.unbind(1)
        iou, dice = (hits / (answers + truths - hits)), 2 * hits / (answers + truths)
        iou, dice = (values.where(truths > 0, torch.nan) for values in (iou, dice))
        whole = {"accuracy": hits.sum(1) / truths.sum(1), "miou": iou.nanmean(1), "dice": dice.nanmean(1)}
        return whole | {"class:accuracy": hits / truths, "class:iou": iou, "class:dice": dice}


class MultiLabel(ElementTask):
    """Its counts are of the answer 1, and have a fourth row of the labels that are right."""

    elements, figures = "labels", {"f1": "F1", "exact_match": "Exact match"}

    def counts(self, answers: Tensor, targets: Tensor, n_classes: int) -> Tensor:
        return torch.stack([(answers == 1) & (targets == 1), answers == 1, targets == 1, answers == targets]).long()

    def summed(self, found: Tensor) -> Tensor:
        is_exact = found[:, 3:].all(2, keepdim=True).expand_as(found[:, 3:])
        return torch.cat([found, is_exact, torch.ones_like(is_exact)], 1).double()

    def of_sums(self, sums: Tensor) -> dict[str, Tensor]:
        """F1 is the mean over the labels that some sample has."""
        hits, answers, truths, right, exact, n = sums.unbind(1)
        f1 = (2 * hits / (answers + truths)).where(truths > 0, torch.nan)
        whole = {"accuracy": (right / n).mean(1), "f1": f1.nanmean(1), "exact_match": (exact / n)[:, 0]}
        return whole | {"class:accuracy": right / n, "class:f1": f1}
