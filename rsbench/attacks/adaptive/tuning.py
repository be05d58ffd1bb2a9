"""What ``adaptive`` does differently in each norm. The defaults are those of L∞, and serve any new one."""

from dataclasses import dataclass

from rsbench.threats import L0, L1, L2, Patch, Threat

_STARTS = (1e-5, 0.7, 1), (0.1, 0.3, 1), (1e-5, 0.3, 1), (0.01, 1, 1)


@dataclass(frozen=True)
class Tuning:
    cost: float = 1.0
    """Roughly, over that in L∞."""
    first_step: float = 1.0
    """Of a run, in ε."""
    softness: float = 0.25
    """The width of the soft ReLUs. Where a few features can change by much, units far from their kink matter."""
    is_discrete: bool = False
    """Whether the choice of features is what counts, so that a gradient is only a rough guide."""
    min_norm_cutoff: float = 0.0
    """If above 0, each sample's smallest example is sought, for as long as one is known under so many ε."""
    cycles: int = 1
    """How often that search goes through the target classes."""
    run_length: float = 1.0
    """Of its runs, over the schedule's."""
    starts: tuple[tuple[float, float, float], ...] = _STARTS
    """Its runs in turn: λ, the step in widths of a feature's range, and the first share that penalises L1."""
    restart_step: float = 2.0
    """The first step of a restart, in ε."""


_TUNINGS: dict[type[Threat], Tuning] = {
    L2: Tuning(2, 3.0, 0.7, False, 1.2, 1, 0.5, ((1e-5, 0.7, 0), (1e-5, 0.7, 0.6), (1e-5, 0.3, 0), (1e-5, 1, 0.3))),
    L1: Tuning(4, softness=0.7, min_norm_cutoff=1.6),
    L0: Tuning(6, 1.0, 0.7, True, 2.1, cycles=2, starts=tuple((weight, step, 0.5) for weight, step, _ in _STARTS)),
    Patch: Tuning(20, softness=0.7),
}


def tuning_of(norm: type[Threat]) -> Tuning:
    return _TUNINGS.get(norm, Tuning())
