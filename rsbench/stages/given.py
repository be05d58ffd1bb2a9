"""The inputs that are passed from Python, as splits; and the way back, for adversarial examples."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.config.settings import Settings
from rsbench.core.errors import InputError
from rsbench.data.arrays import checked_inputs, checked_labels
from rsbench.data.dataset import Split
from rsbench.data.loaders import is_loader, spooled
from rsbench.report.results import Examples

_ROUNDING = 1e-3  # of a pixel that was standardised, perhaps in half precision


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return values.to_numpy(float) if isinstance(values, pd.DataFrame) and _is_numeric(values) else np.asarray(values)


def _is_numeric(table: pd.DataFrame) -> bool:
    return all(map(pd.api.types.is_numeric_dtype, table.dtypes))


@dataclass(frozen=True)
class Given:
    settings: Settings
    is_standardised: bool
    classes: np.ndarray
    """An estimator's own labels, in the order of its outputs; else empty."""
    scratch: Path

    def __post_init__(self) -> None:
        if self.is_standardised and (self.settings.bounds or not (self.settings.mean or self.settings.std)):
            raise InputError("standardised=True takes images, with the --mean and --std that were applied to them.")

    def _standard(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        found = self.settings.mean or (0,), self.settings.std or (1,)
        if x.ndim < 2 or any(len(values) not in (1, x.shape[1]) for values in found):
            raise InputError(f"--mean and --std need one value, or one for each channel of inputs {(*x.shape,)}.")
        mean, std = (np.reshape(values, (-1, *[1] * (x.ndim - 2))).astype(np.float32) for values in found)
        return mean, std

    def inputs(self, x: Any, name: str) -> Tensor:
        values = as_array(x)
        if self.is_standardised:
            mean, std = self._standard(values)
            values = values * std + mean
            if values.size and not -_ROUNDING <= values.min() <= values.max() <= 1 + _ROUNDING:
                raise InputError(
                    f"With the standardisation undone, {name} reaches from {values.min():.4g} to {values.max():.4g}, "
                    "not 0 to 1. Check --mean and --std."
                )
            values = values.clip(0, 1)
        return checked_inputs(values, name, bool(self.settings.bounds))

    def _pair(self, x: Any, y: Any, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
        labels = as_array(y)
        if len(self.classes) and labels.ndim == 1:
            if (places := pd.Index(self.classes).get_indexer(labels)).min(initial=0) < 0:
                known = ", ".join(map(str, self.classes[:20]))
                raise InputError(f"{names[1]} holds {labels[places.argmin()]}, but the model's classes are {known}.")
            labels = places
        classes, inputs = checked_labels(labels, names[1]), self.inputs(x, names[0])
        if len(inputs) != len(classes):
            raise InputError(
                f"{names[0]} has shape {tuple(inputs.shape)} and {names[1]} {tuple(classes.shape)}. "
                "Pass a label for each."
            )
        return inputs, classes

    def split(self, role: str, source: Any, limit: int | None = None) -> Split:
        """``source`` is a pair (inputs, labels), or a loader of such pairs."""
        if is_loader(source):
            (folder := self.scratch / role).mkdir()
            return spooled(source, lambda x, y: self._pair(x, y, ("A batch's x", "its y")), folder, limit)
        if not isinstance(source, tuple | list) or len(source) != 2 or source[1] is None:
            raise InputError(
                f"Pass {'x and y' if role == 'test' else role + ' as a pair'} (inputs, labels), or a DataLoader."
            )
        inputs, labels = self._pair(
            source[0], source[1], ("x", "y") if role == "test" else (f"{role}[0]", f"{role}[1]")
        )
        return Split(np.arange(len(labels)), labels, lambda rows: inputs[rows].contiguous())

    def like(self, x: Any, found: Examples) -> Examples:
        """In the terms of ``x``, whose own values stand wherever nothing moved. Bytes become floats in [0, 1]."""
        own = x.detach() if isinstance(x, Tensor) else torch.tensor(np.ascontiguousarray(as_array(x)))
        own, points = own[: len(found.clean)], found.points
        if self.is_standardised:
            mean, std = map(torch.from_numpy, self._standard(points))
            points = (points - mean) / std
        kept = own.to(torch.promote_types(own.dtype, torch.float32)) if own.is_floating_point() else found.clean
        kept, moved = kept.to(own.device, copy=True), (found.points != found.clean).to(own.device)
        return replace(found, clean=kept, points=torch.where(moved, points.to(kept), kept))
