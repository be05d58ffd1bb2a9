"""The inputs that are passed from Python, as splits; and the way back, for adversarial examples."""

import tempfile
from collections.abc import Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.config.settings import Settings
from rsbench.core.domain import TOLERANCE
from rsbench.core.errors import InputError
from rsbench.core.texts import are_texts, decoded
from rsbench.data.arrays import are_channels_last, checked_inputs, checked_labels
from rsbench.data.dataset import RowRules, Split, shuffled_if_grouped, without_labels
from rsbench.data.elements import Source
from rsbench.data.given_values import GivenValues, may_be_rounded
from rsbench.data.layout import Layout
from rsbench.data.loaders import is_loader, spooled, spooled_pairs, with_every_sample
from rsbench.data.names import class_places, column_places
from rsbench.data.text import text_split
from rsbench.data.units import OwnUnits
from rsbench.report.results import Examples

_ROUNDING = 1e-3  # of a pixel that was standardised, perhaps in half precision


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
    if isinstance(values, pd.DataFrame) and _is_numeric(values):
        return values.to_numpy(np.float32 if (values.dtypes == np.float32).all() else float)
    return np.asarray(values)


def _as_frame(rows: Any) -> pd.DataFrame:
    return rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(as_array(rows)).infer_objects()


def _is_numeric(table: pd.DataFrame) -> bool:
    return all(map(pd.api.types.is_numeric_dtype, table.dtypes))


