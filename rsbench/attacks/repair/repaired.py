"""A model with a repair applied. Its answers are the original's; its class scores and gradients are not."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from rsbench.attacks.repair.bypass import Bypass, Entries
from rsbench.attacks.repair.calls import frozen, unless_unused
from rsbench.attacks.repair.steps import Passage, StraightThrough
from rsbench.attacks.repair.taps import Tap, Taps
from rsbench.core.classifier import Classifier

REMEDIES = {
    "inner_scores": "class scores from inside the model",
    "straight_through": "gradients passed straight through steps that have none",
    "bypassed_input": "a gradient that bypasses the preprocessing",
    "smoothed_gradient": "gradients averaged over nearby points",
}


@dataclass(frozen=True)
class Scores:
    """Class scores from inside the model: these columns of the mean of these taps."""

    taps: tuple[Tap, ...]
    columns: tuple[int, ...] | None = None

    def of(self, results: dict[Tap, Tensor]) -> Tensor:
        table = torch.stack([results[tap].float() for tap in self.taps]).mean(0)
        if table.shape[1] == 1:  # one logit for two classes
            return torch.cat([-table, table], dim=1) / 2
        return table if self.columns is None else table[:, self.columns]


@dataclass(frozen=True)
class Repair:
    scores: Scores | None = None
    passages: tuple[Passage, ...] | None = None
    """None leaves even ``no_grad`` in force."""
    bypass: Bypass | None = None
    jitter: float = 0.0
    """Gradients are averaged over this much noise on each pixel. Whoever queries the model does that."""
    blind: bool = False
    """Even so, most samples have no gradient, and only black-box search is left for them."""

    @property
    def remedies(self) -> list[str]:
        opened = bool(self.passages) or (self.passages is not None and not self.bypass)
        return list(compress(REMEDIES, (self.scores, opened, self.bypass, self.jitter)))

    def applied_to(self, model: Classifier) -> Classifier:
        return Repaired(model, self) if self.scores or self.passages is not None or self.bypass else model


class Repaired(Classifier):
    """``model`` has raw outputs [B, W], or [B, S, W] if random. Ours are those, with the class scores beside them."""

    def __init__(self, model: Classifier, repair: Repair) -> None:
        super().__init__()
        self.model, self.repair = model, repair
        self.n_classes, self.random, self.depends_on_batch = model.n_classes, model.random, model.depends_on_batch

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with frozen(self.model):
            if self.random:
                return torch.cat([self._once(x, [seed]) for seed in draws], dim=1)
            return self._once(x, ())

    def _once(self, x: Tensor, draws: Sequence[int]) -> Tensor:
        repair, wanted = self.repair, self.repair.scores.taps if self.repair.scores else ()
        with ExitStack() as interceptors:
            if x.requires_grad and repair.passages is not None:
                interceptors.enter_context(StraightThrough(repair.passages))
            if x.requires_grad and repair.bypass:
                interceptors.enter_context(Entries(x, repair.bypass))
            taps = interceptors.enter_context(Taps(len(x), wanted))
            raw = self.model(x, draws)
        tapped = repair.scores and len(taps.results) == len(wanted)  # a branch of the model may skip a tap
        scores = repair.scores.of(taps.results) if repair.scores and tapped else self.model.class_scores(raw)
        return torch.cat([unless_unused(raw), scores.to(raw).view(*raw.shape[:-1], -1)], dim=-1)

    def original_outputs(self, raw: Tensor) -> Tensor:
        return raw[..., : -self.n_classes]

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.model.log_probs(self.original_outputs(raw))

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return self.model.loss(self.original_outputs(raw), labels)

    def class_scores(self, raw: Tensor) -> Tensor:
        scores = raw[..., -self.n_classes :]
        return scores.mean(1) if self.random else scores
