"""A folder of class folders, or ``train/``, ``val/`` and ``test/`` folders of those."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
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
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def load_folder(path: Path, for_training: bool, view: View) -> Dataset:
    """Class folders with no splits are all test data, unless a part must be kept ``for_training``."""
    roots = _split_folders(path)
    files = {role: _class_files(root) for role, root in roots.items()}
    doubts = [*_layout_doubts(path, roots, files)]
    names = _ordered({name for classes in files.values() for name in classes}, warn=not view.classes)
    found = survey([file for classes in files.values() for group in classes.values() for file in group])
    decoder, note = _decoder(found, view)
    splits = {role: _split(path, classes, names, decoder, view.cache) for role, classes in files.items()}
    dataset = Dataset(path.resolve().name, splits["test"], splits.get("train"), splits.get("validation"), names)
    dataset = replace(dataset, decoder=decoder, note=" ".join([*doubts, *found.doubts, note]).strip())
    if for_training and "train" not in roots and (roots["test"] == path or _role(roots["test"]) == "train"):
        share = view.test_share or TEST_SHARE
        log.info("%s has no test folder: %.0f%% of each class is held out for testing.", path, 100 * share)
        return dataset.with_test_held_out(view)
    return dataset


def _decoder(found: Survey, view: View) -> tuple[Decoder, str]:
    """And a warning, if the size is a guess."""
    framing = view.framing
    if framing and framing.channels and not found.others and max(found.size) <= max(framing.size):
        framing = None  # small images are enlarged inside the model, so that ε bounds their own pixels
    if framing:
        return Decoder(framing.channels or found.channels, framing), ""
    if max(found.size) > MAX_SIDE:
        raise InputError(f"The images have {max(found.size)} pixels a side; the limit is {MAX_SIDE}. Use --resize.")
    decoder = Decoder(found.channels, squashed(found.size, view.interpolation))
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
    found = survey(files)
    own = "several shapes" if found.others else f"shape {(found.channels, *found.size)}"
    changed = found.others or (found.channels, *found.size) != decoder.shape
    note = f"{path.name} was converted from {own} to {decoder.shape} (C, H, W)." if changed else ""
    return files_split(files, [0] * len(files), decoder, cache).shuffled(), " ".join([*found.doubts, note]).strip()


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


def _split_folders(path: Path) -> dict[str, Path]:
    folders = _subfolders(path)
    roots = {role: folder for folder in folders if (role := _role(folder))}
    if not roots:
        if len(folders) > 1 and all(folder.name.lower() in _ROLES for folder in folders):
            raise InputError(
                f"{path} has the splits {', '.join(folder.name for folder in folders)}, but no class folders in "
                f"them. Lay it out as {folders[0] / 'CLASS' / 'image.png'}."
            )
        return {"test": path}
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


def _layout_doubts(path: Path, roots: dict[str, Path], files: dict[str, dict[str, list[str]]]) -> Iterator[str]:
    """Warnings of folders that may not be the classes and the splits that they are taken for."""
    held = {role: {name for name, images in classes.items() if images} for role, classes in files.items()}
    every = {name for classes in files.values() for name in classes}
    spellings: dict[str, str] = {}
    for name in sorted(every):
        other = spellings.setdefault(unicodedata.normalize("NFC", name).casefold().strip(), name)
        if other != name and not any({name, other} <= classes.keys() for classes in files.values()):
            raise InputError(f"The splits of {path} spell one class as {other!a} and as {name!a}. Use one spelling.")
    if "train" in held and (unseen := sorted(held["test"] - held["train"])):
        yield f"{roots['test'].name}/ has classes that {roots['train'].name}/ lacks: {', '.join(unseen[:5])}."
    if empty := sorted(every.difference(*held.values())):
        yield f"Folders with no images count as classes, and so shift the labels: {', '.join(empty[:5])}."
    if len(every) == 1:
        yield f"There is one class folder only, {next(iter(every))}, so every image has the label 0."
    if roots["test"] != path:
        if unused := [folder.name for folder in _subfolders(path) if folder not in roots.values()]:
            yield f"Not read: {', '.join(unused[:5])}. Splits are named train, val and test, and hold class folders."
    elif len(inner := {tuple(one.name for one in _subfolders(path / name)) for name in every}) == 1 < len(min(inner)):
        yield (
            f"{', '.join(sorted(every)[:5])} are taken for classes, though each holds the same folders. If they are "
            "splits, name them train, val and test."
        )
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
        log.warning("Passing over %d files that are not images, such as %s.", len(others), others[0])
    return images


def _ordered(names: set[str], warn: bool) -> tuple[str, ...]:
    as_text = tuple(sorted(names))
    if not all(name.isdecimal() for name in names):
        return as_text
    as_numbers = tuple(sorted(as_text, key=int))
    if warn and as_numbers != as_text:
        log.warning(
            "Class folders are ordered as numbers (2 before 10); torchvision orders them as text. --classes sets "
            "any order."
        )
    return as_numbers


def _split(
    path: Path, classes: dict[str, list[str]], names: tuple[str, ...], decoder: Decoder, cache: Path | None
) -> Split:
    files = [file for name in names for file in classes.get(name, [])]
    labels = [label for label, name in enumerate(names) for _ in classes.get(name, [])]
    paths = [file.removeprefix(f"{path}{os.sep}").replace(os.sep, "/") for file in files]
    return replace(files_split(files, labels, decoder, cache), paths=paths)
