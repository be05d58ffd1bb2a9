"""Self-paced learning, and ``spl``, which is that on the cross-entropy.

After a warm-up on the cross-entropy, round t = 0…5 trains on the easiest 25% + 15%·t of the samples. The warm-up and
the rounds share the run's epochs, so that no competitor trains for longer than another.
"""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.course import Batch, Course
from rsbench.models.competitor import HeadOnBackbone, Options

ROUNDS = 6
_FIRST_SHARE, _GROWTH = 0.25, 0.15
Weighting = Literal["hard", "linear", "mixture"]


class PaceOptions(Options):
    weighting: Weighting = "hard"
    warm_up: float = Field(1 / (ROUNDS + 1), ge=0, lt=1)
    """The share of the epochs. By default it is as long as a round."""


def sample_weights(difficulty: Tensor, share: float, weighting: Weighting) -> tuple[Tensor, Tensor]:
    """(weights, the easiest ``share`` as a mask). λ is the difficulty at the cut."""
    easiest = difficulty.argsort(stable=True)[: max(2, round(share * len(difficulty)))]
    chosen = torch.zeros_like(difficulty, dtype=torch.bool).index_fill(0, easiest, True)
    cut = difficulty[easiest[-1]]
    if weighting == "hard" or cut <= 0:  # at a cut of 0 all chosen samples are equally easy
        return chosen.float(), chosen
    weights = 1 - difficulty / cut if weighting == "linear" else cut / difficulty.abs() - 1
    return weights.clamp(0, 1) * chosen, chosen


class SelfPaced(HeadOnBackbone):
    options_type: ClassVar[type[Options]] = PaceOptions

    def difficulty(self, raw: Tensor, labels: Tensor, round_: int) -> Tensor:
        """[n], at least 0: by which the samples are ranked."""
        return self.loss(raw, labels)

    def round_at(self, epoch: int, epochs: int) -> int:
        """−1 in the warm-up, and `ROUNDS` after the end. With too few epochs, early rounds are skipped."""
        warm = min(max(round(self.options.warm_up * epochs), self.options.warm_up > 0), epochs - 1)
        if epoch >= epochs:
            return ROUNDS
        return -1 if epoch < warm else ROUNDS - 1 - ROUNDS * (epochs - 1 - epoch) // (epochs - warm)

    def between_epochs(self, course: Course) -> None:
        """Notes MRLV: the mean relative fall, over a round, in the loss of the samples that the first round picked."""
        round_, memory = self.round_at(course.epoch, course.epochs), course.memory
        if round_ == self.round_at(course.epoch - 1, course.epochs):
            return
        raw = course.survey(False).cpu().double()
        labels = course.labels.cpu()
        losses = self.loss(raw, labels).float().to(course.labels.device)
        if "losses" in memory:
            course.note("mrlv", ((memory["losses"] - losses) / (memory["losses"] + 1e-8))[memory["first"]].mean())
        if round_ < ROUNDS:
            share = _FIRST_SHARE + _GROWTH * round_
            weights, chosen = sample_weights(self.difficulty(raw, labels, round_), share, self.options.weighting)
            course.set_weights(weights.to(losses), chosen.to(losses.device))
            memory.setdefault("first", memory["chosen"])
            memory["losses"] = losses

    def training_loss(self, batch: Batch) -> Tensor:
        if self.round_at(batch.course.epoch, batch.course.epochs) < 0:
            return F.cross_entropy(batch.run(batch.x), batch.labels)
        return super().training_loss(batch)


class SPL(SelfPaced):
    name = "spl"
    summary = "Self-paced learning on the cross-entropy: the baseline of uaspl"
    is_softmax = True
