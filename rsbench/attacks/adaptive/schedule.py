"""How much ``adaptive`` spends, and on what, at each ``--effort``."""

from dataclasses import dataclass

from rsbench.core.choices import Effort


@dataclass(frozen=True)
class Schedule:
    """The first eight are the phases' lengths, in steps or queries. A length of 0 leaves a phase out."""

    untargeted: int = 10
    scout: int = 2
    probe: int = 16
    targeted: int = 15
    shrink: int = 30
    restart: int = 30
    square: int = 120
    polish: int = 15

    budget: int = 200
    """Passes for the last five phases, for each sample that reaches them."""
    reward: int = 1500
    """Further passes for each sample that they break."""
    pilot: float = 0.2
    """The share of the survivors, nearest first, that a phase's first turn tries. Each turn halves it."""
    slack: float = 2.0
    """A phase goes on to the samples whose gap is less than this many times the most that it gained."""
    patience: int = 2
    """A phase stops after this many turns in which no unbroken sample was close enough for it to succeed."""


SCHEDULES: dict[Effort, Schedule] = {
    "quick": Schedule(
        scout=1, probe=8, targeted=10, shrink=20, restart=20, square=60, budget=30, reward=300, pilot=0.05
    ),
    "standard": Schedule(),
    "thorough": Schedule(20, 5, 100, 40, 60, 80, 400, 30, budget=2500, reward=10_000, pilot=0.6, slack=3, patience=4),
}
