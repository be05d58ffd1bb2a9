"""The ε at which a stored result, or its witnesses, break each row under any norm, and the ε that is proved."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.ledger import Record, credited, smallest_eps
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError
from rsbench.storage import keys
from rsbench.storage.store import Entry, Store
from rsbench.threats import NORMS, Ball, ThreatGrid, find_norm


def sizes_of(z: Tensor, x: Tensor, is_example: Tensor, grid: ThreatGrid) -> dict[str, Tensor]:
    """The tensors that record them under their own threat, and in every norm."""
    points = grid.norm.apply(x, z)
    return {
        keys.size(name): norm.size(z if norm is grid.norm else points, x, grid.domain).masked_fill(
            ~is_example, torch.inf
        )
        for name, norm in NORMS.items()
        if norm is grid.norm or (issubclass(norm, Ball) and not grid.norm.takes_text)
    }


def grid_of(stage: Mapping[str, Any], eps: Sequence[str]) -> ThreatGrid:
    """``stage`` is a manifest's record."""
    norm, domain = find_norm(stage["settings"]["norm"]), Domain.from_record(stage["data"])
    return ThreatGrid(norm, tuple(map(Fraction, eps)), domain)


def eps_holding(sizes: Tensor, grid: ThreatGrid) -> np.ndarray:
    """[B]: the grid's least ε whose ball holds a point of each size, or infinity."""
    return np.array([*map(float, grid.eps), np.inf])[grid.levels_of(sizes).cpu().numpy()]


def claimed_eps(entry: Entry) -> np.ndarray:
    """[rows]: on the grid that its attack was given."""
    grid = [*map(Fraction, entry.card["eps"])]
    if "levels" in entry.tensors:
        return np.array(grid, float)[entry.tensors["levels"].numpy()]
    return smallest_eps(grid, entry.tensors["broken"].numpy())


def broken_at(entry: Entry, made_for: str, norm: str, grid: ThreatGrid) -> tuple[str, np.ndarray]:
    """(the attack to credit, each row's ε in ``norm``). An entry without sizes counts in its own norm only."""
    sizes = entry.tensors.get(keys.size(norm), torch.full(entry.tensors["rows"].shape, torch.inf))
    attack, eps = entry.card["attack"], eps_holding(sizes, grid)
    return (attack, np.minimum(eps, claimed_eps(entry))) if made_for == norm else (credited(attack, made_for), eps)


def under_any_norm(store: Store, kind: str, subject: str, seed: int) -> Iterator[tuple[Entry, str]]:
    """The results or the witnesses, one in memory at a time, each with the norm that it was made for."""
    for norm in NORMS:
        namespace = keys.of_subject(kind, subject, norm, seed)
        yield from ((entry, norm) for key in store.list_keys(namespace) if (entry := store.get(namespace, key)))


def enter_proofs(record: Record, store: Store, namespace: str, rows: slice) -> None:
    known, by = record.proved[rows], record.proved_by[rows]
    for entry in store.entries(namespace):
        proved, method = (entry.tensors[name].numpy()[: len(known)] for name in ("proved", "method"))
        better = ~np.isnan(proved) & ~(proved <= known)
        known[better], by[better] = proved[better], method[better]


def check_proofs(record: Record, store: Store) -> None:
    """The error is of the kind that no stage passes over."""
    if (both := (record.proved > 0) & (record.ledger.eps <= record.proved)).any():
        row = both.argmax()
        raise InputError(
            f"Test sample {record.index[row]} of {record.model} is proved up to ε = {record.proved[row]:g}, and yet "
            f"{record.ledger.by[row]} broke it at {record.ledger.eps[row]:g}. So this model's proofs are unsound: "
            f"please report it. To go on without them, remove {store.root / 'proofs'}."
        )
