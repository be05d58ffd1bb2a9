"""Targeted attacks: a success is one given class, and no other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import Misclassification
from rsbench.core.classifier import decide
from rsbench.core.errors import unknown
from rsbench.core.seeds import derive_seed

PREFIX = "toward-"
NEXT, RANDOM = "next", "random"


@dataclass
class Toward(Misclassification):
    rule: str
    """`NEXT`, `RANDOM`, or the number of a class."""
    target_classes: Tensor | None = None

    def targets_of(self, labels: Tensor, index: np.ndarray, classes: Sequence[int]) -> Tensor:
        """[n], among ``classes``. A random one depends only on the sample's label and its ``index`` in the data."""
        if self.rule not in (NEXT, RANDOM):
            return torch.full_like(labels, int(self.rule))
        lots = [derive_seed(PREFIX, row) % (len(classes) - 1) * (self.rule == RANDOM) for row in index.tolist()]
        choices = labels.new_tensor(classes)
        return choices[(torch.searchsorted(choices, labels.contiguous()) + 1 + labels.new_tensor(lots)) % len(classes)]

    def evaluate(self, model: DeployedModel, points: Tensor, labels: Tensor, columns: Sequence[int]) -> Tensor:
        """Here ``labels`` are the targets. A tie or a NaN is no class."""
        log_probs, excess = model.answers(points)
        return ((decide(log_probs) == labels.to(log_probs.device)) & ~(excess > 0)).double().log()[:, None]


def rule_for(toward: str, class_names: Sequence[str]) -> str:
    """``toward`` is as the user gave it. A class goes by its name, else by its number."""
    if toward in (NEXT, RANDOM):
        return toward
    if toward not in class_names and not (toward.isascii() and toward.isdecimal()):
        raise unknown("class for --toward", toward, class_names, f"a number, {NEXT} or {RANDOM}")
    return str(class_names.index(toward) if toward in class_names else int(toward))


def is_targeted(attack: str) -> bool:
    return attack.partition("@")[2].startswith(PREFIX)
