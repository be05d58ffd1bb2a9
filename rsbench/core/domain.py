"""The inputs that are valid: a box, and for a table the constraints on its rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from rsbench.core.choices import Kind
from rsbench.core.compute import constants
from rsbench.core.constraints import Categories, Constraint, constraint_from
from rsbench.core.lexicon import Lexicon

TOLERANCE = 1e-6  # float32(x + ε) can lie this far outside the exact ball
C = TypeVar("C", bound=Constraint)


@dataclass(frozen=True)
class Domain:
    """The limits are two numbers, or two tensors with a value for each feature. The default is that of images."""

    low: Any = 0.0
    high: Any = 1.0
    fixed: tuple[int, ...] = ()
    """The features that keep each sample's own value, by their place in the flattened input."""
    own_units: bool = False
    """Whether the user gave the limits, so that 1 need not be the size of a feature's range."""
    constraints: tuple[Constraint, ...] = ()
    """The features of categories are also ``fixed``: they are no part of a ball, and change only by swaps."""
    lexicon: Lexicon | None = None
    """Of texts."""

    @classmethod
    def of(cls, kind: Kind) -> Self:
        """A table's features are scaled to their training range, and may leave it."""
        return cls() if kind in ("image", "array") else cls(-math.inf, math.inf)

    def limits(self, x: Tensor) -> tuple[Any, Any]:
        """(low, high) for the points around the batch ``x``."""
        if (key := (x.device, x.dtype, x.shape[1:])) not in self._uploaded:
            pair = (one.to(x).view(x.shape[1:]) if isinstance(one, Tensor) else one for one in (self.low, self.high))
            self._uploaded[key] = *pair, self.is_fixed(x) if self.fixed else None
        low, high, is_fixed = self._uploaded[key]
        if self.fixed:
            low, high = torch.where(is_fixed, x, low), torch.where(is_fixed, x, high)
        if not self.constraints:
            return low, high
        low, high = ((torch.zeros_like(x) + limit).flatten(1) for limit in (low, high))
        for constraint in self.constraints:
            low, high = constraint.limits(x.flatten(1), low, high)
        return low.view(x.shape), high.view(x.shape)

    def constraint(self, kind: type[C]) -> C | None:
        return next((one for one in self.constraints if isinstance(one, kind)), None)

    @property
    def swappable(self) -> Categories | None:
        categories = self.constraint(Categories)
        return categories if categories and categories.swaps else None

    def with_categories_of(self, other: Tensor, points: Tensor) -> Tensor:
        if not (categories := self.swappable):
            return points
        places = constants(categories.places, torch.long, points.device)
        return points.flatten(1).index_copy(1, places, other.flatten(1)[:, places]).view(points.shape)

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        """The possible rows that ``points`` stand for. Without constraints, those are the points themselves."""
        if not self.constraints:
            return points
        rows = self.with_categories_of(points, points.clamp(*self.limits(x))).flatten(1)
        for constraint in self.constraints:
            rows = constraint.project(x.flatten(1), rows)
        return rows.view(points.shape)

    def holds(self, x: Tensor, points: Tensor) -> Tensor:
        """[B] bool: whether every constraint does."""
        found = x.new_ones(len(x), dtype=torch.bool)
        for constraint in self.constraints:
            found &= constraint.holds(x.flatten(1), points.flatten(1))
        return found

    def nearby(self, x: Tensor, noise: Tensor) -> Tensor:
        """Valid inputs a little away from ``x``, to try a model on. ``noise`` lies in [0, 1]."""
        if self.lexicon:
            return x.roll(-1, -1)  # the first character goes to the end
        return self.project(x, (x + (noise - 0.5) / 16).clamp(*self.limits(x)))

    @cached_property
    def _uploaded(self) -> dict[Any, tuple[Any, ...]]:
        return {}

    def is_fixed(self, x: Tensor) -> Tensor:
        """A mask of the shape of one sample."""
        mask = torch.zeros(math.prod(x.shape[1:]), dtype=torch.bool)
        mask[[*self.fixed]] = True
        return mask.view(x.shape[1:]).to(x.device)

    def span(self, shape: tuple[int, ...], unbounded: float = 1.0) -> Tensor:
        """Each feature's whole range in float64."""
        spans = torch.as_tensor(self.high - self.low).cpu().double().nan_to_num(posinf=unbounded)
        return spans.view(shape) if spans.ndim else spans.expand(shape)

    def recorded(self) -> dict[str, Any]:
        """For manifests and keys; empty unless the user has shaped it. JSON has no infinity, so numbers are text."""
        if self.lexicon:
            return {"lexicon": self.lexicon.recorded()}
        if not (self.fixed or self.own_units or self.constraints):
            return {}
        texts = [" ".join(map(repr, torch.as_tensor(one).flatten().tolist())) for one in (self.low, self.high)]
        record = {"low": texts[0], "high": texts[1], "fixed": [*self.fixed], "own_units": self.own_units}
        return record | ({"constraints": [one.recorded() for one in self.constraints]} if self.constraints else {})

    @classmethod
    def from_record(cls, data: Mapping[str, Any]) -> Self:
        """``data`` is what a manifest says of the data. That holds no synonyms, and no rule of the user's."""
        if not (record := data.get("domain")):
            return cls.of(data.get("kind", "image"))
        if lexicon := record.get("lexicon"):
            return cls(-math.inf, math.inf, lexicon=Lexicon(lexicon["source"], tuple(lexicon["keep"])))
        low, high = ([*map(float, record[name].split())] for name in ("low", "high"))
        limits = (torch.tensor(values) if len(values) > 1 else values[0] for values in (low, high))
        constraints = tuple(map(constraint_from, record.get("constraints", ())))
        return cls(next(limits), next(limits), tuple(record["fixed"]), record["own_units"], constraints)
