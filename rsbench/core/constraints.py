"""What makes a changed row a possible one. Every method takes flat batches [B, F] of rows ``x`` and their points."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.compute import constants

Places = tuple[int, ...]
_ROUNDING, _RELATIVE_ROUNDING = 4e-7, 1.5e-6  # of a change that was worked out in float32


@dataclass(frozen=True)
class Constraint:
    def limits(self, x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """It may narrow each feature's range, which every attack and proof then keeps to."""
        return low, high

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        """To points that it allows, and never further from ``x``."""
        return points

    def holds(self, x: Tensor, points: Tensor) -> Tensor:
        """[B] bool, for points within the limits."""
        return (self.project(x, points) == points).all(1)

    def recorded(self) -> dict[str, Any]:
        return {"kind": type(self).__name__} | {
            one.name: getattr(self, one.name) for one in fields(self) if one.compare
        }


def _index(places: Any, like: Tensor) -> Tensor:
    return constants(places, torch.long, like.device)


@dataclass(frozen=True)
class OneWay(Constraint):
    up: Places
    down: Places

    def limits(self, x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        up, down = _index(self.up, x), _index(self.down, x)
        return low.index_copy(1, up, x[:, up]), high.index_copy(1, down, x[:, down])


@dataclass(frozen=True)
class EmptyCells(Constraint):
    """A number stays as it is in the rows whose ``indicators`` say that its cell is empty."""

    numbers: Places
    indicators: Places

    def limits(self, x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        flags = x[:, _index(self.indicators, x)] > 0.5
        is_empty = torch.zeros_like(x, dtype=torch.bool).index_copy(1, _index(self.numbers, x), flags)
        return x.where(is_empty, low), x.where(is_empty, high)


@dataclass(frozen=True)
class WholeNumbers(Constraint):
    """These features change by whole ``steps``. The model's value is rounded, so float32 need not hit it exactly."""

    places: Places
    steps: tuple[float, ...]

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        places, steps = _index(self.places, x), constants(self.steps, x.dtype, x.device)
        own, given = x[:, places], points[:, places]
        change = (given - own).abs()
        slack = (_ROUNDING + _RELATIVE_ROUNDING * change).minimum(steps / 4)
        whole = ((change + slack) / steps).floor() * steps
        shortened = own + (given - own).sign() * whole
        return points.index_copy(1, places, given.where((change - whole <= slack) & (whole > 0), shortened))

    def holds(self, x: Tensor, points: Tensor) -> Tensor:
        places, steps = _index(self.places, x), constants(self.steps, x.dtype, x.device)
        change = (points - x)[:, places].abs()
        slack = 2 * (_ROUNDING + _RELATIVE_ROUNDING * change) + torch.finfo(x.dtype).eps * x[:, places].abs()
        return ((change - (change / steps).round() * steps).abs() <= slack).all(1)


@dataclass(frozen=True)
class Categories(Constraint):
    """Each group of 0/1 features is one category, and up to ``swaps`` of them may take another value.

    A *state* is the place in its group of the feature that is 1. With none it is `none`, which is an empty cell and
    stays, unless the group ``has_baseline``: then it is a value like the others, such as the False of a boolean.
    """

    groups: tuple[Places, ...]
    has_baseline: tuple[bool, ...]
    swaps: int

    @cached_property
    def none(self) -> int:
        return max(map(len, self.groups), default=0)

    @cached_property
    def places(self) -> Places:
        return tuple(place for group in self.groups for place in group)

    @cached_property
    def choices(self) -> tuple[tuple[int, int], ...]:
        """Every (group, state) that a swap can lead to."""
        pairs = [(k, state) for k, group in enumerate(self.groups) for state in range(len(group))]
        return *pairs, *((k, self.none) for k, has_baseline in enumerate(self.has_baseline) if has_baseline)

    @cached_property
    def _padded(self) -> tuple[Places, ...]:
        return tuple((*group, *[-1] * (self.none - len(group))) for group in self.groups)

    def states(self, rows: Tensor) -> Tensor:
        """[B, groups]."""
        return F.pad(F.pad(rows, (0, 1))[:, _index(self._padded, rows)], (0, 1), value=0.5).argmax(2)

    def with_states(self, rows: Tensor, states: Tensor) -> Tensor:
        group, state = _index(self.choices[: len(self.places)], rows).T
        return rows.index_copy(1, _index(self.places, rows), (states[:, group] == state).to(rows))

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        if not self.groups:
            return points
        own, new = self.states(x), self.states(points)
        is_value = constants(self.has_baseline, torch.bool, x.device) | ((own != self.none) & (new != self.none))
        changed = (new != own) & is_value
        return self.with_states(points, new.where(changed & (changed.cumsum(1) <= self.swaps), own))


@dataclass(frozen=True)
class Rule(Constraint):
    """The user's own function. ``code`` is a hash of it."""

    code: str
    accepts: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)
    """Without it, as after reading a manifest, every row passes."""

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        if self.accepts is None or not len(x):
            return points
        return points.where(self.accepts(points).to(x.device)[:, None], x)


KINDS = {kind.__name__: kind for kind in (OneWay, EmptyCells, WholeNumbers, Categories, Rule)}


def constraint_from(record: Mapping[str, Any]) -> Constraint:
    return KINDS[record["kind"]](**{name: _frozen(value) for name, value in record.items() if name != "kind"})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
