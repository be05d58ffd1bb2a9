"""A table of numbers as a `Dataset`. A row is [1, 1, features], each scaled so that its training range is [0, 1]."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.data.csv_reader import MAX_FEATURES, CsvFile, csv_name, read_csv_file
from rsbench.data.dataset import Columns, Dataset, Split, View
from rsbench.data.overlap import SAME_DATA, overlap

log = logging.getLogger(__name__)
_SURELY_COUNTING = 20  # rows
_FARTHEST = 1e6  # training ranges; float32 could not add an ε to more


class FeatureScale:
    """Maps each feature's training range to [0, 1]. A constant one has none, so neither models nor attacks get it."""

    def __init__(self, names: list[str], training: np.ndarray, file: str) -> None:
        self._varies = np.ptp(training, axis=0) > 0
        if not self._varies.any():
            raise InputError(f"Every feature of {file} is constant in the training rows.")
        self.names, self.constant = (np.array(names)[kept].tolist() for kept in (self._varies, ~self._varies))
        self._low, self._span = training.min(0)[self._varies], np.ptp(training, axis=0)[self._varies]

    def __call__(self, rows: np.ndarray, file: str) -> Tensor:
        """From all columns, or only those of ``names``, to [n, 1, 1, len(names)]."""
        rows = ((rows if rows.shape[1] == len(self.names) else rows[:, self._varies]) - self._low) / self._span
        if (far := ~(np.abs(rows) <= _FARTHEST).all(0)).any():
            raise InputError(
                f"{file}: {self.names[far.argmax()]!r} has a value a million training ranges away. Mend it."
            )
        return torch.from_numpy(rows).float().reshape(-1, 1, 1, len(self.names))


def feature_names(file: CsvFile, target: str, ignore: tuple[str, ...]) -> list[str]:
    left_out = {target, *(file.name_of(name, "--ignore") for name in ignore)}
    names = [name for name in file.cells if name not in left_out]
    if not 0 < len(names) <= MAX_FEATURES:
        raise InputError(f"{file.path.name} has {len(names)} features, and rsbench takes 1 to {MAX_FEATURES}.")
    return names


def without_row_numbers(file: CsvFile, names: list[str], values: np.ndarray) -> tuple[list[str], np.ndarray]:
    kept = [k for k, name in enumerate(names) if not _is_row_number(file, name, values[:, k])]
    return [names[k] for k in kept], values[:, kept]


def load_table(file: CsvFile, columns: Columns, view: View) -> Dataset:
    target = file.name_of(columns.target, "--target")
    labels, class_names = file.labels(target)
    names = feature_names(file, target, columns.ignore)
    names, values = without_row_numbers(file, names, file.table(names))

    everything = Split(np.arange(len(labels)), labels, lambda rows: scaled[rows]).shuffled()
    dataset = Dataset(csv_name(file.path), everything, declared_classes=class_names, kind="table")
    dataset = dataset.with_test_held_out(view)
    assert dataset.train is not None
    scale = FeatureScale(names, values[dataset.train.index], file.path.name)
    if scale.constant:
        log.info("Constant in training, so left out: %s.", ", ".join(scale.constant))

    def encode(file: Path) -> Tensor:
        other = read_csv_file(file, columns.decimal)
        return scale(other.table([other.name_of(name, "the data") for name in scale.names]), file.name)

    scaled = scale(values, file.path.name)
    if (shared := overlap(dataset.train, dataset.test)) >= SAME_DATA:
        log.warning(
            "%.0f%% of the test rows have just the features of a training row. Remove any copies.", 100 * shared
        )
    return replace(dataset, encode=encode)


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
