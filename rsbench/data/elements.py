"""Masks and several labels a sample, checked. They are read a few at a time, so memory does not grow with the set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError, listed
from rsbench.data.dataset import Dataset, Split, as_pixels, shuffled_if_grouped

SEGMENTATION, MULTILABEL = "segmentation", "multilabel"
USUALLY_IGNORED = 255
MAX_CLASSES = 1024
_COLOURS = "Save each pixel's class number, as an 8-bit or a palette PNG, or as an array [n, H, W]."


@dataclass(frozen=True)
class Source:
    """One split, before its targets are checked. Both functions take a row's number."""

    name: str
    count: int
    sample: Callable[[int], Tensor]
    target: Callable[[int], Any]
    paths: Sequence[str] | None = None

    def called(self, row: int) -> str:
        return self.paths[row] if self.paths else f"sample {row} of {self.name}"


def _mask(source: Source, row: int) -> np.ndarray:
    mask = np.asarray(source.target(row))
    if mask.ndim == 3:
        planes = np.moveaxis(mask, 2, 0) if mask.shape[2] < mask.shape[0] else mask
        if len(planes) > 1 and not (planes == planes[0]).all():
            raise InputError(f"The mask of {source.called(row)} holds colours or one-hot planes. {_COLOURS}")
        mask = planes[0]
    if mask.ndim != 2 or mask.dtype.kind not in "buif" or (mask.dtype.kind == "f" and (mask != mask.round()).any()):
        raise InputError(f"The mask of {source.called(row)} is {mask.dtype} of shape {mask.shape}. {_COLOURS}")
    return mask.astype(np.int64)


def _labels(source: Source, row: int) -> np.ndarray:
    labels = np.asarray(source.target(row))
    if labels.ndim != 1 or labels.dtype.kind not in "buif" or not np.isin(labels, (0, 1)).all():
        raise InputError(f"The labels of {source.called(row)} are {labels!s:.60}. Give a 0 or a 1 for each label.")
    return labels.astype(np.int64)


def dataset_of(
    name: str, sources: Mapping[str, Source], task: str | None, ignore_label: int | None, names: Sequence[str] = ()
) -> Dataset:
    """``sources`` has the test split, and may have train and validation. ``names`` are of the classes or the labels."""
    read, values, shapes = _mask if task == SEGMENTATION else _labels, set[int](), set()
    for source in sources.values():
        if not source.count:
            raise InputError(f"{source.name} is empty. Give at least one sample.")
        for row in range(source.count):
            shapes.add((target := read(source, row)).shape)
            if task == SEGMENTATION and target.shape != (size := tuple(source.sample(row).shape[1:])):
                raise InputError(f"{source.called(row)} has size {size}, and its mask {target.shape}. Give the same.")
            if len(shapes) > 1:
                raise InputError(f"The targets of {source.called(row)} have shape {target.shape}, unlike earlier ones.")
            values.update(np.unique(target).tolist())
    ignored = USUALLY_IGNORED if ignore_label is None else ignore_label
    is_black_and_white = ignore_label is None and values == {0, USUALLY_IGNORED}  # or only class 0 would be scored

    def targets(source: Source, rows: np.ndarray) -> Tensor:
        found = torch.from_numpy(np.stack([read(source, row) for row in rows.tolist()]))
        return found.clamp_max(1) if is_black_and_white else found.masked_fill(found == ignored, -1)

    def split(source: Source) -> Split:
        def inputs(rows: np.ndarray) -> Tensor:
            return torch.stack([as_pixels(source.sample(row)) for row in rows.tolist()])

        rows, labels = np.arange(source.count), torch.zeros(source.count, dtype=torch.long)
        return Split(rows, labels, inputs, source.paths, read_targets=partial(targets, source))

    splits: dict[str, Any] = {role: split(source) for role, source in sources.items()}
    if task != SEGMENTATION:
        splits = {role: shuffled_if_grouped(one) for role, one in splits.items()}
        return _with_labels(Dataset(name, **splits), names)
    classes = _classes(name, {0, 1} if is_black_and_white else values - {ignored}, names)
    note = "The masks hold only 0 and 255, so 255 is read as class 1." if is_black_and_white else ""
    return Dataset(name, **splits, declared_classes=classes, note=note)


def _classes(name: str, values: set[int], names: Sequence[str]) -> tuple[str, ...]:
    most = len(names) or MAX_CLASSES
    if not values:
        raise InputError(f"No pixel of {name} is scored. Check --ignore-label.")
    if strange := sorted(value for value in values if not 0 <= value < most):
        raise InputError(
            f"The masks of {name} hold {listed(strange)}, and the classes are 0 to {most - 1}. Give the value that is "
            "not scored as --ignore-label."
        )
    return tuple(names or map(str, range(max(2, max(values) + 1))))


def _with_labels(dataset: Dataset, names: Sequence[str]) -> Dataset:
    (count,) = dataset.target_shape
    if names and len(names) != count:
        raise InputError(f"{dataset.name} has {len(names)} class_names for {count} labels. Name each label.")
    return replace(dataset, declared_classes=("no", "yes"), label_names=tuple(names or map(str, range(count))))
