"""``--dry-run``: the work that is still to do, with its likely cost."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from rsbench.data.cache import Pictures
from rsbench.data.dataset import Split

_REPORT_SECONDS = 2  # for each stage; measured on two cores, not probed


class CostEstimate(NamedTuple):
    stage: str
    model: str
    seed: int | None
    work: str
    passes: int
    seconds: float
    memory_bytes: int
    disk_bytes: int
    reads: Sequence[Split] = ()


COLUMNS = list(CostEstimate._fields[:-1])


@dataclass(frozen=True, repr=False)
class DryRun:
    """``work`` has a row for each piece still to do. Printing it gives the table and the totals."""

    work: pd.DataFrame
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        work = self.work
        if work.empty:
            return "Nothing is left to do: the run folder holds all of this work."
        shown = work[COLUMNS[:4]].assign(
            seed=work["seed"].astype("string").fillna(""),
            passes=work["passes"].map(lambda count: f"{float(f'{count:.2g}'):,.0f}"),
            time=work["seconds"].map(_duration),
            memory=work["memory_bytes"].map(_size),
            disk=work["disk_bytes"].map(_size),
        )
        total = (
            f"In all about {_duration(work['seconds'].sum())}, {_size(work['memory_bytes'].max())} of memory beside "
            f"PyTorch's own, and {_size(work['disk_bytes'].sum())} of disk. Nothing was run or written."
        )
        return "\n".join([shown.to_string(index=False, na_rep=""), "", total, *self.notes])


def dry_run(costs: Sequence[CostEstimate], stages: int) -> DryRun:
    if costs:
        report = CostEstimate("report", "", None, "tables, figures", 0, _REPORT_SECONDS * stages, 0, 2**20)
        costs = [*_decoding([split for cost in costs for split in cost.reads]), *costs, report]
    notes = ["Expect the time to be right within a factor of three."]
    if any(cost.stage == "budget" and "umap" in cost.work for cost in costs):
        notes.append("UMAP compiles on its first use after an install, which adds up to a minute.")
    return DryRun(pd.DataFrame([cost[:-1] for cost in costs], columns=COLUMNS).astype({"seed": "Int64"}), tuple(notes))


def _decoding(splits: Sequence[Split]) -> Iterator[CostEstimate]:
    """Of the largest part that is read of each folder."""
    for split in {id(split.read): split for split in sorted(splits, key=len)}.values():
        if isinstance(split.read, Pictures):
            few, started = split.index[:: math.ceil(len(split) / 16)], time.perf_counter()
            size = Pictures(split.read.files, split.read.decoder, None)(few).nbytes // len(few) * len(split)
            seconds = (time.perf_counter() - started) / len(few) * len(split)
            work = f"decode at most {len(split)} images"
            yield CostEstimate("data", "", None, work, 0, seconds, 0, size * split.read.is_large)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
