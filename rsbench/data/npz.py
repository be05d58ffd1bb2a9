"""An ``.npz`` file with Keras's keys or MedMNIST's. A split's images are read when first needed."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rsbench.core.choices import MAX_SIDE
from rsbench.core.errors import InputError, summary
from rsbench.data.arrays import channels_first, checked_inputs, checked_labels
from rsbench.data.dataset import MAX_SPLIT_BYTES, Dataset, Split, make_split, without_labels
from rsbench.data.given_values import GivenValues, may_be_rounded

_KEYS = {
    "train": [("x_train", "y_train"), ("train_images", "train_labels")],
    "validation": [("x_val", "y_val"), ("x_valid", "y_valid"), ("val_images", "val_labels")],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}
_ALWAYS_UNPACKED = 2**30
_MAX_SHRINKAGE = 200  # deflate reaches 1,000 on blanks; MNIST as float64 shrinks about 20 times


def load_npz(path: Path, has_bounds: bool = False, values: GivenValues | None = None) -> Dataset:
    """The arrays that float32 may round are added to ``values``."""
    members, values = _members(path), values or GivenValues()
    splits = {
        role: _split(path, members, images, labels, has_bounds, values)
        for role, spellings in _KEYS.items()
        for images, labels in spellings
        if images in members
    }
    if "test" not in splits:
        raise InputError(
            f"{path} has no test split: its keys are {', '.join(members) or 'none'}. "
            "Save x_test and y_test (or test_images and test_labels)."
        )
    names = _class_names(path, members["class_names"], splits) if "class_names" in members else None
    dataset = Dataset(path.stem, splits["test"], splits.get("train"), splits.get("validation"), names)
    if has_bounds or len(dataset.shape) != 3:
        assert dataset.test.given
        is_rounded = may_be_rounded(dataset.test.given(dataset.test.index[:1]))
        return replace(dataset, kind="array", given_values=values if is_rounded else None)
    return dataset


def arrays_of(path: Path, has_bounds: bool) -> tuple[dict[str, tuple[Tensor, np.ndarray]], list[str]]:
    """(the inputs and the unchecked targets of each split, the class names)."""
    members, splits = _members(path), {}
    for role, images, labels in (
        (role, *pair) for role, pairs in _KEYS.items() for pair in pairs if pair[0] in members
    ):
        if labels not in members:
            raise InputError(f"{path} has {images} but no {labels}. Save the targets under that key.")
        x = _inputs(_array(path, members[images], has_bounds), f"{images} in {path.name}", has_bounds, None)[0]
        if len(x) != len(y := _array(path, members[labels])):
            raise InputError(f"{path.name} has {len(x)} {images} and {len(y)} {labels}. Save one for each.")
        splits[role] = x, y
    if "test" not in splits:
        raise InputError(f"{path} has no test split. Save x_test and y_test.")
    names = _array(path, members["class_names"]).astype(str).ravel().tolist() if "class_names" in members else []
    return splits, names


def unlabelled_npz(path: Path, has_bounds: bool = False, values: GivenValues | None = None) -> Split | None:
    """The test images, or the only array, of a file that has no labels for them."""
    members = _members(path)
    if any(images in members and labels in members for images, labels in _KEYS["test"]):
        return None
    keys = [key for key in (*dict(_KEYS["test"]), "x", "images") if key in members] or list(members)
    if len(keys) != 1:
        raise InputError(f"{path} has the keys {', '.join(members) or 'none'}. Save its images as x_test.")
    name = f"{keys[0]} in {path.name}"
    return without_labels(*_inputs(_array(path, members[keys[0]], has_bounds), name, has_bounds, values))


def _inputs(array: np.ndarray, name: str, has_bounds: bool, values: GivenValues | None) -> tuple[Tensor, Any]:
    """(as they are stored; as they were given, unless they are images)."""
    if not has_bounds and array.ndim not in (2, 5):
        return checked_inputs(channels_first(array, name), name, has_bounds), None
    inputs = checked_inputs(array, name, has_bounds)
    if values:
        values.add(inputs, array)
    return inputs, array


def _members(path: Path) -> dict[str, zipfile.ZipInfo]:
    with _opened(path) as archive:
        return {Path(entry.filename).stem.lower(): entry for entry in archive.infolist()}


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, MemoryError) as error:
        pickled = "allow_pickle" in str(error)
        remedy = (
            "It holds Python objects, which are never unpickled: save arrays of numbers or strings."
            if pickled
            else "It may be a web page or a cut-off download: fetch it again, or save it with numpy.savez."
        )
        raise InputError(f"Cannot read {path} as an .npz file ({summary(error)}). {remedy}") from error


def _array(path: Path, member: zipfile.ZipInfo, any_shape: bool = False) -> np.ndarray:
    if member.file_size > MAX_SPLIT_BYTES:
        raise InputError(
            f"{member.filename} in {path} unpacks to {member.file_size / 2**30:.0f} GiB; the limit is "
            f"{MAX_SPLIT_BYTES // 2**30} GiB. Save it as uint8, or save fewer images."
        )
    if member.file_size > max(_ALWAYS_UNPACKED, _MAX_SHRINKAGE * member.compress_size):
        raise InputError(
            f"{member.filename} in {path} unpacks to {member.file_size / 2**30:.1f} GiB, over {_MAX_SHRINKAGE} times "
            "its size, which real images do not. If it is sound, save it uncompressed, with numpy.savez."
        )
    with _opened(path) as archive, archive.open(member.filename) as stream:
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        shape = (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(stream)[0]
        if any_shape or len(shape) <= 2 or max(shape[1:]) <= MAX_SIDE:
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False)
    raise InputError(f"{member.filename} in {path} has shape {shape}; the limit is {MAX_SIDE} pixels a side.")


def _split(
    path: Path,
    members: dict[str, zipfile.ZipInfo],
    images_key: str,
    labels_key: str,
    has_bounds: bool,
    values: GivenValues,
) -> Split:
    if labels_key not in members:
        raise InputError(f"{path} has {images_key} but no {labels_key}. Save the labels under that key.")
    labels = checked_labels(_array(path, members[labels_key]), f"{labels_key} in {path.name}")

    @cache
    def images() -> tuple[Tensor, Any]:
        name = f"{images_key} in {path.name}"
        array = _array(path, members[images_key], has_bounds)
        if len(array) != len(labels):
            raise InputError(
                f"{name} has {len(array)} images, but {labels_key} has {len(labels)} labels. Save one for each."
            )
        return _inputs(array, name, has_bounds, values)

    split = make_split(labels, lambda rows: images()[0][rows].contiguous())
    return replace(split, given=lambda rows: None if images()[1] is None else images()[1][rows])


def _class_names(path: Path, member: zipfile.ZipInfo, splits: dict[str, Split]) -> tuple[str, ...]:
    array = _array(path, member).reshape(-1).tolist()
    names = tuple(name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in array)
    largest = max(int(split.labels.max()) for split in splits.values())
    if largest >= len(names):
        raise InputError(
            f"{path} has {len(names)} class_names, but its labels reach {largest}. "
            "Number the classes from 0, and name each."
        )
    return names
