"""CSV files as spreadsheets save them: their columns, numbers and class labels."""

import csv
import gzip
import io
import re
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.core.errors import InputError, summary, unknown
from rsbench.data.dataset import MAX_CLASSES
from rsbench.data.lists import composed

MAX_CHARACTERS, MAX_FEATURES = 2**27, 10_000
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-")


def _about_header(line: str) -> str:
    return f"The first row must name the columns, with no title above it, and it is {line[:60]!r}"


@dataclass(frozen=True)
class CsvFile:
    path: Path
    cells: pd.DataFrame
    """Text, without empty rows. The index is the row's number as a spreadsheet shows it."""
    separator: str
    decimal: str | None

    def name_of(self, column: str, flag: str) -> str:
        if composed(column) not in self.cells:
            error = unknown(f"column in {flag}", column, self.cells.columns)
            raise InputError(f"{self.path.name}: {error} {_about_header(self.separator.join(self.cells))}.")
        return composed(column)

    def table(self, columns: list[str]) -> np.ndarray:
        """[rows, columns] of numbers. Other columns have no say in the decimal mark."""
        own = replace(self, cells=self.cells[columns])
        return np.stack([own._numbers(column) for column in columns], axis=1)

    def _refuse(self, column: str, wrong: pd.Series, why: str) -> InputError:
        row, more = wrong.idxmax(), (f" (and {wrong.sum() - 1} more rows)" if wrong.sum() > 1 else "")
        cell = self.cells.at[row, column][:40]
        return InputError(f"{self.path.name}, row {row}{more}, column {column!r}: {cell!r} {why}")

    def filled(self, column: str, missing: tuple[str, ...] = ("",)) -> pd.Series:
        cells = self.cells[column]
        if (absent := cells.str.lower().isin(missing)).any():
            raise self._refuse(column, absent, "is a missing value. Fill it in, or remove the row or the column.")
        return cells

    @cached_property
    def _mark(self) -> str | None:
        """The decimal mark. Without commas between the columns it may be a comma, which only some numbers prove."""
        if self.decimal or self.separator == ",":
            return self.decimal or "."
        cells = self.cells.stack()
        unlike_thousands = r"[+-]?(0#\d+|\d{4,}#\d+|\d+#(\d{1,2}|\d{4,}))([eE][+-]?\d+)?"
        proven = [mark for mark in ".," if cells.str.fullmatch(unlike_thousands.replace("#", re.escape(mark))).any()]
        return proven[0] if proven else None

    def _numbers(self, column: str) -> np.ndarray:
        cells = self.filled(column, _MISSING).str.replace("−", "-")
        if self._mark is None and (unclear := cells.str.fullmatch(r"[+-]?\d{1,3}[.,]\d{3}")).any():
            raise self._refuse(column, unclear, "may have decimals or thousands. Give --decimal . or --decimal ,")
        if self._mark == ",":
            cells = cells.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(cells, errors="coerce").astype(float)
        if not cells.str.contains(r"\d").any() or values.isna().all():
            why = "and the rest are no numbers. Code the column as numbers, or leave it out with --ignore; for"
            raise self._refuse(
                column, values.isna(), f"{why} decimal commas give --decimal , and to classify a text, --text."
            )
        if (wrong := ~np.isfinite(values)).any():
            why = f"is no plain number with the decimal mark {self._mark or '.'!r}."
            why += " Remove units and thousands marks, or give --decimal."
            raise self._refuse(column, wrong, why)
        return values.to_numpy()

    def labels(self, column: str) -> tuple[Tensor, tuple[str, ...]]:
        """(each row's class, the classes' names in order). Whole numbers are ordered as numbers, and 1.0 is 1."""
        cells = self.filled(column, _MISSING[:-1])
        whole = cells.str.fullmatch(r"[+-]?\d{1,15}([.,]0+)?")
        if whole.all():
            cells = cells.str.replace(r"[.,]0+", "", regex=True).astype(np.int64)
        codes, names = pd.factorize(cells, sort=True)
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(f"The column {column!r} has {len(names)} classes, not 2 to {MAX_CLASSES}. Check --target.")
        spelled = cells.astype(str)
        first = spelled.groupby(spelled.str.casefold().str.split().str.join(" ")).transform("first")
        if (other := spelled != first).any():
            raise self._refuse(column, other, f"differs from {first[other].iloc[0]!r} only in case or spaces. Use one.")
        if (alone := ~cells.duplicated(keep=False)).any():
            why = (
                "is the only row of its class, which cannot be split. Remove it, or check that --target holds classes."
            )
            raise self._refuse(column, alone, why)
        return torch.tensor(codes, dtype=torch.int64), tuple(map(str, names))


def is_csv(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def read_csv_file(path: Path, decimal: str | None = None, n_other: int = 100) -> CsvFile:
    """``n_other`` columns may come on top of the most features."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path} ({summary(error)}). Save it as CSV in UTF-8.") from error
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} holds more than {MAX_CHARACTERS:,} characters, the limit for a CSV file.")
    declared = re.match(r'"?sep=(.)"?\n', text)  # as written for Excel
    body = text[declared.end() if declared else 0 :].lstrip("\n")
    header = body.partition("\n")[0]
    separator = declared[1] if declared else max(",;\t|", key=re.sub(r'"[^"]*"', "", header).count)
    csv.field_size_limit(MAX_CHARACTERS)
    if (width := sum(map(bool, next(csv.reader([header], delimiter=separator))))) > MAX_FEATURES + n_other:
        raise InputError(f"{path.name} has {width} columns, and rsbench takes 1 to {MAX_FEATURES} features.")
    try:
        cells = pd.read_csv(
            io.StringIO(body),
            sep=separator,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            engine="python",  # which refuses a stray quote; the other takes the following rows into that cell
        ).fillna("")
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"Cannot read {path} as a table ({summary(error)}). {_about_header(header)}. No row may have more cells, "
            "and a cell with a quote in it must be quoted."
        ) from error
    cells = cells.apply(lambda column: column.str.strip().str.normalize("NFC"))
    cells.index += 1 + text.count("\n", 0, len(text) - len(body))
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    if len(cells) < 2:
        raise InputError(f"{path} has no rows below its header.")
    names = cells.iloc[0]
    if len(twice := names[names.duplicated()]):
        raise InputError(f"{path} has several columns named {twice.iloc[0]!r}. {_about_header(header)}.")
    return CsvFile(path, cells.iloc[1:].set_axis(names.tolist(), axis=1), separator, decimal)


def csv_name(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
