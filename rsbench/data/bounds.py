"""``--bounds`` and ``--fixed``: the domain that the user gives the data."""

import json
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rsbench.core.domain import Domain
from rsbench.core.errors import InputError, unknown
from rsbench.data.dataset import HASHED_AT_ONCE, Dataset

_LISTED = 10


def with_domain(dataset: Dataset, bounds: str | None, fixed: tuple[str, ...]) -> Dataset:
    """``bounds`` is the JSON of (low, high). The test samples must lie within them."""
    if bounds is None and not fixed:
        return dataset
    domain, frozen = dataset.domain, _named(dataset, fixed)
    if bounds is not None:
        low, high = (_for_each_feature(np.array(part, float), dataset.shape) for part in json.loads(bounds))
        if (low > high).any():
            raise InputError(
                f"--bounds has a lower bound above the upper for {_called(dataset, (low > high).nonzero())}."
            )
        frozen |= set((low == high).nonzero()[:, 0].tolist())
        _check_inside(dataset, low, high, frozen)
        is_uniform = len(low.unique()) == len(high.unique()) == 1
        domain = Domain(float(low[0]), float(high[0]), (), True) if is_uniform else Domain(low, high, (), True)
    if len(frozen) == math.prod(dataset.shape):
        raise InputError("--bounds and --fixed leave no feature that may move.")
    note = f"These features never move: {_called(dataset, torch.tensor(sorted(frozen)))}." if frozen else ""
    return replace(
        dataset, given_domain=replace(domain, fixed=tuple(sorted(frozen))), note=f"{dataset.note} {note}".strip()
    )


def _named(dataset: Dataset, fixed: tuple[str, ...]) -> set[int]:
    """By a table's column names; else by their places, from 0, in the flattened input."""
    if dataset.features:
        constant = dataset.scale.constant if dataset.scale else []  # which are left out, and so never move
        if strange := sorted(set(fixed) - {*dataset.features, *constant}):
            raise unknown("column in --fixed", strange[0], dataset.features)
        return {place for place, name in enumerate(dataset.features) if name in fixed}
    count = math.prod(dataset.shape)
    if strange := [name for name in fixed if not (name.isdecimal() and int(name) < count)]:
        raise InputError(f"--fixed takes the numbers of features, from 0 to {count - 1}, not {strange[0]!r}.")
    return set(map(int, fixed))


def _for_each_feature(values: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Flat, in float32 as the data is. A vector may also have a value for each channel, the first axis."""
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
    found = places.flatten().tolist()
    names = [repr(dataset.features[k]) if dataset.features else f"feature {k}" for k in found[:_LISTED]]
    return ", ".join(names) + (f" and {len(found) - _LISTED} more" if len(found) > _LISTED else "")
