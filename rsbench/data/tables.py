"""A table of numbers as a `Dataset`. A row is [1, 1, features], each scaled so that its training range is [0, 1].

With bounds, it is [features], as in the file.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.data.arrays import checked_values
from rsbench.data.csv_reader import MAX_FEATURES, CsvFile, csv_name, read_csv_file
from rsbench.data.dataset import Columns, Dataset, Split, View, without_labels
from rsbench.data.given_values import GivenValues
from rsbench.data.identifiers import without_row_numbers
from rsbench.data.scale import FeatureScale

log = logging.getLogger(__name__)
_MANY_COPIES = 0.05  # of the rows


def feature_names(file: CsvFile, target: str, ignore: tuple[str, ...]) -> list[str]:
    left_out = {target, *(file.name_of(name, "--ignore") for name in ignore)}
    names = [name for name in file.cells if name not in left_out]
    if not 0 < len(names) <= MAX_FEATURES:
        raise InputError(f"{file.path.name} has {len(names)} features, and rsbench takes 1 to {MAX_FEATURES}.")
    return names


def features_of(
    file: CsvFile, names: list[str], values: np.ndarray, keep: tuple[str, ...], for_training: bool
) -> tuple[list[str], np.ndarray]:
    kept = tuple(file.name_of(name, "--keep") for name in keep)
    return without_row_numbers(file.path.name, names, values, kept, for_training)


def load_table(file: CsvFile, columns: Columns, view: View, for_training: bool) -> Dataset:
    """If nothing is trained and no split is asked for, every row is a test row, and the ranges are of them all."""
    target = file.name_of(columns.target, "--target")
    labels, class_names = file.labels(target)
    names = feature_names(file, target, columns.ignore)
    names, values = features_of(file, names, file.table(names), columns.keep, for_training)

    everything = Split(np.arange(len(labels)), labels, lambda rows: inputs[rows], given=values.__getitem__).shuffled()
    dataset = Dataset(csv_name(file.path), everything, declared_classes=class_names, kind="table", assumes_order=True)
    if for_training or view.split or view.test_share:
        dataset = _with_copies_together(dataset.with_test_held_out(view), everything, values, labels.numpy())
    scale = None if view.bounds else FeatureScale(names, values[(dataset.train or everything).index], file.path.name)
    if scale and scale.constant:
        log.info("Constant in training, so left out: %s.", ", ".join(scale.constant))
    features, convert = (scale.names, scale) if scale else (names, checked_values)

    def encode(file: Path) -> Split:
        other = read_csv_file(file, columns.decimal)
        wanted = [name for name in names if name in features or name in other.cells]
        table = other.table([other.name_of(name, "the data") for name in wanted])
        rows = np.tile(
            values[(dataset.train or everything).index[0]], (len(table), 1)
        )  # for a constant one that it lacks
        rows[:, [*map(names.index, wanted)]] = table
        return without_labels(stored(rows, file.name), rows)

    def stored(rows: np.ndarray, file: str) -> Tensor:
        given.add(converted := convert(rows, file), rows[:, [*map(names.index, features)]])
        return converted

    given = GivenValues()
    inputs = stored(values, file.path.name)
    return replace(
        dataset,
        encode=encode,
        features=tuple(features),
        scale=scale,
        kind="table" if scale else "array",
        given_values=given,
    )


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