@dataclass
class Given:
    settings: Settings
    is_standardised: bool
    classes: np.ndarray
    """An estimator's own labels, in the order of its outputs; else empty."""
    columns: Sequence[Any]
    """Those of the test samples, else of an estimator. Every other data frame is matched to them."""
    cleanup: ExitStack
    layout: Layout | None = None
    values: GivenValues | None = None
    channels_last: bool | None = None
    """These two are decided by the test samples, which come first."""

    def __post_init__(self) -> None:
        if self.is_standardised and (self.settings.bounds or not (self.settings.mean or self.settings.std)):
            raise InputError("standardised=True takes images, with the --mean and --std that were applied to them.")

    def read_layout(self, x: Any, others: Mapping[str, Any], rules: RowRules) -> None:
        """A data frame is a table. So is an array of rows if it has other cells than floats, or if rules are given."""
        if self.settings.text:
            return
        is_named = isinstance(x, pd.DataFrame)
        if not is_named:
            rows = np.empty(0) if is_loader(x) else as_array(x)
            is_table = rows.ndim == 2 and (rules != RowRules() or rows.dtype.kind != "f" or np.isnan(rows).any())
            if not is_table or self.is_standardised:
                return
        tables = [x, *(self._in_order(one, name) for name, one in others.items() if not is_loader(one))]
        frames = [_as_frame(one) for one in tables if np.ndim(one) == 2 and np.shape(one)[1] == np.shape(x)[1]]
        floats = [] if is_named else [str(name) for name, cells in frames[0].items() if cells.dtype.kind == "f"]
        self.layout = Layout.of(frames, (*rules.real, *floats), rules.categorical, is_named)

    def _values(self, x: Any, name: str) -> np.ndarray:
        if not self.layout or self.layout.is_plain:
            return as_array(x)
        if np.ndim(x) != 2 or np.shape(x)[1] != len(self.layout.columns):
            raise InputError(f"{name} has shape {np.shape(x)}, and the test data {len(self.layout.columns)} columns.")
        return self.layout.expanded(self.layout.numbers(_as_frame(x), name))

    def _standard(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        found = self.settings.mean or (0,), self.settings.std or (1,)
        if x.ndim < 2 or any(len(values) not in (1, x.shape[1]) for values in found):
            raise InputError(f"--mean and --std need one value, or one for each channel of inputs {(*x.shape,)}.")
        mean, std = (np.reshape(values, (-1, *[1] * (x.ndim - 2))).astype(np.float32) for values in found)
        return mean, std

    def _in_order(self, x: Any, name: str) -> Any:
        if isinstance(x, pd.DataFrame) and len(self.columns):
            return x.iloc[:, column_places(x.columns, self.columns, name, "The test data")]
        return x if isinstance(x, pd.DataFrame) else as_array(x)

    def _inputs(self, x: Any, name: str, is_batch: bool) -> Tensor:
        """A loader's values are kept only for an estimator, since memory must not grow with it."""
        if are_texts(x):
            raise InputError(f"{name} holds texts. rsbench takes those as x itself, in one list of strings.")
        values, has_bounds = self._values(x, name), bool(self.settings.bounds)
        are_images = values.ndim == 4 and not has_bounds
        if self.channels_last is None:
            self.channels_last = are_images and not self.settings.fixed and are_channels_last(values.shape)
            is_kept = not (are_images or self.is_standardised) and (len(self.classes) or not is_batch)
            self.values = GivenValues() if is_kept and may_be_rounded(values) else None
        if self.channels_last and are_channels_last(values.shape):
            values = np.moveaxis(values, -1, 1)
        if self.is_standardised:
            mean, std = self._standard(values)
            values = values * std + mean
            if values.size and not -_ROUNDING <= values.min() <= values.max() <= 1 + _ROUNDING:
                raise InputError(
                    f"With the standardisation undone, {name} reaches from {values.min():.4g} to {values.max():.4g}, "
                    "not 0 to 1. Check --mean and --std."
                )
            values = values.clip(0, 1)
        if self.layout and len(self.columns) and not has_bounds and (np.abs(values - 0.5) > 0.5 + TOLERANCE).any():
            numbers = ", ".join(repr(column.name) for column in self.layout.columns if column.is_number)
            raise InputError(
                f"Give the range of valid values of {name}'s numbers ({numbers}) as --bounds, one pair for all or "
                "(lows, highs); ε is then in their own units. For a table's file, ε is a share of each column's range."
            )
        inputs = checked_inputs(values, name, has_bounds)
        if self.values:
            self.values.add(inputs, values)
        return inputs

    def _labels(self, y: Any, inputs: Sized, names: tuple[str, str]) -> Tensor:
        labels = as_array(y)
        if len(self.classes) and labels.ndim and labels.size == len(labels):
            labels = class_places(labels.ravel().tolist(), self.classes.tolist(), names[1])
        classes = checked_labels(labels, names[1])
        if len(inputs) != len(classes):
            raise InputError(
                f"{names[0]} has {len(inputs)} samples, and {names[1]} {len(classes)}. Pass a label for each."
            )
        return classes

    def _pair(self, x: Any, y: Any, names: tuple[str, str], is_batch: bool = False) -> tuple[Tensor, Tensor]:
        inputs = self._inputs(x, names[0], is_batch)
        return inputs, self._labels(y, inputs, names)

    def split(self, role: str, source: Any, limit: int | None = None) -> Split:
        """``source`` is a pair (inputs, labels), or a loader of such pairs."""
        if is_loader(source):

            def prepare(x: Any, y: Any) -> tuple[Tensor, Tensor]:
                return self._pair(self._in_order(x, role), y, ("A batch's x", "its y"), is_batch=True)

            return shuffled_if_grouped(
                spooled(source if role == "train" else with_every_sample(source), prepare, self._folder(), limit)
            )
        if not isinstance(source, tuple | list) or len(source) != 2 or source[1] is None:
            raise InputError(
                f"Pass {'x and y' if role == 'test' else role + ' as a pair'} (inputs, labels), or a DataLoader."
            )
        names = ("x", "y") if role == "test" else (f"{role}[0]", f"{role}[1]")
        if self.settings.text:
            texts = text_split(source[0], names[0])
            return shuffled_if_grouped(replace(texts, labels=self._labels(source[1], texts, names)))
        inputs, labels = self._pair(x := self._in_order(source[0], names[0]), source[1], names)
        return shuffled_if_grouped(replace(without_labels(inputs, self._own(x)), labels=labels))

    def source(self, role: str, given: Any, limit: int | None = None) -> Source:
        """As `split`, for masks or several labels. Each sample is converted when it is read."""
        if is_loader(given):
            folder = self._folder()
            count = spooled_pairs(given if role == "train" else with_every_sample(given), as_array, folder, limit)
            x, y = (lambda row, name=name: np.load(folder / f"{name}{row}.npy") for name in "xy")
        elif (
            isinstance(given, tuple | list)
            and len(given) == 2
            and given[1] is not None
            and len(given[0]) == len(given[1])
        ):
            inputs, targets = (one if isinstance(one, Tensor | list) else as_array(one) for one in given)
            count, x, y = len(inputs), inputs.__getitem__, targets.__getitem__  # type: ignore[assignment]
        else:
            raise InputError(f"Pass the {role} samples with one mask, or one row of labels, for each.")
        return Source(
            f"the {role} data",
            count,
            lambda row: self._inputs(as_array(x(row))[None], "x", True)[0],
            lambda row: as_array(y(row)),
        )

    def unlabelled(self, name: str, source: Any, limit: int | None) -> Split:
        """``source`` is inputs, or a loader whose labels are passed over."""
        if self.settings.text:
            return text_split(source, name)
        if not is_loader(source):
            x = self._in_order(source, name)
            return without_labels(self._inputs(x, name, is_batch=False), self._own(x))

        def prepare(x: Any, _: None) -> tuple[Tensor, Tensor]:
            inputs = self._inputs(self._in_order(x, name), name, is_batch=True)
            return inputs, torch.zeros(len(inputs), dtype=torch.long)

        return spooled(with_every_sample(source), prepare, self._folder(), limit, labelled=False)

    def _own(self, x: Any) -> Any:
        return None if self.is_standardised else x

    def _folder(self) -> Path:
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))

    def like(self, x: Any, found: Examples, index: np.ndarray, takes_tensors: bool) -> Examples:
        """In the terms and order of ``x``, with its own values where nothing moved. Bytes become floats in [0, 1].

        A data frame stays one, unless it holds only real numbers and the model ``takes_tensors``.
        """
        layout, order = self.layout, index.argsort()
        if self.settings.text:
            parts = found.clean[order], found.points[order], found.eps[order], found.attacks[order]
            return Examples(*parts, found.missing, decoded)
        if layout and (not layout.is_plain or (layout.is_named and not takes_tensors)):
            units, own = OwnUnits(None, self.values, layout), _as_frame(x).iloc[index[order]]
            kept = torch.from_numpy(layout.numbers(own))
            clean, points = (units(part[order], torch.float64).double() for part in (found.clean, found.points))
            as_given = partial(_as_table, layout, own.index) if layout.is_named or layout.with_words else None
            points = kept.where(points == clean, points)
            return Examples(kept, points, found.eps[order], found.attacks[order], found.missing, as_given)
        own = x.detach() if isinstance(x, Tensor) else torch.tensor(np.ascontiguousarray(as_array(x)))
        own, clean, points = own[index[order]], found.clean[order], found.points[order]
        moved = points != clean
        if self.is_standardised:
            mean, std = map(torch.from_numpy, self._standard(points))
            points = (points - mean) / std
        if self.channels_last:
            clean, points, moved = (one.movedim(1, -1) for one in (clean, points, moved))
        kept = own.to(torch.promote_types(own.dtype, torch.float32)) if own.is_floating_point() else clean
        kept = kept.to(own.device, copy=True)
        points = torch.where(moved.to(own.device), points.to(kept), kept)
        return Examples(kept, points, found.eps[order], found.attacks[order], found.missing)


def _as_table(layout: Layout, index: pd.Index, numbers: Tensor) -> Any:
    return layout.frame(numbers).set_axis(index) if layout.is_named else layout.rows(numbers)
