"""``pgd-repaired``, the audit's control: ``pgd`` with nothing changed but the loss and the gradient."""

import torch
from torch import Tensor

from rsbench.attacks import objectives
from rsbench.attacks.arena import Arena
from rsbench.attacks.contest import Attack
from rsbench.attacks.gradient import pgd_sizes, sweep
from rsbench.attacks.target import Look
from rsbench.attacks.trials import with_repair
from rsbench.core.classifier import lead


def _pgd_repaired(arena: Arena) -> None:
    """It flags the survivors whose class scores it did turn to a wrong class."""
    arena = with_repair(arena)
    turned = torch.zeros_like(arena.labels, dtype=torch.bool)

    def watch(these: Tensor, points: Tensor, look: Look) -> None:
        turned[these] |= lead(look.scores, arena.labels[these]) > 0

    sweep(arena, objectives.log_odds(arena.labels), pgd_sizes(arena.knobs.steps), watch)
    arena.tally.flag("scores_only", arena.rows, turned & (arena.judge.level == len(arena.grid)))


CONTROL = Attack("pgd-repaired", _pgd_repaired, lambda knobs, points: 2 * knobs.steps * points, reads=("steps",))
