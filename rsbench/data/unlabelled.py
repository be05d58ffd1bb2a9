"""Samples that need no labels, such as an OoD set, brought to the shape of the run's data."""

import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.errors import InputError
from rsbench.data.dataset import Dataset, Split, View, as_pixels, without_labels
from rsbench.data.folders import loose_images
from rsbench.data.load import data_name, load_dataset
from rsbench.data.npz import load_npz, unlabelled_npz
from rsbench.data.table_files import is_table_file

STAND_IN = "stand-in-letters"
_LETTERS = sorted(set(string.ascii_uppercase) - set("BDGIJLOQSTZ"))  # those left out pass for digits
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class OODSet:
    name: str
    split: Split
    note: str = ""


def load_ood(source: str, root: Path, like: Dataset, cache: Path | None = None, for_training: bool = False) -> OODSet:
    """A name, a file or a folder, with or without labels. Of splits, the test split is taken unless it is to train."""
    path, shape = Path(source), like.shape
    if is_table_file(path) != bool(like.encode):
        wanted = "a table with the same columns" if like.encode else "images"
        raise InputError(f"{path.name} is not of the same kind as {like.name}. Give {wanted}.")
    if like.encode:
        return OODSet(data_name(source), like.encode(path))
    if like.kind == "array":
        return fitted(path.stem, arrays_like(path, like), shape, converts=False)
    if source == STAND_IN:
        note = f"{STAND_IN} are printed capitals, an offline stand-in for real OoD data. Name some with --ood."
        return OODSet(STAND_IN, _letters(shape), note)
    if path.is_absolute() and path.is_dir():
        split, note = loose_images(path, like.file_decoder, cache)
        return OODSet(path.name, split, note)
    if path.suffix.lower() == ".npz" and path.is_file() and (images := unlabelled_npz(path)) is not None:
        return fitted(path.stem, images, shape)
    found = load_dataset(source, root, for_training, View(pixels=like.pixels))
    return fitted(data_name(source), (for_training and found.train) or found.test, shape)


def arrays_like(path: Path, like: Dataset) -> Split:
    if path.suffix.lower() != ".npz" or not path.is_file():
        raise InputError(f"{path.name} is not of the same kind as {like.name}. Give an existing .npz file.")
    arguments = path, like.domain.own_units, like.given_values
    return unlabelled_npz(*arguments) or load_npz(*arguments).test


def fitted(name: str, split: Split, shape: tuple[int, ...], converts: bool = True) -> OODSet:
    found = tuple(split[:1].images().shape[1:])
    if found == shape:
        return OODSet(name, split)
    if not converts or len(found) != 3:
        raise InputError(f"{name} has samples of shape {found}, and the data {shape}. Give the same.")
    if found[0] != shape[0] and found[0] != 1 and (found[0], shape[0]) != (3, 1):
        raise InputError(
            f"{name} has {found[0]} channels and the data {shape[0]}. Save it as grey, or with {shape[0]}."
        )
    converted = Split(split.index, split.labels, lambda rows: _converted(split.read(rows), shape))
    return OODSet(name, converted, f"{name} was converted from shape {found} to {shape} (C, H, W).")


def _converted(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    x = as_pixels(images)
    if x.shape[1] > shape[0]:
        x = torch.einsum("bchw,c->bhw", x, torch.tensor(_LUMA))[:, None]
    x = F.interpolate(x, shape[1:], mode="bilinear", antialias=True).clamp(0, 1).expand(-1, *shape)
    return (x * 255).round().byte() if images.dtype == torch.uint8 else x.contiguous()


def _letters(shape: tuple[int, ...], count: int = 360) -> Split:
    """White on black and as tall as the image, as the digits are, in varied weights and slants."""
    random, font, images = np.random.RandomState(0), ImageFont.load_default(40), []
    for _ in range(count):
        page = Image.new("L", (96, 96))
        weight = int(random.randint(1, 4))
        ImageDraw.Draw(page).text((48, 48), random.choice(_LETTERS), 255, font, "mm", stroke_width=weight)
        page = page.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
        image = Image.new("L", (32, 32))
        width = int(random.randint(18, 25))
        image.paste(page.crop(page.getbbox()).resize((width, 32)), (16 - width // 2, 0))
        images.append(np.asarray(image.resize((shape[2], shape[1]), Image.Resampling.BOX)))
    return without_labels(torch.from_numpy(np.stack(images))[:, None].repeat(1, shape[0], 1, 1))
