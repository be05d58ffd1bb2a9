"""``edl-adaptive``: ``edl`` whose KL term is weighted, sample by sample, by how consistently its label is predicted.

It warms up as ``edl``, estimates the weights once, and goes on with them. They count right answers and never look at
the vacuity, which the KL itself would raise.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from rsbench.core.choices import Kind
from rsbench.core.classifier import decide
from rsbench.core.course import Course
from rsbench.models.competitors.edl import EDL, EvidentialOptions


class AdaptiveOptions(EvidentialOptions):
    consistency: Literal["epochs", "augmentations"] = "epochs"
    warm_up: float = Field(1 / 3, gt=0, lt=1)
    views: int = Field(8, ge=1, le=1000)


class AdaptiveEDL(EDL):
    name = "edl-adaptive"
    summary = "edl, with less KL on samples whose label it predicts inconsistently"
    options_type = AdaptiveOptions

    @classmethod
    def why_unsupported(cls, kind: Kind, options: AdaptiveOptions) -> str:
        fits = kind == "image" or options.consistency == "epochs"
        return "" if fits else 'only images have augmentations. Set consistency = "epochs"'

    @property
    def trains_on_pixels(self) -> bool:
        return super().trains_on_pixels or self.options.consistency == "augmentations"

    def between_epochs(self, course: Course) -> None:
        warm = max(1, round(self.options.warm_up * course.epochs))
        if self.options.consistency == "epochs" and 0 < course.epoch <= warm:
            course.memory["right"] = course.memory.get("right", 0) + self._right(course, augmented=False)
        if course.epoch != warm:
            return
        if self.options.consistency == "epochs":
            weights = course.memory.pop("right") / warm
        else:
            weights = torch.stack([self._right(course, augmented=True) for _ in range(self.options.views)]).mean(0)
        course.set_weights(weights)
        course.note("mean_weight", weights.mean())

    def _right(self, course: Course, augmented: bool) -> Tensor:
        return (decide(self.log_probs(course.survey(augmented))) == course.labels).float()
