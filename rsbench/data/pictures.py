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
_DECODED = 50  # of those that may be transparent or have 16 bits
_MOST_RESIZED = 2**26  # pixels, before the crop
_METADATA = {"exif", "xmp", "XML:com.adobe.xmp"}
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
        if resize and len(resize) == 1 and resize[0] ** 2 * max(image.size) / min(image.size) > _MOST_RESIZED:
            raise ValueError(f"resizing its {image.height}×{image.width} pixels gives more than {_MOST_RESIZED:,}")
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
        with file.open("rb") as stream, Image.open(stream) as image:  # by its path, a turned TIFF is decoded wrongly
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
    doubts: tuple[str, ...] = ()
    """Warnings of pixels that may not be read as they were meant."""


def _has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def survey(files: Sequence[str | Path]) -> Survey:
    """Reads headers, and the pixels of only a few."""
    sizes: Counter[tuple[int, int]] = Counter()
    channels, transparent, deep = 1, [], []
    for file in map(Path, files[:: -(-len(files) // _SURVEYED)]):
        with _opened(file) as image:
            is_tagged = image.format != "TIFF" and _METADATA & image.info.keys()  # a TIFF's size is turned already
            sideways = is_tagged and image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS
            sizes[(image.width, image.height) if sideways else (image.height, image.width)] += 1
            if image.mode == "P" or Image.getmodebase(image.mode) != "L":
                channels = 3
            transparent += [file] * image.has_transparency_data
            deep += [file] * _has_16_bits(image)
    size, count = sizes.most_common(1)[0]
    return Survey(channels, size, 1 - count / sizes.total(), tuple(_doubts(transparent, deep)))


def _doubts(transparent: Sequence[Path], deep: Sequence[Path]) -> Iterator[str]:
    def some(files: Sequence[Path], read: Callable[[Image.Image], Any]) -> Iterator[tuple[Path, np.ndarray]]:
        for file in files[:: len(files) // _DECODED + 1]:
            with _opened(file) as image:
                yield file, np.asarray(read(image))

    alphas = some(transparent, lambda image: image.convert("RGBA").getchannel("A"))
    if file := next((file for file, alpha in alphas if alpha.min() < 255), None):
        yield (
            f"Some images, such as {file.name}, are partly transparent. The alpha channel is dropped, as by "
            "torchvision, so black ink on a transparent background is all black. Save them on an opaque background."
        )
    if deep and (top := max(int(pixels.max()) for _, pixels in some(deep, lambda image: image))) < 2**14:
        yield (
            f"16-bit images, such as {deep[0].name}, reach only {top} of 65535, so they are read as nearly black and "
            "ε is large beside the signal. Rescale them to the full range."
        )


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
            if _has_16_bits(stored):  # Pillow's own conversion clips at 255 instead of scaling
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no known range; save it with 8 or 16 bits")
            framed = self.framing.apply(image.convert("L" if self.channels == 1 else "RGB"))
            return np.asarray(framed).reshape(*self.framing.size, self.channels).transpose(2, 0, 1)


def decoder_to(shape: Sequence[int]) -> Decoder:
    if shape[0] not in (1, 3):
        raise InputError(f"The data has {shape[0]} channels, and image files have 1 or 3. Use an .npz file.")
    return Decoder(shape[0], squashed(shape[1:]))
