"""From an image file to the pixels that ε bounds."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rsbench.core.choices import Interpolation
from rsbench.core.errors import InputError, summary

_SURVEYED = 2000  # headers; a larger folder is judged by this many, evenly spaced
_ORIENTATION_TAG, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


@dataclass(frozen=True)
class Framing:
    """A way to bring a picture of any size to ``size`` (H, W). ``words`` must tell it from every other way."""

    words: str
    size: tuple[int, ...]
    apply: Callable[[Image.Image], Any] = field(compare=False, repr=False)
    """Gives a picture, or uint8 [H, W, C]."""
    channels: int | None = None
    """Set by a model's own config."""


def squashed(size: Sequence[int], interpolation: Interpolation | None = None) -> Framing:
    method = Image.Resampling[(interpolation or "bilinear").upper()]
    words = f"resized to {size[0]}×{size[1]} ({method.name.lower()})"
    return Framing(words, tuple(size), lambda image: image.resize((size[1], size[0]), method))


def resized_and_cropped(
    resize: Sequence[int] | None, crop: Sequence[int] | None, interpolation: Interpolation | None
) -> Framing:
    """As torchvision's Resize and CenterCrop. One number resizes the shorter side, and is the crop by default."""
    from torchvision.transforms import InterpolationMode, functional

    size, method = crop or resize, InterpolationMode(interpolation or "bilinear")
    assert size is not None
    height, width = size[0], size[-1]
    if resize and (height > resize[0] or width > resize[-1]):
        raise InputError(f"--crop {height}×{width} is larger than --resize, so it would add black borders. Swap them.")

    def apply(image: Image.Image) -> Image.Image:
        image = functional.resize(image, list(resize), method) if resize else image
        if image.height < height or image.width < width:
            raise ValueError(f"its {image.height}×{image.width} pixels are fewer than --crop takes; add --resize")
        return functional.center_crop(image, [height, width])

    sides = resize and ("×".join(map(str, resize)) if len(resize) > 1 else f"{resize[0]} on the shorter side")
    words = [f"resized to {sides} ({method.value})"] * bool(resize) + [f"cropped to the central {height}×{width}"]
    return Framing(" and ".join(words), (height, width), apply)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise ValueError("it has several pages, and 3-D volumes are not supported")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {file} ({summary(error)}). Replace or remove it.") from error


@dataclass(frozen=True)
class Survey:
    channels: int
    """1 only if every image is grey."""
    size: tuple[int, int]
    """The commonest (H, W)."""
    others: float
    """The share of the images that have another."""


def survey(files: Sequence[str | Path]) -> Survey:
    """Reads headers only."""
    sizes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for file in files[:: -(-len(files) // _SURVEYED)]:
        with _opened(Path(file)) as image:
            sideways = "exif" in image.info and image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS
            sizes[(image.width, image.height) if sideways else (image.height, image.width)] += 1
            if image.mode == "P" or Image.getmodebase(image.mode) != "L":
                channels = 3
    size, count = sizes.most_common(1)[0]
    return Survey(channels, size, 1 - count / sizes.total())


@dataclass(frozen=True)
class Decoder:
    channels: int
    framing: Framing

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.framing.size

    def __call__(self, file: str | Path) -> np.ndarray:
        """uint8 [C, H, W]."""
        with _opened(Path(file)) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255 instead of scaling
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no known range; save it with 8 or 16 bits")
            framed = self.framing.apply(image.convert("L" if self.channels == 1 else "RGB"))
            return np.asarray(framed).reshape(*self.framing.size, self.channels).transpose(2, 0, 1)


def decoder_to(shape: Sequence[int]) -> Decoder:
    if shape[0] not in (1, 3):
        raise InputError(f"The data has {shape[0]} channels, and image files have 1 or 3. Use an .npz file.")
    return Decoder(shape[0], squashed(shape[1:]))
