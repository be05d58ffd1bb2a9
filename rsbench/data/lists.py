"""``--classes`` and ``--samples``: lists that put a data set's classes, or its test images, in another's order."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.data.dataset import MAX_CLASSES, Dataset, shuffled_if_grouped

IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r"n\d{8}")
_MAX_BYTES = 2**28


def read_list(path: Path) -> Any:
    """A ``.json`` file's content, or any other file's lines."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is larger than 256 MiB, the limit for a list. Is it the right file?")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            return json.loads(text)
    except (OSError, UnicodeError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read {path} ({summary(error)}). Save it as UTF-8 text or JSON.") from error
    return [line.strip() for line in text.rstrip().splitlines()]


def composed(name: object) -> str:
    """macOS spells the accents of file names in another way than editors do."""
    return unicodedata.normalize("NFC", str(name))


def _outputs(path: Path) -> list[list[str]]:
    """For each of the model's outputs, the names that it goes by."""
    content = read_list(path)
    if isinstance(content, dict):
        by_name = all(isinstance(value, int) for value in content.values())
        numbered = {str(place): name for name, place in content.items()} if by_name else content
        if len(numbered) != len(content) or numbered.keys() != set(map(str, range(len(content)))):
            raise InputError(f"{path} must number its classes from 0, with no gap and none twice.")
        content = [numbered[str(place)] for place in range(len(content))]
    if not isinstance(content, list) or not 2 <= len(content) <= MAX_CLASSES:
        raise InputError(f"{path} must list from 2 to {MAX_CLASSES} classes, one a line, in the model's order.")
    names = [[*map(composed, entry if isinstance(entry, list) else [entry])] for entry in content]
    if empty := [place for place, entry in enumerate(names, 1) if not all(entry) or not entry]:
        raise InputError(f"Line {empty[0]} of {path} is blank, which would shift the classes after it. Remove it.")
    return names


def with_classes(dataset: Dataset, path: Path) -> Dataset:
    """Line k names output k. A class matches a whole line, else its first word, as in ``n01440764 tench``."""
    outputs, own = _outputs(path), [*map(composed, dataset.class_names)]
    whole, first = defaultdict(list), defaultdict(list)
    for place, names in enumerate(outputs):
        for name in dict.fromkeys(names):
            whole[name].append(place)
        first[names[0].split()[0].rstrip(",:;")].append(place)
    matches = [whole.get(name) or first.get(name) or [] for name in own]
    if not any(matches) and all(name.isdecimal() and int(name) < len(outputs) for name in own):
        matches = [[int(name)] for name in own]  # the data has only numbers, which are then the outputs'
    for name, places in zip(own, matches, strict=True):
        if len(places) != 1:
            count = f"{len(places)} lines" if places else "no line"
            raise InputError(f"The class {name!r} of {dataset.name} matches {count} of {path}. It needs exactly one.")
    return relabelled(dataset, [places[0] for places in matches], [" ".join(names) for names in outputs])


def in_imagenet_order(dataset: Dataset) -> Dataset:
    """Class folders that are named by some of ImageNet's 1,000 WordNet ids get ImageNet's labels. timm lists those."""
    names = dataset.class_names
    if not dataset.assumes_order or len(names) == IMAGENET_CLASSES or not all(map(_WORDNET_ID.fullmatch, names)):
        return dataset
    info = import_extra("timm.data", "timm").ImageNetInfo()
    ids = info.label_names()
    if unknown := sorted(set(names) - set(ids)):
        raise InputError(
            f"The class {unknown[0]} of {dataset.name} is not among ImageNet's 1,000. List the model's classes in "
            "order in a file, and give that as --classes."
        )
    words = [f"{one} {info.label_name_to_description(one).partition(',')[0]}" for one in ids]
    return replace(relabelled(dataset, [*map(ids.index, names)], words), assumes_order=True)


def relabelled(dataset: Dataset, places: Sequence[int], class_names: Sequence[str]) -> Dataset:
    """Its class k becomes number ``places[k]`` of ``class_names``."""
    splits: dict[str, Any] = {role: getattr(dataset, role) for role in ("test", "train", "validation")}
    splits = {
        role: split and replace(split, labels=torch.tensor(places)[split.labels]) for role, split in splits.items()
    }
    return replace(dataset, **splits, declared_classes=tuple(class_names), assumes_order=False)


def with_samples(dataset: Dataset, path: Path) -> Dataset:
    """A line is the end of a file's path, with or without its suffix and a label; for arrays, a row's number."""
    content, test = read_list(path), dataset.test
    lines = [composed(line).replace("\\", "/") for line in content if line != ""] if isinstance(content, list) else []
    if not lines:
        raise InputError(f"{path} lists no test images. Write one a line.")
    places = defaultdict(set)
    for place, row in enumerate(test.index.tolist()):
        parts = composed(test.paths[row]).split("/") if test.paths else [str(row)]
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            places[ending].add(place)
            places[ending.rpartition(".")[0]].add(place)
    chosen: list[int] = []
    for line in lines:
        name, _, label = line.removeprefix("./").replace("\t", " ").rpartition(" ")
        found = places.get(line.removeprefix("./")) or (name and label.isdecimal() and places.get(name.strip())) or ()
        if len(found) != 1:
            example = test.paths[test.index[0]] if test.paths else test.index[0]
            raise InputError(
                f"{line!r} in {path} matches {len(found)} test images of {dataset.name}. Each line must name one, "
                f"such as {example}."
            )
        chosen += found
    place, count = Counter(chosen).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} lists {lines[chosen.index(place)]!r} {count} times. Keep one.")
    return replace(dataset, test=shuffled_if_grouped(test[np.array(chosen)]))
