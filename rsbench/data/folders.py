"""A folder of class folders, or ``train/``, ``val/`` and ``test/`` folders of those."""

import logging
import mimetypes
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from rsbench.core.choices import MAX_SIDE
from rsbench.core.errors import InputError
from rsbench.data.cache import Pictures
from rsbench.data.dataset import TEST_SHARE, Dataset, Split, View, make_split
from rsbench.data.pictures import Decoder, Survey, squashed, survey

log = logging.getLogger(__name__)
_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
_OTHER_PICTURES = (".dcm", ".heic", ".heif", ".jxl", ".exr", ".jpe", ".jp2", ".tga", ".pbm", ".pnm")
_BY_CLASSES = "If that is meant, list the classes in order in a file, and give that as --classes."
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def load_folder(path: Path, for_training: bool, view: View) -> Dataset:
    """Class folders with no splits are all test data, unless a part must be kept ``for_training``."""
    roots = _split_folders(path, for_training)
    files = {role: _class_files(root) for role, root in roots.items()}
    _check_spelling(path, files)
    if not view.classes:
        _check_classes(path, roots, files)
    names = _ordered({name for classes in files.values() for name in classes})
    found = survey(
        [file for classes in files.values() for group in classes.values() for file in group], view.pixels.bit_depth
    )
    decoder, note = _decoder(found, view)
    splits = {role: _split(path, classes, names, decoder, view.cache) for role, classes in files.items()}
    dataset = Dataset(path.resolve().name, splits["test"], splits.get("train"), splits.get("validation"), names)
    dataset = replace(
        dataset, decoder=decoder, note=" ".join([*_unread(path, roots), note]).strip(), assumes_order=True
    )
    dataset = replace(dataset, is_training_data=roots["test"] != path and _role(roots["test"]) == "train")
    if for_training and (roots["test"] == path or dataset.is_training_data):
        share = view.test_share or TEST_SHARE
        log.info("%s has no test folder: %.0f%% of each class is held out for testing.", path, 100 * share)
        return dataset.with_test_held_out(view)
    return dataset


def _decoder(found: Survey, view: View) -> tuple[Decoder, str]:
    """And a note, if some images are resized."""
    framing = view.framing
    if framing and framing.channels and not found.others and max(found.size) <= max(framing.size):
        framing = None  # small images are enlarged inside the model, so that ε bounds their own pixels
    if framing:
        return Decoder(framing.channels or found.channels, framing, view.pixels), ""
    if max(found.size) > MAX_SIDE:
        raise InputError(f"The images have {max(found.size)} pixels a side; the limit is {MAX_SIDE}. Use --resize.")
    decoder = Decoder(found.channels, squashed(found.size, view.interpolation), view.pixels)
    if not found.others and not view.interpolation:
        words = f"at their own {found.size[0]}×{found.size[1]}"
        return replace(decoder, framing=replace(decoder.framing, words=words)), ""
    note = f"{found.others:.0%} of the images are {decoder.framing.words}, the commonest size. See --resize and --crop."
    return decoder, note if found.others else ""


def loose_images(path: Path, decoder: Decoder, cache: Path | None) -> tuple[Split, str]:
    """Every image under a folder, or under its ``test/``, in a fixed random order; and a note if any is converted."""
    root = next((folder for folder in _subfolders(path) if _ROLES.get(folder.name.lower()) == "test"), path)
    files = images_under(root)
    if not files:
        raise InputError(f"{root} is empty: it holds no image files.")
    found = survey(files, decoder.pixels.bit_depth)
    own = "several shapes" if found.others else f"shape {(found.channels, *found.size)}"
    changed = found.others or (found.channels, *found.size) != decoder.shape
    note = f"{path.name} was converted from {own} to {decoder.shape} (C, H, W)." if changed else ""
    return files_split(files, [0] * len(files), decoder, cache).shuffled(), note


def files_split(files: Sequence[str], labels: Sequence[int], decoder: Decoder, cache: Path | None = None) -> Split:
    return make_split(torch.tensor(labels), Pictures(files, decoder, cache))


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def _subfolders(path: Path) -> list[Path]:
    with os.scandir(path) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and _visible(entry.name))


def _role(folder: Path) -> str | None:
    """CIFAR-100 has a class called "train", so a split is told by the class folders inside it."""
    role = _ROLES.get(folder.name.lower())
    return role if role and _subfolders(folder) else None


def _split_folders(path: Path, for_training: bool) -> dict[str, Path]:
    folders = _subfolders(path)
    roots = {role: folder for folder in folders if (role := _role(folder))}
    if not roots:
        refuse_parquet(map(str, (*path.glob("*.parquet"), *path.glob("*/*.parquet"), *path.glob("*/*.arrow"))))
        if len(folders) > 1 and all(folder.name.lower() in _ROLES for folder in folders):
            raise InputError(
                f"{path} has the splits {', '.join(folder.name for folder in folders)}, but no class folders in "
                f"them. Lay it out as {folders[0] / 'CLASS' / 'image.png'}."
            )
        return {"test": path}
    if roots.keys() == {"train"} and not for_training:
        raise InputError(
            f"{path} has class folders only in {roots['train'].name}/, and training images are no test set. Sort those "
            f"of val/ or test/ into class folders. To attack the training images, give {roots['train']} as --data."
        )
    if "test" not in roots:
        roots["test"] = roots.pop("validation" if "validation" in roots else "train")
        log.info("%s has no test/ folder of classes: test images come from %s/.", path, roots["test"].name)
    return roots


