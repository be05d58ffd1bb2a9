"""From an image file to the pixels that ε bounds."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rsbench.core.choices import Background, Interpolation
from rsbench.core.errors import InputError, summary

_SURVEYED = 2000  # headers; a larger folder is judged by this many, evenly spaced
_DECODED = 50  # of those that have 16 bits
_MOST_RESIZED = 2**26  # pixels, before the crop
_METADATA = {"exif", "xmp", "XML:com.adobe.xmp"}
_DARK = 2**14  # 16-bit images that stay below this may have fewer bits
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


@dataclass(frozen=True)
class PixelFormat:
    """What a file does not say of its own pixels."""

    bit_depth: int | None = None
    background: Background | None = None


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
    words = ([f"resized to {sides} ({method.value})"] if resize else []) + [f"cropped to the central {height}×{width}"]
    return Framing(" and ".join(words), (height, width), apply)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with file.open("rb") as stream, Image.open(stream) as image:  # by its path, a turned TIFF is decoded wrongly
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise ValueError("it has several pages, and 3-D volumes are not supported")
            yield image
    except InputError:
        raise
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


def _has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def survey(files: Sequence[str | Path], bit_depth: int | None) -> Survey:
    """Reads headers, and the pixels of PNG files, after which an orientation may come."""
    sizes: Counter[tuple[int, int]] = Counter()
    channels, deep, deep_colours = 1, [], []
    for file in map(Path, files[:: -(-len(files) // _SURVEYED)]):
        with _opened(file) as image:
            if _has_16_bits(image):
                deep.append(file)
            elif ";16" in str([tile[3] for tile in getattr(image, "tile", ())]):  # gone once the pixels are read
                deep_colours.append(file)
            # A TIFF's size is turned already.
            may_be_tagged = image.format == "PNG" or (image.format != "TIFF" and _METADATA & image.info.keys())
            sideways = may_be_tagged and image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS
            sizes[(image.width, image.height) if sideways else (image.height, image.width)] += 1
            if image.mode == "P" or Image.getmodebase(image.mode) != "L":
                channels = 3
    if deep and not bit_depth and (top := max(map(_brightest, deep[:: len(deep) // _DECODED + 1]))) < _DARK:
        raise InputError(
            f"16-bit images, such as {deep[0]}, reach only {top} of 65535, so they would be read as nearly black. Say "
            f"how many bits they use, such as --bit-depth {max(8, top.bit_length())}; 16 reads them as they are."
        )
    if deep_colours and bit_depth != 16 and (bit_depth or not _reach(deep_colours, _DARK // 256)):
        raise InputError(
            f"Of colour images with 16 bits, such as {deep_colours[0]}, only the upper 8 can be read, and these would "
            "be nearly black. Rescale them to the full range, or give --bit-depth 16 to read them as they are."
        )
    if not _reach(files, 2) and _reach(files, 1):
        raise InputError(f"Images such as {files[0]} reach only 1 of 255. Save them with 255 for white.")
    size, count = sizes.most_common(1)[0]
    return Survey(channels, size, 1 - count / sizes.total())


def _reach(files: Sequence[str | Path], value: int) -> bool:
    return any(_brightest(Path(file)) >= value for file in files[:: len(files) // _DECODED + 1])


def _brightest(file: Path) -> int:
    with _opened(file) as image:
        return int(np.asarray(image.convert("RGB") if image.mode in ("1", "P") else image).max())


def _as_8_bits(image: Image.Image, bits: int, file: str | Path) -> Image.Image:
    """Pillow's own conversion clips at 255 instead of scaling."""
    if (top := (values := np.asarray(image)).max()) >= 2**bits:
        raise InputError(f"{file} reaches {top}, which takes more than {bits} bits. Raise --bit-depth.")
    return Image.fromarray((values / ((2**bits - 1) / 255)).round().astype(np.uint8))


def _opaque(image: Image.Image, background: Background | None, file: str | Path) -> Image.Image:
    if background == "ignore" or not image.has_transparency_data:
        return image
    if np.asarray((layers := image.convert("RGBA")).getchannel("A")).min() == 255:
        return image
    if not background:
        raise InputError(
            f"{file} is partly transparent. Say what lies behind it, with --background white or black; ignore drops "
            "the alpha channel, as torchvision does."
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, background), layers)


@dataclass(frozen=True)
class Decoder:
    channels: int
    framing: Framing
    pixels: PixelFormat

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.framing.size

    def __call__(self, file: str | Path) -> np.ndarray:
        """uint8 [C, H, W]."""
        with _opened(Path(file)) as stored:
            image = ImageOps.exif_transpose(stored)
            if _has_16_bits(stored):
                image = _as_8_bits(image, self.pixels.bit_depth or 16, file)
            elif image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no known range; save it with 8 or 16 bits")
            image = _opaque(image, self.pixels.background, file)
            framed = self.framing.apply(image.convert("L" if self.channels == 1 else "RGB"))
            return np.asarray(framed).reshape(*self.framing.size, self.channels).transpose(2, 0, 1)


def decoder_to(shape: Sequence[int], pixels: PixelFormat) -> Decoder:
    if shape[0] not in (1, 3):
        raise InputError(f"The data has {shape[0]} channels, and image files have 1 or 3. Use an .npz file.")
    return Decoder(shape[0], squashed(shape[1:]), pixels)
