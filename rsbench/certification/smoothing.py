"""Randomised smoothing (Cohen et al. 2019): the class that a model gives most often under Gaussian noise.

That classifier is known only through draws, so each certificate and each break is a test that may be wrong.
"""

from dataclasses import dataclass

import scipy
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.losses import input_gradient
from rsbench.core.classifier import attack_draws, decide, margin_against
from rsbench.core.compute import full_precision
from rsbench.threats import ThreatGrid

FAILURE = 0.001
"""The most that the probability of a false certificate, or of a false break, can be."""
_CHOOSING_DRAWS, _TESTING_DRAWS = 100, 1000
_ATTACK_STEPS, _ATTACK_DRAWS = 10, 32


def certified_radius(wins: int, draws: int, sigma: float) -> float:
    """σ·Φ⁻¹ of the Clopper-Pearson lower bound on the class's probability. It is negative if that is under a half."""
    return sigma * float(scipy.stats.norm.ppf(scipy.stats.beta.ppf(FAILURE, wins, draws - wins + 1) if wins else 0))


@dataclass(frozen=True)
class Smoothed:
    """Each method takes one sample [1, ...]. The noise is never clipped."""

    base: DeployedModel
    sigma: float
    generator: torch.Generator

    def _noise(self, x: Tensor, count: int) -> Tensor:
        return self.sigma * torch.randn(count, *x.shape[1:], generator=self.generator).to(x)

    def votes(self, x: Tensor, draws: int) -> Tensor:
        """[N]. A tie, a NaN or a rejection is a vote for no class."""
        counts = torch.zeros(self.base.model.n_classes, dtype=torch.long)
        for start in range(0, draws, size := self.base.batcher.size):
            log_probs, excess = self.base.answers(x + self._noise(x, min(size, draws - start)))
            classes = decide(log_probs).masked_fill(excess > 0, -1).cpu()
            counts += classes[classes >= 0].bincount(minlength=len(counts))
        return counts

    def radius(self, x: Tensor, label: int, draws: int) -> float:
        """Within which its answer is ``label``, in L2. Negative if it abstains or gives another."""
        is_chosen = int(self.votes(x, _CHOOSING_DRAWS).argmax()) == label
        return certified_radius(int(self.votes(x, draws)[label]) if is_chosen else 0, draws, self.sigma)

    def is_wrong(self, x: Tensor, label: int, tests: int) -> bool:
        """Whether fresh draws show another class to be more probable. A sample's ``tests`` share the `FAILURE`."""
        if (other := int(self.votes(x, _CHOOSING_DRAWS).argmax())) == label:
            return False
        won, lost = self.votes(x, _TESTING_DRAWS)[[other, label]].tolist()
        return bool(scipy.stats.binom.sf(won - 1, won + lost, 0.5) <= FAILURE / tests)

    def broken_at(self, x: Tensor, label: int, grid: ThreatGrid, levels: range) -> int | None:
        """The first level at which PGD on the mean probability (Salman et al. 2019) finds a point that `is_wrong`."""
        for level in levels if self.base.model.differentiable else ():
            threat, point = grid.around(x, level), x
            for _ in range(_ATTACK_STEPS):
                threat, point = threat.advance(point, self._gradient(point, label), 2.5 / _ATTACK_STEPS)
            point, inside = grid.rounded_inward(point, x, torch.tensor([level], device=x.device))
            if inside.all() and self.is_wrong(point, label, len(grid) + 1):
                return level
        return None

    def _gradient(self, x: Tensor, label: int) -> Tensor:
        model, x = self.base.model, x.detach().requires_grad_()
        draws = attack_draws(1, self.generator) if model.random else []
        with torch.enable_grad(), full_precision(x.device):
            noisy = (x + self._noise(x, _ATTACK_DRAWS)).split(1 if model.depends_on_batch else self.base.batcher.size)
            mean = torch.cat([model.class_scores(model(part, draws)) for part in noisy]).log_softmax(1).logsumexp(0)
            return input_gradient(margin_against(mean[None], torch.tensor([label], device=x.device)), x).nan_to_num(0.0)
