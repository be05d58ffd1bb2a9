"""What the audit knows of one model at one ε. Arrays are [n], over the audited images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rsbench.attacks.ledger import Record

CONVENTIONAL = ("pgd-own", "pgd")


class Symptoms(NamedTuple):
    """At the point where the reported attack starts. An image that is wrong when clean has none."""

    gradient_norm: np.ndarray
    """L2, of the loss that the attack follows. NaN for an image that is wrong when clean."""
    dead: np.ndarray
    """That gradient is zero, NaN or unavailable."""
    stepped: np.ndarray
    """It is dead because something on its way has no derivative."""
    saturated: np.ndarray
    """It is dead, or the outputs are pinned, although the scores before them move."""
    rounded: np.ndarray
    """The true class's probability rounds to 1 in float32, which robs the cross-entropy of half its gradient."""
    slope_error: np.ndarray
    """Of the gradient against a finite difference, relative. NaN where there is no gradient."""


class Planted(NamedTuple):
    tried: int = 0
    found: int = 0
    found_by_noise: int = 0
    why_not: str = ""


class Path(NamedTuple):
    """[k, T]: along the straight lines from k images to their adversarial examples."""

    loss: np.ndarray
    margin: np.ndarray


@dataclass(frozen=True)
class Attacked:
    record: Record
    """Over the audit's grid."""
    level: int
    """The place in that grid of the ε that is judged."""
    unbroken: np.ndarray
    """Not broken by any attack."""
    longer: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Survives ``pgd`` with twice the steps."""
    doubled: dict[str, np.ndarray] = field(default_factory=dict)
    """Survives each conventional attack at twice ε. Empty if ε spans the domain already."""
    unbounded: dict[str, np.ndarray] = field(default_factory=dict)

    def survivors(self, attack: str) -> np.ndarray:
        return ~self.record.attacks[attack].broken[:, self.level]

    @cached_property
    def right(self) -> np.ndarray:
        return self.record.predictions == self.record.labels

    @cached_property
    def attack(self) -> str:
        """The conventional attack with the higher accuracy, which is the one that would be published."""
        return max(CONVENTIONAL, key=lambda name: self.survivors(name).sum())

    @cached_property
    def reported(self) -> np.ndarray:
        return self.survivors(self.attack)

    @cached_property
    def plateau(self) -> float:
        """The accuracy at which that attack levels off as ε grows."""
        return float(self.unbounded[self.attack].mean())

    @cached_property
    def missed(self) -> np.ndarray:
        return self.reported & ~self.unbroken


def most_wrong(record: Record, grid: Sequence[Fraction]) -> Attacked:
    """At the ε where the conventional attacks miss the most samples; of several, the largest."""
    unbroken = ~record.ledger.broken(grid)
    each = [Attacked(record, level, unbroken[:, level]) for level, eps in enumerate(grid) if eps]
    return max(reversed(each), key=lambda attacked: attacked.missed.sum())


@dataclass(frozen=True)
class Evidence:
    attacked: Attacked
    symptoms: Symptoms
    planted: Planted
    path: Path
    gives_probabilities: bool
    random: bool
    depends_on_batch: bool
    optimises: bool
    """Whether it takes gradients in its own forward pass."""
    votes: bool
