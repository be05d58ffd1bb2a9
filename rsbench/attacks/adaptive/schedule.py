"""How long each phase of ``adaptive`` is, and how much it may spend, at each effort."""

from dataclasses import dataclass, replace

from rsbench.core.choices import Effort

_STILL_BREAKING = 0.005


def is_still_breaking(broken: int, samples: int) -> bool:
    """Whether a round that broke so many shows that more would break more."""
    return broken > max(1, _STILL_BREAKING * samples)


@dataclass(frozen=True)
class Schedule:
    """The first eight are the phases' lengths, in steps or queries. A length of 0 leaves a phase out."""

    untargeted: int = 10
    screening: int = 1
    probe: int = 16
    targeted: int = 10
    restarts: int = 16
    square: int = 120
    shrink: int = 0
    polish: int = 0

    max_passes: int = 80
    """For each survivor. Once they are spent, only a round that still breaks samples is followed by another."""
    passes_per_success: int = 1500
    """Further passes for each sample that they break beyond the usual few, which shows many local optima."""
    runs: float = 0.5
    """Side by side in a first batch, for each survivor."""
    fewest_runs: int = 4
    """In a batch. A handful of survivors gets the passes of twice as many."""
    slack: float = 2.0
    """A phase goes on to the samples whose gap is less than this many times the most that it gained."""
    patience: int = 1
    """A phase stops after this many rounds in which no unbroken sample was close enough for it to succeed."""
    stops_early: bool = False
    """Whether `max_passes` ends the rounds even while they break samples."""
    targets: int = 1000
    """Among over ten classes, the most targets of a sample whose distance is measured."""
    subsets: int = 2000
    """Queries of the last search, for a table with constraints, and for rows and signals of a black box."""
    acceptance: tuple[int, int] = (3, 40)
    """The targets, and the steps towards each, of the last phase for a model that may abstain."""
    minimum_norm: tuple[int, int] = (11, 100)
    """The runs, and the steps of each, of the search for the smallest example."""
    places: int = 1024
    """About how many places of a patch are tried at first."""

    def with_longer_runs(self) -> "Schedule":
        """With a repair, in L0 or on a rough surface, a gradient is only a rough guide."""
        return replace(
            self.for_sparse_changes(),
            screening=2 * self.screening,
            targeted=2 * self.targeted,
            restarts=2 * self.restarts,
            square=4 * self.square,
            max_passes=2 * self.max_passes,
            runs=2 * self.runs,
        )

    def for_sparse_changes(self) -> "Schedule":
        """Where a few features can change by much, there are many local optima, and the gradient points to few."""
        wider = replace(self, fewest_runs=8 * self.fewest_runs, patience=self.patience + 1)
        return replace(wider, shrink=self.restarts, polish=self.restarts)

    def for_noise(self) -> "Schedule":
        """On a random model, Square only fits the few draws that it sees. Fewer, longer runs average it out."""
        fewer = replace(self, runs=0.6 * self.runs, max_passes=self.max_passes // 2)
        return replace(fewer, untargeted=2 * self.untargeted, probe=0, square=0)


SCHEDULES: dict[Effort, Schedule] = {
    "quick": Schedule(
        probe=8, targeted=6, restarts=8, square=60, max_passes=20, passes_per_success=300, runs=0.3, fewest_runs=2,
        stops_early=True, targets=100, subsets=300, acceptance=(2, 20), minimum_norm=(2, 70), places=64,
    ),
    "standard": Schedule(),
    "thorough": Schedule(
        20, 5, 100, 40, 50, 400, 50, max_passes=2500, passes_per_success=10_000, runs=2, fewest_runs=32, slack=3,
        patience=4, targets=50_000, subsets=10_000, acceptance=(9, 100), minimum_norm=(20, 250), places=8192,
    ),
}  # fmt: skip
