"""Files of masks, or of several labels a sample: an ``.npz`` file, paired folders, or a table with several targets."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import ExifTags, Image

from rsbench.core.domain import Domain
from rsbench.core.errors import InputError, listed, summary
from rsbench.data.dataset import Dataset, View, shuffled_if_grouped
from rsbench.data.elements import MULTILABEL, SEGMENTATION, Source, dataset_of
from rsbench.data.folders import images_under
from rsbench.data.npz import arrays_of
from rsbench.data.pictures import decoder_to
from rsbench.data.table_files import TableFile
from rsbench.data.tables import load_table

_MASKS = ("masks", "labels", "annotations")
_ROLES = {"train": ("train", "training"), "validation": ("val", "valid", "validation"), "test": ("test",)}
_GREY = ("1", "L", "LA", "I", "I;16")
_TRUTH = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1, "no": 0, "yes": 1}


def paired_folders(path: Path) -> dict[str, tuple[Path, Path]]:
    """The (images, masks) of each split, laid out as train/images or as images/train. Empty if there are none."""
    found = {}
    for masks in _MASKS:
        for role, name in ((role, name) for role, names in _ROLES.items() for name in names):
            pairs = (path / name / "images", path / name / masks), (path / "images" / name, path / masks / name)
            for pair in pairs:
                if all(map(Path.is_dir, pair)):
                    found[role] = pair
        if not found and (path / "images").is_dir() and (path / masks).is_dir():
            return {"": (path / "images", path / masks)}
    return found


def load_paired(path: Path, for_training: bool, view: View) -> Dataset:
    if view.task != SEGMENTATION or not (folders := paired_folders(path)):
        raise InputError(f"{path} has no folders images/ and masks/, by themselves or in train/ and test/.")
    is_unsplit = not folders.keys() & {"test", "validation"}
    if "test" not in folders:
        folders["test"] = folders.pop(next(iter(folders)) if is_unsplit else "validation")
    sources = {role: _source(*pair, view) for role, pair in folders.items()}
    dataset = dataset_of(path.name, sources, view.task, view.ignore_label)
    return (
        dataset.with_test_held_out(view) if is_unsplit and (for_training or view.test_share or view.split) else dataset
    )


def _source(images: Path, masks: Path, view: View) -> Source:
    def by_name(folder: Path) -> dict[Path, str]:
        files = images_under(folder)
        named = {Path(file).relative_to(folder).with_suffix(""): file for file in files}
        if len(named) < len(files):
            raise InputError(f"{min({*files} - {*named.values()})} shares its name with another file. Keep one.")
        return named

    pictures, targets = by_name(images), by_name(masks)
    if alone := [file for name, file in pictures.items() if name not in targets]:
        raise InputError(
            f"{masks} has no mask of the same name for {listed(alone, '{}', 3)}. Add it, or remove the image."
        )
    names = sorted(pictures)

    def sample(row: int) -> torch.Tensor:
        width, height = _read(pictures[names[row]], _upright_size)
        return torch.tensor(decoder_to((channels, height, width), view.pixels)(pictures[names[row]]))

    def target(row: int) -> np.ndarray:
        if _read(targets[names[row]], lambda image: image.format) == "JPEG":
            raise InputError(f"The mask {targets[names[row]]} is a JPEG, which blurs its classes. Save it as a PNG.")
        return _read(
            targets[names[row]], lambda image: np.asarray(image.convert("RGB") if image.mode == "RGBA" else image)
        )

    channels = 1 if all(_read(file, lambda image: image.mode) in _GREY for file in pictures.values()) else 3
    return Source(images.name, len(names), sample, target, [pictures[name] for name in names])


def _upright_size(image: Image.Image) -> tuple[int, int]:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        raise ValueError("it is stored turned, so its mask may fit either way. Save it upright")
    return image.size


def _read(file: str, part: Callable[[Image.Image], Any]) -> Any:
    try:
        with Image.open(file) as image:
            return part(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {file} ({summary(error)}).") from error


def load_arrays(path: Path, for_training: bool, view: View) -> Dataset:
    """Competitors take rows in [0, 1] as a table."""
    splits, names = arrays_of(path, bool(view.bounds))
    is_row = splits["test"][0].ndim == 2
    is_table = is_row and for_training and not view.bounds
    sources = {
        role: Source(f"the {role} split", len(x), (x[:, None, None] if is_table else x).__getitem__, y.__getitem__)
        for role, (x, y) in splits.items()
    }
    dataset = dataset_of(path.stem, sources, view.task, view.ignore_label, names)
    if is_table:
        return replace(dataset, kind="table", given_domain=Domain())
    return replace(dataset, kind="array") if is_row or view.bounds else dataset


def load_labelled_table(file: TableFile, view: View, for_training: bool) -> Dataset:
    """The split keeps the shares of the first label."""
    columns = view.columns
    assert columns
    if view.task != MULTILABEL or columns.text:
        raise InputError("A table's file takes several labels only with numbers as its features, and no masks.")
    names = [file.name_of(name.strip(), "--target") for name in columns.target.split(",")]
    labels = pd.DataFrame({name: file.filled(name).str.lower().map(_TRUTH) for name in names})
    if labels.isna().any(axis=None):
        row, name = labels.isna().stack().idxmax()
        raise InputError(
            f"{file.path.name}, row {row}, column {name!r}: {file.cells.at[row, name]!r:.40} is not 0 or 1."
        )
    own = replace(columns, target=names[0], ignore=(*columns.ignore, *names[1:]))
    dataset, targets = load_table(file, own, view, for_training), torch.tensor(labels.to_numpy(np.int64))
    splits: dict[str, Any] = {
        role: split and shuffled_if_grouped(replace(split, read_targets=lambda rows: targets[rows]))
        for role, split in (("test", dataset.test), ("train", dataset.train))
    }
    return replace(dataset, **splits, declared_classes=("no", "yes"), label_names=(*names,), assumes_order=False)
