"""Which prover a model gets."""

import torch

from rsbench.certification.enumeration import Enumeration
from rsbench.certification.prover import Prover
from rsbench.certification.region import ORDERS
from rsbench.certification.trace import NotCertifiable
from rsbench.certification.trees.prover import TreeProver
from rsbench.core.classifier import Classifier
from rsbench.data.dataset import Split, as_pixels
from rsbench.models.external.adapters import FromEstimator
from rsbench.models.external.wrapper import Wrapped
from rsbench.threats import ThreatGrid


@torch.no_grad()
def prover_for(
    model: Classifier, test: Split, grid: ThreatGrid, device: torch.device
) -> Prover | TreeProver | Enumeration:
    """Refuses a model of which nothing can be proved under this threat."""
    if grid.norm.takes_text:
        return Enumeration(model)
    if isinstance(model, Wrapped) and isinstance(model.module, FromEstimator) and not model.random:
        return TreeProver(model, as_pixels(test.images(), device), grid)
    if grid.norm.order not in ORDERS:
        raise NotCertifiable(f"only trees are proved in {grid.norm.symbol}. For networks, --norm may be linf or l2")
    if grid.domain.swappable:
        raise NotCertifiable("only trees are proved under --swaps")
    prover = Prover(model, x := as_pixels(test[:1].images(), device))
    prover.margin(x, grid, -1)
    return prover
