"""Units of work that can run anywhere, in batches: each needs only what earlier batches have stored."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from rsbench.core.errors import InputError, JobsFailed
from rsbench.execution.estimate import CostEstimate
from rsbench.execution.executors import JobResult, Local, Slurm

log = logging.getLogger(__name__)
TABLES = "tables"


@dataclass(frozen=True)
class Unit:
    label: str
    """Names it to users and to workers, such as ``attack cnn (seed 0), shard 1``."""
    work: Callable[[], Any] = field(compare=False)
    """Takes from the store what is there, and puts the rest into it."""
    needs: Sequence["Unit"] = field(default=(), compare=False)
    is_stored: Callable[[], bool] = field(default=lambda: False, compare=False)
    """Asked once all that it needs is. In doubt it is not, and the worker then finds its work done."""
    estimate: Callable[[], Iterable[CostEstimate]] = field(default=tuple, compare=False)
    """Of the work that is still to do."""


def batches(units: Iterable[Unit]) -> list[list[Unit]]:
    """These units and all that they need."""
    found: dict[int, list[Unit]] = {}

    @cache
    def depth(unit: Unit) -> int:
        found.setdefault(batch := max((depth(need) + 1 for need in unit.needs), default=0), []).append(unit)
        return batch

    return [found[batch] for batch in range(max(map(depth, units), default=-1) + 1)]


def dispatch(units: Iterable[Unit], job: Callable[[str], Any], executor: Local | Slurm) -> Any:
    """Runs ``job(label)`` for each unit that is not stored. The last job, `TABLES`, gives the result."""
    failed: dict[Unit, JobResult] = {}
    held_up: set[Unit] = set()
    for batch in (*batches(units), None):
        if batch is None and failed:
            break
        batch = batch or [Unit(TABLES, tuple)]
        held_up |= {unit for unit in batch if any(need in failed or need in held_up for need in unit.needs)}
        if ready := [unit for unit in batch if unit not in held_up and not unit.is_stored()]:
            log.info("Jobs to run: %d (%s).", len(ready), ", ".join({unit.label.split()[0]: 0 for unit in ready}))
            results = executor.run([partial(job, unit.label) for unit in ready])
            failed |= {unit: result for unit, result in zip(ready, results, strict=True) if result.error}
    if not failed:
        return results[0].value
    lines = [f"- {unit.label}: {result.error.rstrip('.')}. Its log is {result.log}" for unit, result in failed.items()]
    rest = f"{len(held_up)} more needed them and did not run. " if held_up else ""
    kind = InputError if all(result.is_bad_input for result in failed.values()) else JobsFailed
    raise kind("\n".join(["These jobs failed:", *lines, f"{rest}All other work is kept: run again to resume."]))
