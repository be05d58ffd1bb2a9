"""The box that valid inputs lie in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from rsbench.core.choices import Kind

TOLERANCE = 1e-6  # float32(x + ε) can lie this far outside the exact ball


@dataclass(frozen=True)
class Domain:
    """The limits are two numbers, or two tensors with a value for each feature. The default is that of images."""

    low: Any = 0.0
    high: Any = 1.0
    fixed: tuple[int, ...] = ()
    """The features that keep each sample's own value, by their place in the flattened input."""
    own_units: bool = False
    """Whether the user gave the limits, so that 1 need not be the size of a feature's range."""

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
        return (torch.where(is_fixed, x, low), torch.where(is_fixed, x, high)) if self.fixed else (low, high)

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
        if not (self.fixed or self.own_units):
            return {}
        texts = [" ".join(map(repr, torch.as_tensor(one).flatten().tolist())) for one in (self.low, self.high)]
        return {"low": texts[0], "high": texts[1], "fixed": [*self.fixed], "own_units": self.own_units}

    @classmethod
    def from_record(cls, data: Mapping[str, Any]) -> Self:
        """``data`` is what a manifest says of the data."""
        if not (record := data.get("domain")):
            return cls.of(data.get("kind", "image"))
        low, high = ([*map(float, record[name].split())] for name in ("low", "high"))
        limits = (torch.tensor(values) if len(values) > 1 else values[0] for values in (low, high))
        return cls(next(limits), next(limits), tuple(record["fixed"]), record["own_units"])
