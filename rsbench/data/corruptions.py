"""The test images under common corruptions (Hendrycks and Dietterich 2019): from a folder, or made by a library."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.core.seeds import derive_seed, seeded
from rsbench.data.dataset import MAX_SPLIT_BYTES, Split, as_pixels

SEVERITIES = (1, 2, 3, 4, 5)
HELD_OUT = ("gaussian_blur", "saturate", "spatter", "speckle_noise")
"""The four kinds that are meant for validation, and that published means leave out."""
_DISTRIBUTION, _SMALLEST_SIDE = "imagecorruptions-imaug", 32
_LAYOUT = "It needs labels.npy, and a KIND.npy of uint8 images (5·n, H, W, C) for each kind, as CIFAR-10-C has."


class Corrupted(NamedTuple):
    source: str
    kind: str
    severity: int
    split: Split


def from_folder(folder: Path, test: Split, shape: tuple[int, ...]) -> Iterator[Corrupted]:
    """Each file holds the whole test split once for each severity. Its labels must be the test split's."""
    files = sorted(path for path in folder.glob("[!.]*.npy") if path.name != "labels.npy")
    if not files:
        raise InputError(f"{folder} is no folder of corruptions. {_LAYOUT}")
    labels = _mapped(folder / "labels.npy").reshape(-1)
    n, rest = divmod(len(labels), len(SEVERITIES))
    if rest or test.index.max() >= n or (labels.reshape(-1, n)[:, test.index] != test.labels.numpy()).any():
        raise InputError(
            f"The labels in {folder} are not those of the test images, five times over. Give as --data the clean test "
            "split that it was made from, with the images and the classes in their official order."
        )
    for file in files:
        images, wanted = _mapped(file), (len(labels), *shape[1:], shape[0])
        images = images[..., None] if images.ndim == 3 else images
        if images.dtype != np.uint8 or images.shape != wanted:
            raise InputError(f"{file} holds {images.dtype} of shape {images.shape}, not uint8 of {wanted}. {_LAYOUT}")
        for severity in SEVERITIES:
            part = images[(severity - 1) * n : severity * n]
            yield Corrupted(folder.name, file.stem, severity, replace(test, read=partial(_rows_of, part)))


def _mapped(file: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} ({summary(error)}). {_LAYOUT}") from error


def _rows_of(images: np.ndarray, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(images[rows])).permute(0, 3, 1, 2).contiguous()


def generated(test: Split, shape: tuple[int, ...]) -> Iterator[Corrupted]:
    """At the strengths of ImageNet-C. An image's noise depends only on its place in the data, and on the corruption."""
    if min(shape[1:]) < _SMALLEST_SIDE or shape[0] not in (1, 3):
        raise InputError(
            f"Corruptions are generated for grey or RGB images of at least {_SMALLEST_SIDE} pixels a side, and these "
            f"have shape {shape} (C, H, W). Give --corruptions a folder instead. {_LAYOUT}"
        )
    library = import_extra("imagecorruptions", "corruptions")
    kinds, source = library.get_corruption_names("all"), f"{_DISTRIBUTION} {metadata.version(_DISTRIBUTION)}"
    if len(test) > (most := MAX_SPLIT_BYTES // (len(kinds) * len(SEVERITIES) * int(np.prod(shape)))):
        raise InputError(
            f"The corruptions of over {most:,} such images pass {MAX_SPLIT_BYTES >> 30} GiB. Lower --limit."
        )
    for kind in sorted(kinds):
        for severity in SEVERITIES:
            yield Corrupted(source, kind, severity, replace(test, read=partial(_made, library, test, kind, severity)))


def _made(library: Any, test: Split, kind: str, severity: int, rows: np.ndarray) -> Tensor:
    clean = (as_pixels(test.read(rows)) * 255).round().byte().permute(0, 2, 3, 1)
    takes_seed, images = "seed" in inspect.signature(library.corruption_dict[kind]).parameters, []
    with seeded(0):
        for row, image in zip(rows.tolist(), clean.numpy(), strict=True):
            np.random.seed(seed := derive_seed(kind, severity, row) % 2**32)
            images.append(
                library.corrupt(np.ascontiguousarray(image), severity, kind, **{"seed": seed} if takes_seed else {})
            )
    made = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    return made if clean.shape[3] == 3 else made.float().mean(1, keepdim=True).round().byte()
