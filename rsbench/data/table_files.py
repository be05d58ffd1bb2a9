"""CSV, xlsx and Parquet files as people save them: their columns, numbers, words and class labels."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.core.errors import InputError, import_extra, summary, unknown
from rsbench.data.dataset import MAX_CLASSES
from rsbench.data.layout import MAX_FEATURES
from rsbench.data.lists import composed

MAX_CHARACTERS, MAX_CELLS, MAX_UNPACKED = 2**27, 2**25, 2**28
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-")
_EMPTY_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None")  # as for pandas
_LIKE_A_NUMBER = r"[^\w\s]{0,2} ?\d[\d.,'’ \xa0\u202f]*([eE][+-]?\d+)?( ?[%€$£)]| [^\W\d]{1,4})?|[+-]?inf"
_TITLE_ROWS = 10


def _about_header(line: str) -> str:
    return f"The row that is taken to name the columns is {line[:60]!r}"


@dataclass(frozen=True)
class TableFile:
    path: Path
    cells: pd.DataFrame
    """Text, without empty rows. The index is the row's number as a spreadsheet shows it."""
    separator: str
    decimal: str | None
    typed: pd.DataFrame | None = None
    """The same cells, of a file that stores their types."""

    def name_of(self, column: str, flag: str) -> str:
        if composed(column) not in self.cells:
            error = unknown(f"column in {flag}", column, self.cells.columns)
            raise InputError(f"{self.path.name}: {error} {_about_header(self.separator.join(self.cells))}.")
        return composed(column)

    def table(self, columns: list[str]) -> np.ndarray:
        """[rows, columns] of numbers, none of them missing. Other columns have no say in the decimal mark."""
        own = replace(self, cells=self.cells[columns])
        for column in columns:
            self.filled(column, _MISSING)
        return np.stack([own._numbers(column).to_numpy(float) for column in columns], axis=1)

    def frame(self, columns: list[str], words: Collection[str] = (), categorical: Collection[str] = ()) -> pd.DataFrame:
        """With the types that pandas would give. ``words`` are read as text, and ``categorical`` columns may be."""
        if self.typed is not None:
            return self.typed[columns]
        words = [name for name in columns if name in words or self._has_words(name, name in categorical)]
        own = replace(self, cells=self.cells[[name for name in columns if name not in words]])
        return pd.DataFrame({name: self._words(name) if name in words else own._numbers(name) for name in columns})

    def _has_words(self, column: str, may_be_mixed: bool) -> bool:
        """A column that is mostly numbers, even with units, is taken for numbers, so that its mistakes are named."""
        counts = self.cells[column].value_counts()
        counts = counts[~counts.index.str.lower().isin(_MISSING)]
        if may_be_mixed:
            return not counts.index.str.fullmatch(r"[+-]?\d+([.,]\d+)?").all()
        return counts[counts.index.str.fullmatch(_LIKE_A_NUMBER)].sum() < counts.sum() / 2

    def _words(self, column: str) -> pd.Series:
        cells = self.cells[column].mask(self.cells[column].isin(_EMPTY_WORDS))
        if cells.dropna().str.lower().isin(["true", "false"]).all():
            return cells.str.lower().map({"true": True, "false": False}).infer_objects()
        return cells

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

    def _numbers(self, column: str) -> pd.Series:
        is_empty = self.cells[column].str.lower().isin(_MISSING)
        cells = self.cells[column].mask(is_empty, "").str.replace("−", "-")
        if self._mark is None and (unclear := cells.str.fullmatch(r"[+-]?\d{1,3}[.,]\d{3}")).any():
            raise self._refuse(column, unclear, "may have decimals or thousands. Give --decimal . or --decimal ,")
        if self._mark == ",":
            cells = cells.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(cells.astype(object), errors="coerce")
        if (wrong := ~np.isfinite(values) & ~is_empty).any():
            raise self._refuse(
                column,
                wrong,
                f"is no plain number with the decimal mark {self._mark or '.'!r}. Remove units and thousands marks, or "
                "give --decimal. If the column holds no numbers, name it in --categorical or --ignore.",
            )
        return values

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


def is_table_file(path: Path) -> bool:
    name = path.name.lower()
    return name.removesuffix(".gz").endswith((".csv", ".tsv")) or name.endswith((".xlsx", ".parquet"))


