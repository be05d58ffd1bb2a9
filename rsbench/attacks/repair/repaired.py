"""A model with a repair applied. Its answers are the original's; its class scores and gradients are not."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from rsbench.attacks.repair.bypass import Bypass, Entries
from rsbench.attacks.repair.calls import frozen, unless_unused, with_gradient_of
from rsbench.attacks.repair.quantised import Dequantised
from rsbench.attacks.repair.readout import Features, Readout
from rsbench.attacks.repair.skips import InnerLoop, WithoutMasks
from rsbench.attacks.repair.steps import Passage, StraightThrough
from rsbench.attacks.repair.taps import Tap, Taps
from rsbench.attacks.repair.unroll import Unrolled
from rsbench.core.classifier import Classifier, SampledClassifier
from rsbench.core.draws import over_draws

REMEDIES = {
    "inner_scores": "class scores from inside the model",
    "straight_through": "gradients passed straight through steps that have none",
    "bypassed_input": "a gradient that bypasses the preprocessing",
    "smoothed_gradient": "gradients averaged over nearby points",
    "fitted_readout": "a linear readout fitted to the model's answers",
    "dequantised": "gradients from the dequantised weights",
    "unrolled_loop": "gradients through the steps of its inner optimisation",
    "skipped_input": "the network without its preprocessing",
    "skipped_masks": "the layers without the masks and noise between them",
    "shortened_loop": "the model with its inner optimisation cut short",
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
    readout: Readout | None = None
    """It gives the class scores."""
    dequantised: bool = False
    unrolled: bool = False
    skips_input: bool = False
    """Whether the ``bypass`` gives the values too."""
    skips_masks: bool = False
    inner_steps: tuple[int, ...] = ()
    """The scores are the mean over passes in which the model's own optimisation ends after so many steps."""
    removes_noise: bool = False
    """Whether a random model then gives the same outputs with every draw."""
    blind: bool = False
    """Even so, most samples have no gradient, and only black-box search is left for them."""

    @property
    def remedies(self) -> list[str]:
        opened = bool(self.passages) or (self.passages is not None and not self.bypass)
        bypassed = self.bypass and not self.skips_input
        used = self.scores, opened, bypassed, self.jitter, self.readout, self.dequantised, self.unrolled
        return list(compress(REMEDIES, (*used, self.skips_input, self.skips_masks, self.inner_steps)))

    @property
    def changes_values(self) -> bool:
        return self.skips_input or self.skips_masks or bool(self.inner_steps)

    def applied_to(self, model: Classifier) -> Classifier:
        return Repaired(model, self) if set(self.remedies) - {"smoothed_gradient"} else model


def intercept(repair: Repair, interceptors: ExitStack, x: Tensor, inner_steps: float = torch.inf) -> None:
    for wanted, make in (
        (repair.passages is not None, lambda: StraightThrough(repair.passages or ())),
        (repair.dequantised, Dequantised),
        (repair.unrolled, Unrolled),
        (repair.bypass, lambda: Entries(x, repair.bypass, repair.skips_input)),
        (repair.skips_masks, WithoutMasks),
        (repair.inner_steps or repair.passages, lambda: InnerLoop(inner_steps)),
    ):
        if wanted:
            interceptors.enter_context(make())


class Repaired(Classifier):
    """Its raw outputs are those of ``model``, [B, ..., W], with the class scores beside them on the last axis."""

    def __init__(self, model: Classifier, repair: Repair) -> None:
        super().__init__()
        self.model, self.repair = model, repair
        self.n_classes, self.random, self.depends_on_batch = model.n_classes, model.random, model.depends_on_batch

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with frozen(self.model):
            if self.repair.changes_values:
                return self._beside_the_real_pass(x, draws)
            if self.random and isinstance(self.model, SampledClassifier):
                return over_draws(lambda x, seed: self._once(x, [seed])[:, 0], x, draws, self.model.draws_as_copies)
            return self._once(x, ())

    def _beside_the_real_pass(self, x: Tensor, draws: Sequence[int]) -> Tensor:
        with torch.no_grad():
            raw = self.model(x.detach(), draws)
        passes = [self._once(x, draws[:1], steps) for steps in self.repair.inner_steps or (torch.inf,)]
        altered = torch.stack(passes).mean(0).expand(*raw.shape[:-1], -1)
        scores = altered[..., -self.n_classes :]
        return torch.cat([with_gradient_of(self.original_outputs(altered), raw), scores], dim=-1)

    def _once(self, x: Tensor, draws: Sequence[int], inner_steps: float = torch.inf) -> Tensor:
        repair, wanted = self.repair, self.repair.scores.taps if self.repair.scores else ()
        with ExitStack() as interceptors:
            if repair.readout or repair.changes_values:  # these tell activations by their gradient
                interceptors.enter_context(torch.enable_grad())
                x = x if x.requires_grad else x.detach().requires_grad_()
            if x.requires_grad:
                intercept(repair, interceptors, x, inner_steps)
            if repair.readout:
                features = interceptors.enter_context(Features(x, [repair.readout.features]))
            taps = interceptors.enter_context(Taps(len(x), wanted)) if wanted else None
            raw = self.model(x, draws)
        if repair.readout and (read := repair.readout.of_any(features.results)) is not None:
            scores = read
        elif repair.scores and taps and len(taps.results) == len(wanted):  # a branch of the model may skip a tap
            scores = repair.scores.of(taps.results)
        else:
            scores = self.model.class_scores(raw)
        scores = scores.to(raw).view(len(raw), *[1] * (raw.ndim - 2), -1).expand(*raw.shape[:-1], -1)
        return torch.cat([unless_unused(raw), scores], dim=-1)

    def original_outputs(self, raw: Tensor) -> Tensor:
        return raw[..., : -self.n_classes]

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.model.log_probs(self.original_outputs(raw))

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return self.model.loss(self.original_outputs(raw), labels)

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        return self.model.uncertainty(self.original_outputs(raw))

    def class_scores(self, raw: Tensor) -> Tensor:
        scores = raw[..., -self.n_classes :]
        return scores.flatten(1, -2).mean(1) if scores.ndim > 2 else scores
