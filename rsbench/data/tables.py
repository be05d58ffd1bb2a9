"""A table's file as a `Dataset`. A row is [1, 1, features], each scaled so that its training range is [0, 1].

With bounds, it is [features], in the file's units.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from rsbench.core.choices import Kind
from rsbench.core.errors import InputError
from rsbench.data.arrays import checked_values
from rsbench.data.dataset import Columns, Dataset, Split, View, rows_of, without_labels
from rsbench.data.given_values import GivenValues
from rsbench.data.identifiers import without_row_numbers
from rsbench.data.layout import MAX_FEATURES, Layout
from rsbench.data.scale import FeatureScale
from rsbench.data.table_files import TableFile, read_table_file, table_name

log = logging.getLogger(__name__)
_MANY_COPIES = 0.05  # of the rows


def feature_names(file: TableFile, target: str, ignore: tuple[str, ...]) -> list[str]:
    left_out = {target, *(file.name_of(name, "--ignore") for name in ignore)}
    names = [name for name in file.cells if name not in left_out]
    if not 0 < len(names) <= MAX_FEATURES:
        raise InputError(f"{file.path.name} has {len(names)} features, and rsbench takes 1 to {MAX_FEATURES}.")
    return names


def features_of(file: TableFile, frame: pd.DataFrame, keep: tuple[str, ...], for_training: bool) -> pd.DataFrame:
    kept = tuple(file.name_of(name, "--keep") for name in keep)
    return without_row_numbers(file.path.name, frame, kept, for_training)


def load_table(file: TableFile, columns: Columns, view: View, for_training: bool) -> Dataset:
    """If nothing is trained and no split is asked for, every row is a test row, and the ranges are of them all."""
    target, rules = file.name_of(columns.target, "--target"), view.rules
    labels, class_names = file.labels(target)
    frame = file.frame(feature_names(file, target, columns.ignore), categorical=rules.categorical)
    frame = features_of(file, frame, columns.keep, for_training)
    layout = Layout.of([frame], rules.real, rules.categorical)
    values = layout.expanded(numbers := layout.numbers(frame))

    everything = Split(np.arange(len(labels)), labels, lambda rows: inputs[rows], given=rows_of(layout.frame(numbers)))
    everything = everything.shuffled()
    dataset = Dataset(table_name(file.path), everything, declared_classes=class_names, kind="table", assumes_order=True)
    if for_training or view.split or view.test_share:
        dataset = _with_copies_together(dataset.with_test_held_out(view), everything, values, labels.numpy())
    training = (dataset.train or everything).index
    # A value that only test rows have keeps its feature, so that a user's model still gets it.
    extremes = np.where(layout.is_number, values[training[0]], [[0], [1]])
    scale = None if view.bounds else FeatureScale(layout.features, np.r_[values[training], extremes], file.path.name)
    if scale and scale.constant:
        log.info("Constant in training, so left out: %s.", ", ".join(scale.constant))

    def encode(path: Path) -> Split:
        other, constant = read_table_file(path, columns.decimal), scale.constant if scale else ()
        wanted = [other.name_of(name, "the data") for name in frame if name not in constant or name in other.cells]
        rows = other.frame(wanted, layout.with_words)
        rows = rows.assign(**{name: frame[name].iloc[training[0]] for name in frame if name not in wanted})
        own = layout.numbers(rows[layout.names], path.name)
        return without_labels(stored(layout.expanded(own), path.name), layout.frame(own))

    def stored(rows: np.ndarray, file: str) -> Tensor:
        converted = scale(rows, file) if scale else checked_values(rows, file)
        given.add(converted, rows[:, scale.varies] if scale else rows)
        return converted

    given = GivenValues()
    inputs = stored(values, file.path.name)
    kind: Kind = "table" if scale else "array"
    return replace(dataset, encode=encode, layout=layout, scale=scale, kind=kind, given_values=given)


def _with_copies_together(dataset: Dataset, everything: Split, values: np.ndarray, labels: np.ndarray) -> Dataset:
    """In an oversampled file, the test split would hold training rows. Each copy goes where its first row is.

    Rows also coincide by chance where the columns have few values. They are then no copies: some differ in their class,
    or about as many coincide when each column is shuffled by itself.
    """

    def firsts(table: np.ndarray) -> np.ndarray:
        _, places, groups = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return places[groups.ravel()]

    first, rows = firsts(values), np.arange(len(values))
    if (share := (first != rows).mean()) < _MANY_COPIES or (labels[first] != labels).mean() > share / 100:
        return dataset
    if (firsts(np.random.default_rng(0).permuted(values, axis=0)) != rows).mean() > share / 10:
        return dataset
    is_test = np.isin(first[everything.index], dataset.test.index)
    if not 0 < is_test.sum() < len(rows):
        raise InputError(f"{dataset.name} has too few distinct rows to split. Remove the copies, or add rows.")
    note = f"{share:.0%} of the rows repeat an earlier one, and are on its side of the split."
    return replace(
        dataset, train=everything[np.flatnonzero(~is_test)], test=everything[np.flatnonzero(is_test)], note=note
    )
