"""``prior-net``: a Dirichlet prior network, trained by the reverse KL (Malinin and Gales 2018, 2019)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional as F

from rsbench.core.course import Batch
from rsbench.models import dirichlet
from rsbench.models.competitor import Options
from rsbench.models.competitors.edl import Activation, EvidentialNetwork


class PriorOptions(Options):
    activation: Activation = "exp"
    precision: PositiveFloat = 100.0
    """The evidence that the target gives to the true class."""
    outlier_weight: NonNegativeFloat = 1.0


class PriorNet(EvidentialNetwork):
    name = "prior-net"
    summary = "A sharp Dirichlet on the data and a flat one on --outliers"
    options_type = PriorOptions
    uses_outliers = True

    def loss(self, raw: Tensor, labels: Tensor, progress: float | Tensor = 1.0) -> Tensor:
        """KL[Dir(α) ‖ Dir(1 + precision·y)]."""
        target = 1 + self.options.precision * F.one_hot(labels, self.n_classes).to(raw)
        return kl_divergence(Dirichlet(self.concentration(raw), False), Dirichlet(target, False))

    def training_loss(self, batch: Batch) -> Tensor:
        assert batch.outliers is not None
        # In one pass, so that batch norm does not give each kind its own statistics.
        inside, outside = batch.run(torch.cat([batch.x, batch.outliers])).chunk(2)
        flat = dirichlet.kl_to_uniform(self.concentration(outside))
        return self.loss(inside, batch.labels).mean() + self.options.outlier_weight * flat.mean()
