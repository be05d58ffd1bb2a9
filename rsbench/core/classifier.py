"""What every model under test looks like to the attacks, the judge and the metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.compute import as_float64, full_precision
from rsbench.core.seeds import derive_seed

DEFAULT_DRAWS = 16
_NIL = -1e4  # a log-probability of exactly 0 that, unlike −inf, can be multiplied by 0


@dataclass(frozen=True)
class Prediction:
    """A model's answer for a batch."""

    log_probs: Tensor
    """[B, N]."""
    uncertainty: dict[str, Tensor]
    """Named scores, each [B]. Higher always means less sure."""
    raw: Tensor
    """[B, ...]: the head's outputs, before any squashing."""

    @property
    def classes(self) -> Tensor:
        """[B, ...]: the most probable class, or −1 where there is a tie or a NaN."""
        return decide(self.log_probs.flatten(0, -2)).view(self.log_probs.shape[:-1])


def decide(log_probs: Tensor) -> Tensor:
    """[B]: the class that is strictly the most probable, else −1, which equals no label."""
    top, classes = log_probs.max(1)
    alone = (log_probs == top[:, None]).sum(1) == 1  # a NaN makes ``top`` NaN, which equals nothing
    return torch.where(alone, classes, -1)


def margin_against(scores: Tensor, labels: Tensor) -> Tensor:
    """[B]: the best other class's score less the true class's. From 0 up the answer is wrong; NaN stays NaN."""
    truth = labels[:, None]
    return scores.scatter(1, truth, -torch.inf).amax(1) - scores.gather(1, truth)[:, 0]


def safe_log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


def complement(log_probs: Tensor) -> Tensor:
    """[B, N]: 1 − p. The top class gets the sum of the others, which keeps its digits however small it is."""
    top, probs = log_probs.argmax(1, keepdim=True), log_probs.exp()
    return (1 - probs).scatter(1, top, probs.scatter(1, top, 0).sum(1, keepdim=True))


def entropy(log_probs: Tensor) -> Tensor:
    """[B], from the other classes than the top one, so that neither it nor its gradient rounds to 0 with 1 − p."""
    others = log_probs.scatter(1, log_probs.argmax(1, keepdim=True), _NIL).clamp_min(_NIL)
    probs = others.exp()
    rest = probs.sum(1)
    return -(probs * others).sum(1) - (1 - rest) * torch.log1p(-rest)


def deployed_draws(count: int) -> list[int]:
    """The seeds of the draws that define a random model's decision. They are even; attacks use odd ones."""
    return [derive_seed("deployed", k) & ~1 for k in range(count)]


def attack_draws(count: int, generator: torch.Generator) -> list[int]:
    """Fresh seeds, never among the deployed ones."""
    return [seed | 1 for seed in torch.randint(2**62, (count,), generator=generator).tolist()]


class Model(nn.Module):
    """Inputs to raw outputs: all that the attack loops and the judge need of a model of any task."""

    random = False
    """Whether the outputs depend on the draws."""
    depends_on_batch = False
    """Whether a sample's outputs depend on its neighbours or its place; the judge then sees it alone."""
    draws_as_copies = False
    """Whether one call makes several draws, as copies of the sample in its batch."""
    trusted_gradients = False
    """Whether its class scores and their gradients are known to need no repair, as those of our own competitors are."""
    differentiable = True
    """Whether its outputs carry an input gradient at all."""
    is_black_box = False
    """Whether it runs outside PyTorch, so that there is nothing to repair."""

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        """[B, C, H, W] to raw outputs [B, ...]. A random model makes one draw for each seed in ``draws``."""
        raise NotImplementedError

    @torch.no_grad()
    def deployed_outputs(self, x: Tensor, draws: int = DEFAULT_DRAWS) -> Tensor:
        seeds = deployed_draws(draws) if self.random else []
        with full_precision(x.device):
            parts = x.split(1) if self.depends_on_batch else [x]
            return as_float64(torch.cat([self(part, seeds) for part in parts]))


class Classifier(Model):
    """Pixels in [0, 1] to raw head outputs, and the ways to read those. The defaults read them as logits.

    The readers take ``raw`` in any floating-point type and keep it: attacks follow float32, and the
    judge decides in float64. A model of masks or of several labels is a classifier of *elements*, which are pixels or
    labels: it gives one row for each element of each sample.
    """

    n_classes: int
    reject_rule: Any = None
    """A `RejectRule`, if it may abstain."""
    gives_probabilities = False
    """Whether its raw outputs are probabilities already."""
    is_softmax = False
    """Whether its probabilities are the softmax of its class scores, which are then logits."""
    is_evidential = False
    """Whether its score ``vacuity`` is the share of belief that no evidence claims."""
    headline_score = ""
    """The score that the main tables show, unless ``--headline-score`` names another."""

    def log_probs(self, raw: Tensor) -> Tensor:
        """[B, N]."""
        return raw.log_softmax(1)

    def stated_log_probs(self, raw: Tensor) -> Tensor:
        """[B, N]: those that the model states. They differ only if it does not answer with the most probable class."""
        return self.log_probs(raw)

    def class_scores(self, raw: Tensor) -> Tensor:
        """[B, N]: scores that rank the classes as the model does, but do not saturate."""
        return raw

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        """[B]: the model's own training loss."""
        return F.nll_loss(self.log_probs(raw), labels, reduction="none")

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        return {"entropy": entropy(self.log_probs(raw))}

    def nonconformity(self, raw: Tensor) -> dict[str, Tensor]:
        """Named tables [B, N] of how ill each class fits, from which conformal sets are made."""
        return {"probability": complement(self.log_probs(raw))}

    def check_clean(self, x: Tensor, raw: Tensor) -> None:
        """Refuses a model whose clean pass contradicts the way in which it is read."""

    @torch.no_grad()
    def predict(self, x: Tensor, draws: int = DEFAULT_DRAWS) -> Prediction:
        """The deployed model's answer: the network in full precision, the head and scores in float64."""
        raw = self.deployed_outputs(x, draws)
        return Prediction(self.log_probs(raw), self.uncertainty(raw), raw)


class WithReadout(Classifier):
    """One whose raw outputs are read by another."""

    readout: Classifier

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.readout.log_probs(raw)

    def class_scores(self, raw: Tensor) -> Tensor:
        return self.readout.class_scores(raw)

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return self.readout.loss(raw, labels)

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        return self.readout.uncertainty(raw)

    def nonconformity(self, raw: Tensor) -> dict[str, Tensor]:
        return self.readout.nonconformity(raw)


class SampledClassifier(Classifier):
    """A model whose raw outputs are logits [B, S, N] of S members or draws; it predicts their mean softmax."""

    def log_probs(self, raw: Tensor) -> Tensor:
        return raw.log_softmax(2).logsumexp(1) - math.log(raw.shape[1])

    def class_scores(self, raw: Tensor) -> Tensor:
        # The log of the mean probability follows the one member that is nearest to each class, and stalls
        # once that member is sure. Mean logits keep pulling on all of them.
        return raw.mean(1)

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(raw.transpose(1, 2), labels[:, None].expand(raw.shape[:2]), reduction="none").mean(1)

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        total = entropy(self.log_probs(raw))
        expected = entropy(self.log_probs(raw.flatten(0, 1)[:, None])).view(raw.shape[:2]).mean(1)
        return {"entropy": total, "expected_entropy": expected, "mutual_information": (total - expected).relu()}
