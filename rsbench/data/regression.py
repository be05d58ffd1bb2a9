"""A table with a real-valued target, and its standard splits (Hernández-Lobato and Adams 2015)."""

from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.core.constraints import WholeNumbers
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError, unknown
from rsbench.data.layout import EVERY_COLUMN, Layout
from rsbench.data.scale import FeatureScale
from rsbench.data.table_files import is_table_file, read_table_file, table_name
from rsbench.data.tables import feature_names, features_of

DIABETES = "diabetes"
MIN_ROWS = 20
_SPLIT_SEED = 1


class RegressionSplit(NamedTuple):
    """Features [n, F] have a training range of [0, 1]. Targets [n] are standardised, and in float64."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    test_rows: np.ndarray
    centre: float
    unit: float
    """The training targets' mean and standard deviation."""
    domain: Domain


@dataclass(frozen=True)
class RegressionTable:
    name: str
    features: list[str]
    values: np.ndarray
    targets: np.ndarray
    whole: tuple[str, ...] = ()
    """The features that attacks move by whole numbers."""

    def with_whole_numbers(self, real: tuple[str, ...]) -> Self:
        if strange := sorted({*real} - {*self.features, EVERY_COLUMN}):
            raise unknown("column in --real", strange[0], self.features)
        columns = Layout.of([pd.DataFrame(self.values, columns=self.features)], real).columns
        return replace(self, whole=tuple(column.name for column in columns if column.is_whole))

    def split(self, number: int, test_share: float) -> RegressionSplit:
        n, random = len(self.targets), np.random.RandomState(_SPLIT_SEED)
        for _ in range(number + 1):
            order = random.choice(n, n, replace=False)
        train, test = np.split(order, [round(n * (1 - Fraction(str(test_share))))])
        if len(train) < MIN_ROWS // 2 or not len(test):
            raise InputError(
                f"--test-share leaves {len(train)} rows of {self.name} to train on, and {len(test)} to test."
            )
        if not np.ptp(self.targets[train]):
            raise InputError(f"The target of {self.name} is constant in the training rows of split {number}.")
        centre, unit = self.targets[train].mean(), self.targets[train].std()
        scale, domain = FeatureScale(self.features, self.values[train], self.name), Domain.of("table")
        x, spans = scale(self.values, self.name).flatten(1), np.array(scale.record[1])[scale.varies]
        if places := [place for place, name in enumerate(scale.names) if name in self.whole]:
            domain = replace(domain, constraints=(WholeNumbers(tuple(places), tuple((1 / spans[places]).tolist())),))
        y = torch.from_numpy((self.targets - centre) / unit)
        return RegressionSplit(x[train], y[train], x[test], y[test], test, float(centre), float(unit), domain)


def load_regression(
    source: str, target: str | None, ignore: tuple[str, ...], decimal: str | None, keep: tuple[str, ...] = ()
) -> RegressionTable:
    if source == DIABETES:
        return _diabetes(bool(target or ignore))
    if not is_table_file(path := Path(source)):
        raise InputError(
            f"regress takes a .csv, .xlsx or .parquet file, or {DIABETES}, and {path.name} is none of those."
        )
    file = read_table_file(path, decimal, 1 + len(ignore))
    if not target:
        raise InputError(f"Name the column to predict with --target. {path.name} has {', '.join([*file.cells][:30])}.")
    target = file.name_of(target, "--target")
    if not (cells := file.cells[target]).str.match(r"[+−-]?[.,]?\d").any():
        raise InputError(
            f"The target {target!r} holds text, such as {cells.iloc[0][:40]!r}, and regress needs numbers. "
            "For classes, use 'rsbench run'."
        )
    names = feature_names(file, target, ignore)
    values = file.table([target, *names])
    if len(values) < MIN_ROWS:
        raise InputError(f"{path.name} has {len(values)} rows, and regress needs at least {MIN_ROWS}.")
    if not np.ptp(values[:, 0]):
        raise InputError(f"The target {target!r} is constant: every row has {cells.iloc[0]}. Check --target.")
    frame = features_of(file, pd.DataFrame(values[:, 1:], columns=names), keep, True)
    return RegressionTable(table_name(path), [*frame], frame.to_numpy(), values[:, 0])


def _diabetes(names_columns: bool) -> RegressionTable:
    """442 patients (Efron et al. 2004), as scikit-learn ships them."""
    from sklearn.datasets import load_diabetes

    if names_columns:
        raise InputError("--target and --ignore name columns of a .csv file. Give that as --data.")
    found = load_diabetes(scaled=False)
    return RegressionTable(DIABETES, found.feature_names, found.data, found.target)
