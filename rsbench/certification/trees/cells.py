"""The values of each column that the trees cannot tell apart.

Between an attack's float32 point and a split lie the table's units, the rounding of whole numbers, a pipeline's steps
and the library's own rounding. So no threshold is converted. Where a split's answer changes is found by bisection over
the float32 values, through all of those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rsbench.certification.trace import NotCertifiable
from rsbench.certification.trees.ensemble import Ensemble
from rsbench.core.constraints import Categories

_GRID, _VALUES_AT_ONCE = 257, 2**22
Inputs = Callable[[np.ndarray], np.ndarray]
"""From flat float32 points [n, F] to the trees' inputs [n, D]."""


class Cells(NamedTuple):
    """Of one number or category."""

    splits: np.ndarray
    """Those that depend on it."""
    goes_left: np.ndarray
    """[cells, splits] bool."""
    starts: np.ndarray
    """[cells]: a number's first value in each, ascending; or a category's states."""


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _varied(inputs: Inputs, base: np.ndarray, place: int, values: np.ndarray) -> np.ndarray:
    parts = []
    for some in np.array_split(values, 1 + len(values) * len(base) // _VALUES_AT_ONCE):
        rows = np.tile(base, (len(some), 1))
        rows[:, place] = some
        parts.append(inputs(rows))
    return np.concatenate(parts)


def cells_of_number(
    ensemble: Ensemble, inputs: Inputs, base: np.ndarray, place: int, seen: np.ndarray, name: str
) -> Cells:
    """``base`` is a row in which it is not empty. ``seen`` holds the data's values, and both ends of the range."""
    values = np.unique(np.r_[seen, np.linspace(seen.min(), seen.max(), _GRID)].astype(np.float32))
    found = _varied(inputs, base, place, values)
    own = np.flatnonzero(_differ(found, found[:1]).any(0))
    splits = np.flatnonzero(np.isin(ensemble.inputs, own))
    steps = np.diff(np.nan_to_num(found[:, ensemble.inputs[splits]]), axis=0)  # a sparse matrix's 0 may be missing
    if ((steps > 0).any(0) & (steps < 0).any(0)).any() or np.isin(splits, [*ensemble.sets]).any():
        raise NotCertifiable(f"it reads {name} as a category. Name that column in --categorical, or in --fixed")
    tests = np.unique(np.r_[np.c_[ensemble.inputs[splits], ensemble.thresholds[splits]], np.c_[own, 0 * own]], axis=0)
    columns, thresholds = np.repeat(tests[:, 0].astype(int), 2), np.repeat(tests[:, 1], 2)
    is_strict = np.arange(len(columns)) % 2 == 0

    def is_below(rows: np.ndarray) -> np.ndarray:
        rows = np.nan_to_num(rows)
        return np.where(is_strict, rows < thresholds, rows <= thresholds)

    sides = is_below(found[:, columns])
    after = (sides != sides[0]).argmax(0)  # 0 where the range lies on one side
    low, high = _ranks(values[np.maximum(after - 1, 0)]), _ranks(values[after])
    while (high - low > 1).any():
        middle = (low + high) // 2
        tried, which = np.unique(middle, return_inverse=True)
        is_same = is_below(_varied(inputs, base, place, _of_ranks(tried))[which, columns]) == sides[0]
        low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
    starts = np.unique(np.r_[values[0], _of_ranks(high)])
    goes_left = ensemble.goes_left(_varied(inputs, base, place, starts), splits)
    is_new = np.r_[True, (goes_left[1:] != goes_left[:-1]).any(1)]
    return Cells(splits, goes_left[is_new], starts[is_new])


def cells_of_category(ensemble: Ensemble, inputs: Inputs, rows: np.ndarray, states: np.ndarray) -> Cells:
    """``rows`` differ only in having each of its ``states``."""
    found = inputs(rows)
    splits = np.flatnonzero(np.isin(ensemble.inputs, np.flatnonzero(_differ(found, found[:1]).any(0))))
    return Cells(splits, ensemble.goes_left(found, splits), states)


def states_of(categories: Categories, group: int) -> np.ndarray:
    return np.array([state for own, state in categories.choices if own == group])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the float32 values, with none between neighbours."""
    return np.sign(values).astype(np.int64) * np.abs(values).view(np.int32)


def _of_ranks(ranks: np.ndarray) -> np.ndarray:
    return np.sign(ranks).astype(np.float32) * np.abs(ranks).astype(np.int32).view(np.float32)
