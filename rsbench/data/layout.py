"""A table's columns, and the features that stand for them.

A row has three forms. The *frame* has the user's own names and types. Its *numbers* [C] have a code for each word, and
NaN for an empty cell. Its *features* [F] are what attacks and competitors see: a 0/1 feature for each value of a
category, and after a number that may be empty, one that says so.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from torch import Tensor

from rsbench.core.errors import InputError

MAX_FEATURES, MAX_VALUES = 10_000, 2**28
EVERY_COLUMN = "*"
_JSON = str | int | float | bool


@dataclass(frozen=True)
class Column:
    label: Any
    dtype: Any = "float64"
    values: tuple[Any, ...] = ()
    """Of a category."""
    is_whole: bool = False
    filler: float | None = None
    """The feature of an empty cell, if a column of numbers has any."""
    empty: Any = np.nan
    """What a category's empty cells hold. Encoders tell None from NaN."""
    is_exact: bool = True
    """False once it has been recorded with values that JSON cannot hold."""

    @property
    def name(self) -> str:
        return str(self.label)

    @property
    def is_boolean(self) -> bool:
        return self.dtype == "bool"

    @property
    def is_number(self) -> bool:
        return not (self.values or self.is_boolean)

    @cached_property
    def has_words(self) -> bool:
        return not all(isinstance(value, Real) for value in self.values)

    @property
    def features(self) -> list[str]:
        if self.values:
            return [f"{self.name}={value}" for value in self.values]
        return [self.name] if self.filler is None else [self.name, f"{self.name} is empty"]

    @cached_property
    def codes(self) -> np.ndarray:
        """The number of each of its ``values``. A number stands for itself."""
        return np.array(range(len(self.values)) if self.has_words else self.values, float)

    @classmethod
    def of(cls, parts: Sequence[pd.Series], is_real: bool, is_categorical: bool) -> Self:
        """The first of its ``parts`` gives the type."""
        label, dtype, cells = parts[0].name, parts[0].dtype, pd.concat(parts) if len(parts) > 1 else parts[0]
        filled, is_declared = cells.dropna(), isinstance(dtype, pd.CategoricalDtype)
        if not is_declared:
            filled = filled.infer_objects()
        if types.is_bool_dtype(filled) and not is_declared and len(filled) == len(cells):
            return cls(label, "float64" if is_real else "bool")
        is_number = types.is_any_real_numeric_dtype(filled) and not (is_categorical or is_declared)
        if is_number or filled.empty:
            numbers = np.sort(filled.to_numpy(float))
            if not np.isfinite(numbers).all():
                raise InputError(f"The column {label!r} holds an infinite value. Mend it, or leave the cell empty.")
            varies = len(numbers) and numbers[0] < numbers[-1]
            is_whole = not is_real and (types.is_integer_dtype(filled) or (varies and (numbers % 1 == 0).all()))
            filler = None if len(filled) == len(cells) else numbers[len(numbers) // 2] if len(numbers) else 0.0
            dtype = "float64" if types.is_integer_dtype(dtype) and not is_whole else dtype
            return cls(label, dtype, is_whole=bool(is_whole), filler=filler and float(filler))
        try:
            values = filled.drop_duplicates().tolist()
            hash(tuple(values))
        except TypeError as error:
            raise InputError(f"The column {label!r} holds lists or the like. Give one value in each cell.") from error
        if is_declared and (further := [value for value in values if value not in dtype.categories]):
            dtype = pd.CategoricalDtype([*dtype.categories, *further], dtype.ordered)
        empty = None if dtype == "object" and any(cell is None for cell in cells) else np.nan
        return cls(label, dtype, tuple(sorted(values, key=str)), empty=empty)

    def numbers(self, cells: pd.Series, table: str) -> np.ndarray:
        is_empty = cells.isna().to_numpy()
        if self.values:
            places = pd.Index(self.values, dtype=object).get_indexer(cells.astype(object))
            numbers = np.where(places < 0, np.nan, self.codes[places])
            is_new = (places < 0) & ~is_empty
        else:
            numbers = pd.to_numeric(cells.astype(object) if self.is_boolean else cells, errors="coerce")
            numbers = numbers.to_numpy(float, na_value=np.nan)
            is_new = np.isnan(numbers) & ~(is_empty & (self.filler is not None))
            if self.is_whole:
                is_new |= numbers % 1 > 0
        if is_new.any():
            cell = "an empty cell" if is_empty[is_new.argmax()] else repr(cells.tolist()[is_new.argmax()])
            raise InputError(
                f"{table} has {cell} in the column {self.name!r}, and the run's own data has nothing like it there. "
                "Leave out that row" + (", or name the column in --real." if self.is_whole else ".")
            )
        return numbers

    @cached_property
    def _code_index(self) -> pd.Index:
        return pd.Index(self.codes)

    @cached_property
    def _values(self) -> pd.Series:
        return pd.Series(self.values, dtype=self.dtype)

    @cached_property
    def _values_and_empty(self) -> pd.Series:
        return pd.Series([*self.values, self.empty], dtype=self.dtype)

    def cells(self, numbers: np.ndarray) -> pd.Series:
        if self.values:
            places = self._code_index.get_indexer(numbers)
            listed = self._values_and_empty if (places < 0).any() else self._values
            return pd.Series(listed.array.take(places), dtype=listed.dtype, copy=False)
        dtype = types.pandas_dtype(self.dtype)
        if types.is_integer_dtype(dtype):
            limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
            if ((numbers < limits.min) | (numbers > limits.max)).any():
                dtype = "int64"
            if isinstance(types.pandas_dtype(dtype), np.dtype) and np.isnan(numbers).any():
                dtype = "float64"
        return pd.Series(numbers).astype(dtype)

    def recorded(self) -> dict[str, Any]:
        declared = self.dtype.categories.tolist() if isinstance(self.dtype, pd.CategoricalDtype) else None
        record: dict[str, Any] = {
            "label": self.label if isinstance(self.label, _JSON) else self.name,
            "dtype": str(self.dtype),
        }
        if not all(isinstance(value, _JSON) for value in (*self.values, *(declared or ()))):
            return record | {"dtype": "object", "values": [*map(str, self.values)], "is_exact": False}
        if declared is not None:
            record["dtype"] = {"categories": declared, "ordered": self.dtype.ordered}
        further = {"values": [*self.values], "is_whole": self.is_whole, "filler": self.filler}
        return record | further | ({"empty": None} if self.empty is None else {})

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        dtype = pd.CategoricalDtype(**record["dtype"]) if isinstance(record["dtype"], dict) else record["dtype"]
        return cls(**{**record, "dtype": dtype, "values": tuple(record.get("values", ()))})


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]
    is_named: bool = True
    """False for an array, whose columns are called by their numbers."""

    @classmethod
    def of(
        cls,
        frames: Sequence[pd.DataFrame],
        real: Collection[str] = (),
        categorical: Collection[str] = (),
        is_named: bool = True,
    ) -> Self:
        """The ``frames`` have the same columns, in the same order."""
        names = [*map(str, frames[0].columns)]
        if len(set(names)) < len(names):
            raise InputError(f"The data has several columns named {max(names, key=names.count)!r}. Rename them.")
        columns = tuple(
            Column.of([frame.iloc[:, k] for frame in frames], name in real or EVERY_COLUMN in real, name in categorical)
            for k, name in enumerate(names)
        )
        layout, widest = cls(columns, is_named), max(columns, key=lambda column: len(column.values), default=None)
        width, rows = len(layout.features), sum(map(len, frames))
        if widest and widest.values and (width > MAX_FEATURES or width * rows > MAX_VALUES):
            raise InputError(
                f"The column {widest.name!r} has {len(widest.values)} different values. With a feature for each, the "
                f"table passes the limit of {MAX_FEATURES:,} features or {MAX_VALUES:,} values. Leave it out, or group "
                "its rare values."
            )
        return layout

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def features(self) -> list[str]:
        return [name for column in self.columns for name in column.features]

    @cached_property
    def places(self) -> list[range]:
        """Of each column's features."""
        ends = np.cumsum([len(column.features) for column in self.columns]).tolist()
        return [range(end - len(column.features), end) for column, end in zip(self.columns, ends, strict=True)]

    @cached_property
    def is_number(self) -> np.ndarray:
        """[F] bool. The other features are 0 or 1."""
        found = np.zeros(len(self.features), bool)
        found[[own[0] for column, own in zip(self.columns, self.places, strict=True) if column.is_number]] = True
        return found

    @cached_property
    def whole(self) -> tuple[int, ...]:
        """The features that are rounded for the model."""
        pairs = zip(self.columns, self.places, strict=True)
        return tuple(own[0] for column, own in pairs if column.is_whole or column.is_boolean)

    @cached_property
    def expands(self) -> bool:
        """Whether its features differ from its numbers."""
        return any(column.values or column.filler is not None for column in self.columns)

    @property
    def is_plain(self) -> bool:
        """Whether every column holds real numbers, and no cell is empty."""
        return not (self.expands or self.whole)

    @property
    def with_words(self) -> list[str]:
        return [column.name for column in self.columns if column.has_words]

    def numbers(self, frame: pd.DataFrame, table: str = "The data") -> np.ndarray:
        """[n, C] float64."""
        return np.stack([column.numbers(frame.iloc[:, k], table) for k, column in enumerate(self.columns)], axis=1)

    def expanded(self, numbers: np.ndarray) -> np.ndarray:
        """The features [n, F]."""
        parts = []
        for column, own in zip(self.columns, numbers.T, strict=True):
            if column.values:
                parts.append(own[:, None] == column.codes)
            elif column.filler is None:
                parts.append(own[:, None])
            else:
                parts.append(np.stack([np.nan_to_num(own, nan=column.filler), np.isnan(own)], axis=1))
        return np.concatenate(parts, axis=1, dtype=float)

    def collapsed(self, features: Tensor) -> Tensor:
        """The numbers [B, C]. Gradients reach the features of the columns of numbers."""
        if not self.expands:
            return features
        parts = []
        for column, own in zip(self.columns, self.places, strict=True):
            block = features[:, own.start : own.stop]
            if column.values:
                top, place = block.detach().max(1)
                parts.append(block.new_tensor(column.codes)[place].masked_fill(top < 0.5, torch.nan))
            elif column.filler is None:
                parts.append(block[:, 0])
            else:
                parts.append(block[:, 0].masked_fill(block[:, 1] > 0.5, torch.nan))
        return torch.stack(parts, dim=1)

    def frame(self, numbers: Any) -> pd.DataFrame:
        numbers = numbers.numpy(force=True) if isinstance(numbers, Tensor) else numbers
        if self.is_plain and len({str(column.dtype) for column in self.columns}) == 1:  # which is quick however wide
            return pd.DataFrame(numbers, columns=[one.label for one in self.columns]).astype(self.columns[0].dtype)
        pairs = zip(self.columns, numbers.T.astype(float), strict=True)
        return pd.DataFrame({column.label: column.cells(own) for column, own in pairs}, copy=False)

    def rows(self, numbers: Any) -> Any:
        """In the form in which the user gave them."""
        return self.frame(numbers) if self.is_named else self.frame(numbers).to_numpy()

    def recorded(self) -> dict[str, Any]:
        return {"columns": [column.recorded() for column in self.columns], "is_named": self.is_named}

    @classmethod
    def from_record(cls, data: Mapping[str, Any]) -> Self | None:
        """``data`` is what a manifest says of the data."""
        record = data.get("layout")
        return cls(tuple(map(Column.from_record, record["columns"])), record["is_named"]) if record else None
