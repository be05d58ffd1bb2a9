"""Validation after each epoch. Robust accuracy can fall late in training (Rice et al. 2020), so the best is kept."""

import torch

from rsbench.core.course import Course
from rsbench.data.dataset import Split
from rsbench.models.competitor import Competitor, Validation

_BEST, _KEPT = "best/", "kept_epoch"
_SAMPLES, _SHARE = (100, 1000), 0.05  # of the training samples, so that validation stays a small part of an epoch


def validation_part(validation: Split, train: Split) -> Split:
    """Evenly spaced, since a split may be sorted by class."""
    count = min(max(round(_SHARE * len(train)), _SAMPLES[0]), _SAMPLES[1])
    return validation[:: max(1, len(validation) // count)][:count]


def record(model: Competitor, course: Course, validation: Validation, accuracy: float) -> None:
    """The weights go into the course's memory, which survives a kill. Of two equal epochs the later is kept."""
    course.note(validation.metric, accuracy)
    best = course.memory.get("best_accuracy")
    if course.epoch >= validation.start * course.epochs and (best is None or best <= accuracy):
        course.memory |= {_BEST + name: value.clone() for name, value in model.state_dict().items()}
        course.memory |= {"best_accuracy": torch.tensor(accuracy), "best_epoch": torch.tensor(course.epoch)}


def keep_best(model: Competitor, course: Course) -> tuple[int, float]:
    """Loads its weights, and gives (the epoch, its accuracy)."""
    model.load_state_dict({name: course.memory[_BEST + name] for name in model.state_dict()})
    course.note(_KEPT, epoch := int(course.memory["best_epoch"]))
    return epoch, float(course.memory["best_accuracy"])
