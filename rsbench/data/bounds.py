"""The domain of the data: ``--bounds`` and ``--fixed``, and for a table the constraints on its rows."""

import json
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rsbench.core.domain import Domain
from rsbench.core.errors import InputError, listed
from rsbench.core.lexicon import Lexicon
from rsbench.data.dataset import HASHED_AT_ONCE, Dataset, RowRules
from rsbench.data.layout import EVERY_COLUMN, Layout
from rsbench.data.possible_rows import PossibleRows


def with_domain(
    dataset: Dataset, bounds: str | None, fixed: tuple[str, ...], rules: RowRules, lexicon: Lexicon | None = None
) -> Dataset:
    """``bounds`` is the JSON of (low, high). The test samples must lie within them."""
    rows = PossibleRows(dataset, dataset.layout, rules) if dataset.layout else None
    if not rows and (asked := [name for name, value in vars(rules).items() if value and value != (EVERY_COLUMN,)]):
        raise InputError(f"--{asked[0].replace('_', '-')} serves the rows of a table, and {dataset.name} is none.")
    if dataset.kind == "text":
        if bounds or fixed:
            raise InputError("--bounds and --fixed serve numbers. Name the words that may not change with --keep.")
        return replace(dataset, given_domain=replace(dataset.domain, lexicon=lexicon or Lexicon()))
    domain, frozen = dataset.domain, rows.features_of(fixed, "--fixed") if rows else _numbered(dataset, fixed)
    if bounds is not None:
        low, high = (_limit(np.array(part, float), k, dataset) for k, part in enumerate(json.loads(bounds)))
        if (low > high).any():
            raise InputError(
                f"--bounds has a lower bound above the upper for {_called(dataset, (low > high).nonzero())}."
            )
        frozen |= set((low == high).nonzero()[:, 0].tolist())
        _check_inside(dataset, low, high, frozen)
        is_uniform = len(low.unique()) == len(high.unique()) == 1
        domain = Domain(float(low[0]), float(high[0]), (), True) if is_uniform else Domain(low, high, (), True)
    domain = replace(domain, fixed=tuple(sorted(frozen)))
    note = f"These features never move: {_called(dataset, torch.tensor(domain.fixed))}." if frozen else ""
    if rows and rows.are_constrained:
        domain, note = rows.constrained(domain)
    if frozen and len(domain.fixed) == math.prod(dataset.shape) and not domain.swappable:
        raise InputError("--bounds and --fixed leave no feature that may move.")
    return (
        replace(dataset, given_domain=domain, note=f"{dataset.note} {note}".strip()) if domain.recorded() else dataset
    )


def _numbered(dataset: Dataset, fixed: tuple[str, ...]) -> set[int]:
    """By their places, from 0, in the flattened input."""
    count = math.prod(dataset.shape) if fixed else 0
    if strange := [name for name in fixed if not (name.isdecimal() and int(name) < count)]:
        raise InputError(f"--fixed takes the numbers of features, from 0 to {count - 1}, not {strange[0]!r}.")
    return set(map(int, fixed))


def _limit(values: np.ndarray, side: int, dataset: Dataset) -> Tensor:
    """Flat, in float32 as the data is. A vector may also have a value for each channel, the first axis."""
    shape, layout = dataset.shape, dataset.layout
    if layout and not layout.is_number.all():
        values = _of_numbers(values, side, layout)
    if values.ndim == 1 and len(values) == math.prod(shape):
        values = values.reshape(shape)
    elif values.ndim == 1 and len(values) == shape[0] > 1:
        if shape[0] == shape[-1]:
            raise InputError(f"--bounds could be meant for the first or the last axis of {shape}. Give it all axes.")
        values = values.reshape(-1, *[1] * (len(shape) - 1))
    try:
        return torch.tensor(np.broadcast_to(values, shape), dtype=torch.float32).flatten()
    except ValueError as error:
        raise InputError(
            f"--bounds has {values.size} values for inputs of shape {shape}. Give one pair for all, or one for each."
        ) from error


def _of_numbers(values: np.ndarray, side: int, layout: Layout) -> np.ndarray:
    """[F], from a value for each column or each column of numbers. The other features lie between 0 and 1."""
    is_number, values = np.array([column.is_number for column in layout.columns]), values.ravel()
    if len(values) not in (1, is_number.sum(), len(is_number)):
        raise InputError(
            f"--bounds has {len(values)} values. Give one pair for all, or one for each of the {is_number.sum()} "
            f"columns of numbers: {listed([column.name for column in layout.columns if column.is_number])}."
        )
    found = np.full(len(layout.features), float(side))
    found[layout.is_number] = values[is_number] if len(values) == len(is_number) else values
    return found


def _check_inside(dataset: Dataset, low: Tensor, high: Tensor, frozen: set[int]) -> None:
    for start in range(0, len(dataset.test), HASHED_AT_ONCE):
        x = dataset.test[start : start + HASHED_AT_ONCE].images().flatten(1)
        outside = (x < low) | (x > high)
        outside[:, [*frozen]] = False
        if outside.any():
            row, place = outside.nonzero()[0]
            raise InputError(
                f"{dataset.name} has the value {x[row, place]:.8g} in {_called(dataset, place)}, outside its --bounds "
                f"of {low[place]:.8g} to {high[place]:.8g}. Widen them; inf is no bound."
            )


def _called(dataset: Dataset, places: Tensor) -> str:
    names = dataset.scale.names if dataset.scale else dataset.layout and dataset.layout.features
    found = places.flatten().tolist()
    return listed([names[k] for k in found]) if names else listed(found, "feature {}")
