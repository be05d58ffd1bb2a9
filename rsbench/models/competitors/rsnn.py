"""``rsnn``: the Random-Set Neural Network with the paper's belief head."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from rsbench.models.competitor import Blueprint, Options
from rsbench.models.random_sets import BeliefHead, RandomSetNetwork


class BeliefOptions(Options):
    alpha: NonNegativeFloat = 1e-3
    beta: NonNegativeFloat = 1e-3
    clipped: bool = True


class RSNN(RandomSetNetwork):
    name = "rsnn"
    classifies_elements = True
    summary = "Random-Set Neural Network with the paper's belief head"
    options_type: ClassVar[type[Options]] = BeliefOptions

    def build_head(self, width: int, blueprint: Blueprint) -> BeliefHead:
        assert blueprint.focal_sets is not None
        return BeliefHead(width, blueprint.focal_sets, self.options.alpha, self.options.beta, self.options.clipped)

    def divergence(self, clean: Tensor, raw: Tensor) -> Tensor:
        """The sum of the KL divergences between the two beliefs in each set. The loss is a sum over the sets too."""
        return (F.softplus(raw) - F.softplus(clean) - clean.sigmoid() * (raw - clean)).sum(1)

    def confidence(self, raw: Tensor) -> Tensor:
        return self._of_proper_sets(raw).logsumexp(1)

    def outlier_loss(self, raw: Tensor) -> Tensor:
        """The cross-entropy with a belief of 0, which leaves all mass to the set of all classes."""
        return F.softplus(self._of_proper_sets(raw)).sum(1)

    def _of_proper_sets(self, raw: Tensor) -> Tensor:
        """The set of all classes is the last, if it has an output."""
        return raw[:, : len(self.head.membership) - 1]
