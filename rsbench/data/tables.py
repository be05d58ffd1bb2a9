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
from rsbench.data.dataset import Columns, Dataset, Split, View
from rsbench.data.overlap import SAME_DATA, overlap
from rsbench.data.scale import FeatureScale

log = logging.getLogger(__name__)
_SURELY_COUNTING = 20  # rows


def feature_names(file: CsvFile, target: str, ignore: tuple[str, ...]) -> list[str]:
    left_out = {target, *(file.name_of(name, "--ignore") for name in ignore)}
    names = [name for name in file.cells if name not in left_out]
    if not 0 < len(names) <= MAX_FEATURES:
        raise InputError(f"{file.path.name} has {len(names)} features, and rsbench takes 1 to {MAX_FEATURES}.")
    return names


def without_row_numbers(file: CsvFile, names: list[str], values: np.ndarray) -> tuple[list[str], np.ndarray]:
    kept = [k for k, name in enumerate(names) if not _is_row_number(file, name, values[:, k])]
    return [names[k] for k in kept], values[:, kept]


def load_table(file: CsvFile, columns: Columns, view: View, for_training: bool) -> Dataset:
    """If nothing is trained and no split is asked for, every row is a test row, and the ranges are of them all."""
    target = file.name_of(columns.target, "--target")
    labels, class_names = file.labels(target)
    names = feature_names(file, target, columns.ignore)
    names, values = without_row_numbers(file, names, file.table(names))

    everything = Split(np.arange(len(labels)), labels, lambda rows: inputs[rows]).shuffled()
    dataset = Dataset(csv_name(file.path), everything, declared_classes=class_names, kind="table")
    dataset = dataset.with_test_held_out(view) if for_training or view.split or view.test_share else dataset
    scale = None if view.bounds else FeatureScale(names, values[(dataset.train or everything).index], file.path.name)
    if scale and scale.constant:
        log.info("Constant in training, so left out: %s.", ", ".join(scale.constant))
    features, convert = (scale.names, scale) if scale else (names, checked_values)

    def encode(file: Path) -> Tensor:
        other = read_csv_file(file, columns.decimal)
        return convert(other.table([other.name_of(name, "the data") for name in features]), file.name)

    inputs = convert(values, file.path.name)
    if dataset.train and (shared := overlap(dataset.train, dataset.test)) >= SAME_DATA:
        log.warning(
            "%.0f%% of the test rows have just the features of a training row. Remove any copies.", 100 * shared
        )
    return replace(dataset, encode=encode, features=tuple(features), scale=scale, kind="table" if scale else "array")


def _is_row_number(file: CsvFile, name: str, values: np.ndarray) -> bool:
    """In a file that is sorted by class, a model would learn the class from it."""
    steps = np.diff(values)
    if (steps == 1).all() and (len(values) >= _SURELY_COUNTING or not name):
        log.info("The column %r only counts the rows, so it is left out.", name)
        return True
    if not name:
        raise InputError(f"A column of {file.path.name} has no name. Name it, or remove it if it is an index.")
    if (steps > 0).all() and len(values) >= _SURELY_COUNTING:
        log.warning("The column %r rises from row to row. If it is an ID, leave it out with --ignore.", name)
    return False
