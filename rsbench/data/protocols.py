"""Two protocols that take training data away: unknown classes, and a long tail."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rsbench.core.errors import InputError, unknown
from rsbench.data.dataset import Dataset, Split
from rsbench.data.lists import composed, relabelled

UNKNOWN = "unknown-classes"
"""The name of their test samples as an OoD set."""


def without_classes(dataset: Dataset, asked: Sequence[str]) -> Dataset:
    """The open set (Dhamija et al. 2018). A class goes by its name, else by its number. The others move up."""
    names = [*map(composed, dataset.class_names)]
    places = {str(place): place for place in range(len(names))} | {name: place for place, name in enumerate(names)}
    if strange := [name for name in asked if composed(name) not in places]:
        raise unknown("class for --unknown", strange[0], names)
    is_known = np.ones(len(names), bool)
    is_known[[places[composed(name)] for name in asked]] = False

    def part(split: Split, wanted: np.ndarray) -> Split:
        return split[np.flatnonzero(wanted[split.labels.numpy()])]

    test, others = part(dataset.test, is_known), part(dataset.test, ~is_known)
    if is_known.sum() < 2 or not test or not others:
        raise InputError(
            f"--unknown leaves {is_known.sum()} known classes with {len(test)} test samples, and {len(others)} unknown "
            "ones. It needs two known classes, and test samples of both kinds."
        )
    train, validation = (split and part(split, is_known) for split in (dataset.train, dataset.validation))
    known = replace(dataset, test=test, train=train, validation=validation or None, unknown=others)
    kept = [name for name, stays in zip(dataset.class_names, is_known, strict=True) if stays]
    return replace(relabelled(known, (is_known.cumsum() - 1).tolist(), kept), assumes_order=dataset.assumes_order)


def with_long_tail(train: Split, validation: Split, names: Sequence[str], imbalance: float) -> tuple[Split, Split]:
    """Class k of K keeps at most n · imbalance^(−k/(K−1)) samples, where n is the largest class's (Cui et al. 2019).

    Validation is thinned too, as a user's would be. It keeps one sample of a class, even so.
    """

    def most(split: Split) -> np.ndarray:
        return np.floor(int(split.labels.bincount().max()) * imbalance ** -np.linspace(0, 1, len(names)) + 1e-9)

    def thinned(split: Split) -> Split:
        return split[np.flatnonzero(split.rank_in_class() < np.maximum(most(split), 1)[split.labels.numpy()])]

    counts = torch.bincount(train.labels, minlength=len(names)).numpy()
    if (is_empty := np.minimum(most(train), counts) < 1).any():
        raise InputError(
            f"--imbalance {imbalance:g} leaves no training sample of the class {names[is_empty.argmax()]!r}. The "
            f"largest class has {counts.max()}, so give at most that, or use more training data."
        )
    return thinned(train), thinned(validation)