def read_table_file(path: Path, decimal: str | None = None, n_other: int = 100) -> TableFile:
    """``n_other`` columns may come on top of the most features."""
    if path.suffix.lower() == ".parquet":
        return _parquet(path)
    cells, separator = (_sheet(path), ",") if path.suffix.lower() == ".xlsx" else _csv(path, n_other)
    cells = cells.apply(lambda column: column.str.strip().str.normalize("NFC"))
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    if len(cells) < 2:
        raise InputError(f"{path} has no rows below its header.")
    names = cells.iloc[0]
    if len(twice := names[names.duplicated()]):
        header = _about_header(separator.join(names))
        raise InputError(f"{path} has several columns named {twice.iloc[0]!r}. {header}.")
    return TableFile(path, cells.iloc[1:].set_axis(names.tolist(), axis=1), separator, decimal)


def _title_rows(rows: Sequence[Sequence[str]]) -> int:
    """How many rows lie above the header. They have one cell at most, and the header several, none of them a number."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    first = next((k for k, row in enumerate(filled) if len(row) > 1), 0)
    is_header = first and not any(re.fullmatch(_LIKE_A_NUMBER, cell.strip()) for cell in filled[first])
    return first if is_header else 0


def _parquet(path: Path) -> TableFile:
    parquet = import_extra("pyarrow.parquet", "tables")
    try:
        about = parquet.read_metadata(path)
        if about.num_rows * about.num_columns > MAX_CELLS:
            raise InputError(f"{path} holds more than {MAX_CELLS:,} cells, the limit for a Parquet file.")
        typed = pd.read_parquet(path).reset_index(drop=True).rename(columns=composed)
    except InputError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot read {path} as a Parquet file ({summary(error)}).") from error
    if typed.empty:
        raise InputError(f"{path} has no rows.")
    typed.index += 1
    return TableFile(path, typed.astype(object).map(str).mask(typed.isna(), ""), ",", None, typed)


def _sheet(path: Path) -> pd.DataFrame:
    import_extra("openpyxl", "tables")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise InputError(f"{path} unpacks to more than {MAX_UNPACKED:,} bytes, the limit for an xlsx file.")
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except InputError:
        raise
    except Exception as error:  # those of the archive, the XML parser and openpyxl share no base class
        raise InputError(f"Cannot read {path} as an xlsx file ({summary(error)}).") from error
    sheets = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if len(sheets) != 1:
        raise InputError(f"{path} has {len(sheets)} filled sheets {[*sheets]}. Save a file with only the table's.")
    (sheet,) = sheets.values()
    cells = sheet.fillna("").map(str).set_axis(sheet.index + 1)
    return cells.iloc[_title_rows(cells[:_TITLE_ROWS].to_numpy().tolist()) :]


def _separator(line: str) -> str:
    return max(",;\t|", key=re.sub(r'"[^"]*"', "", line).count)


def _csv(path: Path, n_other: int) -> tuple[pd.DataFrame, str]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path} ({summary(error)}). Save it as CSV in UTF-8.") from error
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} holds more than {MAX_CHARACTERS:,} characters, the limit for a CSV file.")
    declared = re.match(r'"?sep=(.)"?\n', text)  # as written for Excel
    body = text[declared.end() if declared else 0 :].lstrip("\n")
    csv.field_size_limit(MAX_CHARACTERS)
    lines = body.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]
    separators = [declared[1] if declared else _separator(line) for line in lines]
    skipped = _title_rows(
        [next(csv.reader([line], delimiter=one)) for line, one in zip(lines, separators, strict=True)]
    )
    body, header, separator = body.split("\n", skipped)[-1], lines[skipped], separators[skipped]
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
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"Cannot read {path} as a table ({summary(error)}). {_about_header(header)}. No row may have more cells, "
            "and a cell with a quote in it must be quoted."
        ) from error
    cells = cells.dropna(how="all")
    is_short = cells.iloc[:, width - 1 :].isna().all(axis=1) & cells.fillna("").map(str.strip).ne("").any(axis=1)
    cells.index += 1 + text.count("\n", 0, len(text) - len(body))
    if is_short.any():
        row = cells.index[is_short.argmax()]
        raise InputError(f"{path.name}, row {row} has fewer cells than the header. Is the file cut off? Mend that row.")
    return cells.fillna(""), separator


def table_name(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
