"""``pgd-repaired``, the audit's control: ``pgd`` with nothing changed but the loss and the gradient."""

from dataclasses import replace

import torch
from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.gradient import pgd
from rsbench.attacks.losses import log_odds
from rsbench.attacks.oracle import Response
from rsbench.attacks.registry import ATTACKS
from rsbench.attacks.select_repair import with_repair
from rsbench.core.classifier import margin_against


def _pgd_repaired(context: AttackContext) -> None:
    """It flags the survivors whose class scores it did turn to a wrong class."""
    turned = torch.zeros_like(context.labels, dtype=torch.bool)

    def see(rows: Tensor, points: Tensor, response: Response) -> None:
        turned[rows] |= margin_against(response.scores, context.labels[rows]) > 0

    pgd(with_repair(context), log_odds, see)
    context.counter.flag("scores_only", context.rows, turned & (context.judge.level == len(context.grid)))


CONTROL = replace(ATTACKS["pgd"], name="pgd-repaired", run=_pgd_repaired, version="2")
