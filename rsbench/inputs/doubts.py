"""Signs in a user's model's clean answers that it is fed or read wrongly."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from rsbench.core.classifier import decide
from rsbench.core.compute import Batcher
from rsbench.core.intervals import is_clearly_better
from rsbench.data.dataset import Split
from rsbench.inputs.handles import ModelHandle
from rsbench.models.external.adapters import FromEstimator
from rsbench.models.external.presets import better_normalisation
from rsbench.models.external.readouts import RandomSets
from rsbench.models.external.wrapper import Wrapped

_SAMPLES = 256
_INCOHERENT = 0.5  # of negative mass, in the median sample
_NEAR_THE_FLOOR = 0.05  # of the way from no evidence to a sample's largest output
_CONVINCING = 0.5  # the least accuracy with other labels


class Doubts:
    """Each public method gives a sentence with the sign and its remedy, or nothing."""

    def __init__(self, handle: ModelHandle, model: Wrapped, limit: int | None, device: torch.device, batcher: Batcher):
        self.handle, self.model, self.limit, self.device, self.batcher = handle, model, limit, device, batcher
        self.dataset = handle.dataset
        self.test = self.dataset.test[: min(limit or _SAMPLES, _SAMPLES)]

    def _raw(self, split: Split) -> Tensor:
        return split.map(lambda x: self.model.deployed_outputs(x, 1), self.device, self.batcher)

    def _answers(self, raw: Tensor) -> np.ndarray:
        return decide(self.model.log_probs(raw)).cpu().numpy()

    def about_outputs(self, reads_scores: bool) -> str:
        """Evidence ranks the classes as logits would, so it matters only to the scores. Beliefs do not."""
        if not self.model.may_be_no_logits or not (reads_scores or self.model.n_classes > self.dataset.n_classes):
            return ""
        outputs = self.model.main(raw := self._raw(self.test)).flatten(0, -2)
        if (outputs < 0).any():
            return ""
        least, most = (outputs - float(outputs.min() >= 1)).aminmax(dim=1)  # α is evidence plus 1
        may_be_evidence = reads_scores and (least / most).nanmedian() < _NEAR_THE_FLOOR
        if may_be_evidence or (outputs.max() <= 1 and self._answers(raw).max() >= self.dataset.n_classes):
            return (
                "its outputs are never negative, so they may be no logits. Say what they are with --output: logits, "
                "alpha, evidence, belief or mass."
            )
        return ""

    def about_accuracy(self) -> str:
        return self._focal_sets() or self._order_of_numbers() or self._labels() or self._normalisation()

    def _normalisation(self) -> str:
        if self.dataset.kind != "image" or self.handle.knows_normalisation:
            return ""
        if why := better_normalisation(self.model, self.dataset.test[: self.limit], self.device, self.batcher):
            self.model.check_outputs(self.model.main(self._raw(self.test)).flatten(0, -2))  # which would explain it
        return why

    def _focal_sets(self) -> str:
        if isinstance(reader := self.model.readout, RandomSets) and self.handle.about["read_as"]["output"] == "belief":
            beliefs = reader.head.beliefs(self.model.main(self._raw(self.test)).flatten(0, -2))
            if (-reader.head.signed_masses(beliefs)).relu().sum(1).median() > _INCOHERENT:
                return "its sets get less belief than their subsets. List --focal-sets in the order of its outputs."
        return ""

    def _order_of_numbers(self) -> str:
        """torchvision sorts class folders as text, which puts 10 before 2."""
        names = self.dataset.class_names
        if self.dataset.assumes_order and self.dataset.decoder and [*names] != sorted(names):
            test = self.dataset.test[:_SAMPLES]
            answers, labels = self._answers(self._raw(test)), test.labels.numpy()
            if (answers == labels).sum() <= (answers == np.argsort(np.argsort(names))[labels]).sum():
                return (
                    "its answers do not show that it orders the class folders as numbers (2 before 10), and not as "
                    "text, as torchvision does. List its classes in order in a file, and give that as --classes."
                )
        return ""

    def _labels(self) -> str:
        labels, dataset = self.test.labels.numpy(), self.dataset
        is_shifted = {-1: dataset.test.labels.min() > 0, 1: self.model.n_classes > dataset.n_classes}
        if isinstance(self.model.module, FromEstimator) and not dataset.assumes_order:
            return ""  # its labels were matched by name
        if not (dataset.assumes_order or any(is_shifted.values())):
            return ""
        answers = self._answers(self._raw(self.test))
        others = {
            f"{step:+} added to each label. Label k must mean output k, counted from 0.": labels + step
            for step in is_shifted
            if is_shifted[step] and not dataset.assumes_order
        }
        if dataset.assumes_order:
            remedy = "the classes in another order. List its classes in order in a file, and give that as --classes."
            others[remedy] = _reordered(labels, answers, dataset.n_classes)
        for remedy, other in others.items():
            right, before = (answers == other) & (answers >= 0), answers == labels
            if right.mean() > _CONVINCING and is_clearly_better(right, before):
                shares = f"{before.mean():.0%} of {len(labels)} samples, but on {right.mean():.0%}"
                return f"it is right on {shares} with {remedy}"
        return ""


def _reordered(labels: np.ndarray, answers: np.ndarray, n_classes: int) -> np.ndarray:
    """Each half of the labels, in the order of classes that makes the most answers of the other half right."""
    found = np.empty_like(labels)
    for half in (0, 1):
        (present, rows), (given, columns) = (np.unique(one[half::2], return_inverse=True) for one in (labels, answers))
        counts, order = np.zeros((len(present), len(given))), np.arange(n_classes)
        np.add.at(counts, (rows, columns), 1)
        rows, columns = linear_sum_assignment(counts, maximize=True)
        order[present[rows]] = given[columns]
        found[1 - half :: 2] = order[labels[1 - half :: 2]]
    return found
