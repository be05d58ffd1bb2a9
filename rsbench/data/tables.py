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


def load_table(file: CsvFile, columns: Columns, view: View) -> Dataset:
    """Columns that are constant in training have no range, so neither the models nor the attacks get them."""
    target = file.name_of(columns.target, "--target")
    left_out = {target, *(file.name_of(name, "--ignore") for name in columns.ignore)}
    labels, class_names = file.labels(target)
    names = [name for name in file.cells if name not in left_out]
    if not 0 < len(names) <= MAX_FEATURES:
        raise InputError(f"{file.path.name} has {len(names)} features, and rsbench takes 1 to {MAX_FEATURES}.")
    values = file.table(names)
    kept = [k for k, name in enumerate(names) if not _is_row_number(file, name, values[:, k])]
    names, values = [names[k] for k in kept], values[:, kept]

    everything = Split(np.arange(len(labels)), labels, lambda rows: scaled[rows]).shuffled()
    dataset = Dataset(csv_name(file.path), everything, declared_classes=class_names, kind="table")
    dataset = dataset.with_test_held_out(view)
    assert dataset.train is not None
    low, span = values[dataset.train.index].min(0), np.ptp(values[dataset.train.index], axis=0)
    varies = span > 0
    if not varies.any():
        raise InputError(f"Every feature of {file.path.name} is constant in the training rows.")
    if not varies.all():
        log.info("Constant in training, so left out: %s.", ", ".join(np.array(names)[~varies]))
    names = np.array(names)[varies].tolist()

    def scale(rows: np.ndarray, file: Path) -> Tensor:
        rows = (rows - low[varies]) / span[varies]
        if (far := ~(np.abs(rows) <= _FARTHEST).all(0)).any():
            raise InputError(
                f"{file.name}: {names[far.argmax()]!r} has a value a million training ranges away. Mend it."
            )
        return torch.from_numpy(rows).float().reshape(-1, 1, 1, len(names))

    def encode(file: Path) -> Tensor:
        other = read_csv_file(file, columns.decimal)
        return scale(other.table([other.name_of(name, "the data") for name in names]), file)

    scaled = scale(values[:, varies], file.path)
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
