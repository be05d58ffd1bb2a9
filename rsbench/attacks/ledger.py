"""What is known of one model's samples: each attack's results, and the ledger that is derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

WORST_CASE = "worst-case"
BY_UNCERTAINTY = "uncertainty"
"""Is credited with the wrong answers that the attacks on uncertainty find."""
CHECKS = "checks"
RESERVED = (WORST_CASE, BY_UNCERTAINTY, "clean", CHECKS)


class Ledger:
    """Each sample's smallest ε known to break it, and the attack that did. The order of entries changes nothing."""

    def __init__(self, wrong_when_clean: np.ndarray) -> None:
        self.eps = np.where(wrong_when_clean, 0.0, np.inf)
        self.by = np.full(len(self.eps), "", dtype=object)

    def enter(self, attack: str, rows: slice, found: np.ndarray) -> None:
        """``found`` has each row's smallest ε. Of two attacks that tie, the first by name is credited."""
        known, by = self.eps[rows], self.by[rows]
        better = (found < known) | ((found == known) & (attack < by))
        known[better], by[better] = found[better], attack

    def broken(self, grid: Sequence[Fraction]) -> np.ndarray:
        """[n, len(grid)] bool: the worst case, which can only grow with ε."""
        return self.eps[:, None] <= np.array(grid, dtype=float)


def credited(attack: str, norm: str) -> str:
    """For an example that counts beyond the threat that it was made for."""
    return f"{attack} ({norm})"


def smallest_eps(grid: Sequence[Fraction], broken: np.ndarray) -> np.ndarray:
    """[n]: the first ε at which each row of ``broken`` is true, or infinity."""
    return np.where(broken, np.array(grid, dtype=float), np.inf).min(1, initial=np.inf)


@dataclass
class AttackRecord:
    broken: np.ndarray
    """[n, G] bool, over the whole grid. A sample that is wrong when clean is broken throughout."""
    forwards: int = 0
    backwards: int = 0
    seconds: float = 0.0
    flags: dict[str, int] = field(default_factory=dict)
    """How many samples raised each flag."""
    targets: np.ndarray | None = None
    """[n], of a targeted attack: −1 where a sample is of the target class, or wrong when clean."""
    stalled: int = 0
    """How many samples it could not move, for lack of a gradient or of a valid point."""


@dataclass
class Record:
    """One model under one seed. Arrays are [n], in the order of the test split."""

    model: str
    seed: int
    index: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    """−1 for a tie, a NaN or a rejection."""
    nan_outputs: int
    ledger: Ledger
    attacks: dict[str, AttackRecord] = field(default_factory=dict)
    class_names: Sequence[str] = ()
    paths: Sequence[str] | None = None
    weights: str = ""
    """The same for two seeds only if they attack one checkpoint."""
    wrong_accepted: Ledger | None = None
    """Of a model that may abstain. Its ``ledger`` also counts the samples that it rejects when clean."""
    unfinished: Sequence[str] = ()
    """The attacks that the time limit cut short."""
    other_costs: dict[str, tuple[int, int, float]] = field(default_factory=dict)
    """The (forwards, backwards, seconds) of work that has no row of results."""
    proved: np.ndarray = field(init=False)
    """The largest ε at which each sample is proved to stay right. NaN where that was never tried."""
    proved_by: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.proved, self.proved_by = np.full(len(self.labels), np.nan), np.zeros(len(self.labels), int)

    def certified(self, grid: Sequence[Fraction]) -> np.ndarray | None:
        """[len(grid)]: the share that is proved, if every sample was tried."""
        is_proved = (self.proved[:, None] >= np.array(grid, float)) & ~self.wrong[:, None]
        return None if np.isnan(self.proved).any() else is_proved.mean(0)

    @property
    def untested(self) -> int:
        """How many of the samples that are right when clean even the most mobile of its attacks could not move."""
        return min([int((~self.wrong).sum()), *(one.stalled for one in self.attacks.values() if one.targets is None)])

    @property
    def wrong(self) -> np.ndarray:
        """When clean."""
        return self.predictions != self.labels