def _class_files(root: Path) -> dict[str, list[str]]:
    classes = {folder.name: images_under(folder) for folder in _subfolders(root)}
    if not any(classes.values()):
        raise InputError(
            f"{root} has no class folders with images. Lay it out as {root / 'CLASS' / 'image.png'}, "
            "or put such class folders under train/ and test/."
        )
    return classes


def refuse_parquet(files: Iterable[str]) -> None:
    if file := next((file for file in files if file.lower().endswith((".parquet", ".arrow"))), None):
        raise InputError(
            f"rsbench reads no folder of parquet or Arrow files, such as {file}. For a table, give one .parquet "
            "file itself as --data. For images, save each row of "
            "datasets.load_dataset(FOLDER) as CLASS/N.png, or pass a DataLoader of them from Python."
        )


def _check_spelling(path: Path, files: dict[str, dict[str, list[str]]]) -> None:
    every = {name for classes in files.values() for name in classes}
    spellings: dict[str, str] = {}
    for name in sorted(every):
        other = spellings.setdefault(unicodedata.normalize("NFC", name).casefold().strip(), name)
        if other != name and not any({name, other} <= classes.keys() for classes in files.values()):
            raise InputError(f"The splits of {path} spell one class as {other!a} and as {name!a}. Use one spelling.")


def _check_classes(path: Path, roots: dict[str, Path], files: dict[str, dict[str, list[str]]]) -> None:
    """Refuses folders that may not be the classes that they are taken for, since each shifts the labels after it."""
    held = {role: {name for name, images in classes.items() if images} for role, classes in files.items()}
    every = {name for classes in files.values() for name in classes}
    for role in held.keys() - {"train"} if "train" in held else ():
        if unseen := sorted(held[role] - held["train"]):
            raise InputError(
                f"{roots[role] / unseen[0]} is no class of {roots['train'].name}/. If it holds images of many classes, "
                f"sort them into class folders. {_BY_CLASSES}"
            )
    if empty := sorted(every.difference(*held.values())):
        raise InputError(f"{path} has folders with no images: {', '.join(empty[:5])}. Remove them. {_BY_CLASSES}")
    if len(every) == 1:
        raise InputError(
            f"{roots['test'] / min(every)} is the only class folder, so all images have one label. {_BY_CLASSES}"
        )
    inner = {tuple(one.name for one in _subfolders(path / name)) for name in every} if roots["test"] == path else set()
    if len(inner) == 1 < len(min(inner)):
        raise InputError(
            f"In {path}, {', '.join(sorted(every)[:5])} would be the classes, though each holds the same folders. If "
            f"they are splits, name them train, val and test. {_BY_CLASSES}"
        )


def _unread(path: Path, roots: dict[str, Path]) -> Iterator[str]:
    if roots["test"] != path and (unused := [one.name for one in _subfolders(path) if one not in roots.values()]):
        yield f"Not read: {', '.join(unused[:5])}. Splits are named train, val and test, and hold class folders."
    for root in dict.fromkeys([path, *roots.values()]):
        if loose := sorted(one.name for one in root.glob("[!.]*") if one.name.lower().endswith(_SUFFIXES)):
            yield f"{len(loose)} images in {root.name}/ are in no class folder and are not used, such as {loose[0]!a}."


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename} ({error.strerror}).") from error


def images_under(folder: Path) -> list[str]:
    """As text, since making a `Path` of each of a million files takes longer than finding them."""
    found, seen = [], set()
    for place, folders, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        if (real := os.path.realpath(place)) in seen or Path(real) in folder.resolve().parents:
            raise InputError(f"{place} links back to {real}, whose images would count twice. Remove the link.")
        seen.add(real)
        folders[:] = filter(_visible, folders)
        found += [f"{place}{os.sep}{name}" for name in names if _visible(name)]
    found.sort(key=lambda file: file.replace(os.sep, "\0"))  # the order of paths, folder by folder
    images = [file for file in found if file.lower().endswith(_SUFFIXES)]
    if strange := next((file for file in images if file.encode(errors="replace").decode() != file), None):
        raise InputError(f"The name of {os.fsencode(strange)!r} is not UTF-8, so no table can hold it. Rename it.")
    if others := [file for file in found if not file.lower().endswith(_SUFFIXES)]:
        if not images and others[0].lower().endswith(_VOLUMES):
            raise InputError(f"{others[0]} is a 3-D volume, and volumes are not supported. Save 2-D slices as images.")
        if picture := next(filter(_is_named_as_picture, others), None):
            raise InputError(f"rsbench reads no pictures of the type of {picture}. Save it as PNG, or remove it.")
        log.info("Passing over %d files that are not images, such as %s.", len(others), others[0])
    return images


def _is_named_as_picture(file: str) -> bool:
    return file.lower().endswith(_OTHER_PICTURES) or str(mimetypes.guess_type(file)[0]).startswith("image/")


def _ordered(names: set[str]) -> tuple[str, ...]:
    as_text = sorted(names)
    return tuple(sorted(as_text, key=int) if all(name.isdecimal() for name in names) else as_text)


def _split(
    path: Path, classes: dict[str, list[str]], names: tuple[str, ...], decoder: Decoder, cache: Path | None
) -> Split:
    files = [file for name in names for file in classes.get(name, [])]
    labels = [label for label, name in enumerate(names) for _ in classes.get(name, [])]
    paths = [file.removeprefix(f"{path}{os.sep}").replace(os.sep, "/") for file in files]
    return replace(files_split(files, labels, decoder, cache), paths=paths)
