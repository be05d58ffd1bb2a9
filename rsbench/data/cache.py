"""Image files decoded when first needed, and once: into memory if they are few, else into a file that processes share.

``KEY.pixels`` is sparse, with a row for each file. ``KEY.stamps`` has a checksum of each row and of the version
of its file. Two processes that decode one row write the same bytes, so they need no lock.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.data.dataset import MAX_SPLIT_BYTES
from rsbench.data.pictures import Decoder

CACHE_FORMAT = 3
IN_MEMORY_BYTES = 2**26


class Pictures:
    """The ``read`` of a `Split`. With no ``folder``, files that are too many for memory are decoded each time."""

    def __init__(self, files: Sequence[str], decoder: Decoder, folder: Path | None) -> None:
        self.files, self.decoder, self._folder = files, decoder, folder
        self._row_bytes = math.prod(decoder.shape)
        self.is_large = len(files) * self._row_bytes > IN_MEMORY_BYTES
        self._kept: dict[int, np.ndarray] = {}
        self._paths: list[Path] = []

    def __call__(self, rows: np.ndarray) -> Tensor:
        if len(rows) * self._row_bytes > MAX_SPLIT_BYTES:
            raise InputError(
                f"{len(rows)} images of shape {self.decoder.shape} take more than the limit of "
                f"{MAX_SPLIT_BYTES // 2**30} GiB. Make them smaller with --resize, or lower --shard-size."
            )
        if self.is_large and self._folder:
            return torch.from_numpy(self._through_the_file(rows, self._folder))
        kept = {} if self.is_large else self._kept
        lacking = [row for row in dict.fromkeys(rows.tolist()) if row not in kept]
        kept.update(zip(lacking, self._decoded(lacking), strict=True))
        images = np.array([kept[row] for row in rows.tolist()], np.uint8)
        return torch.from_numpy(images.reshape(len(rows), *self.decoder.shape))

    def _decoded(self, rows: Sequence[int]) -> Iterable[np.ndarray]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            yield from pool.map(self.decoder, [self.files[row] for row in rows])

    def _through_the_file(self, rows: np.ndarray, folder: Path) -> np.ndarray:
        pixels, stamps = self._paths = self._paths or self._create(folder)
        images = np.asarray(np.memmap(pixels, np.uint8, "r", shape=(len(self.files), *self.decoder.shape))[rows])
        versions = [_version(self.files[row]) for row in rows]
        stale = np.flatnonzero(np.memmap(stamps, np.int64, "r")[rows] != [*map(_stamp, versions, images)])
        if len(stale):
            for place, image in zip(stale, self._decoded(rows[stale].tolist()), strict=True):
                images[place] = image
            _write_rows(pixels, rows[stale], (images[place] for place in stale))
            _write_rows(stamps, rows[stale], (np.array(_stamp(versions[k], images[k]), np.int64) for k in stale))
        return images

    def _create(self, folder: Path) -> list[Path]:
        key = digest(
            [CACHE_FORMAT, self.files, self.decoder.shape, self.decoder.framing.words, vars(self.decoder.pixels)]
        )
        sizes = {folder / f"{key}.pixels": self._row_bytes, folder / f"{key}.stamps": 8}
        folder.mkdir(parents=True, exist_ok=True)
        for path, size in sizes.items():
            with path.open("ab") as stream:
                stream.truncate(len(self.files) * size)
        return [*sizes]


def _version(file: str) -> tuple[int, ...]:
    status = Path(file).stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _stamp(version: tuple[int, ...], image: np.ndarray) -> int:
    """Never 0, which marks a row that was not written."""
    return hash((*version, zlib.crc32(image.data))) | 1


def _write_rows(path: Path, rows: np.ndarray, values: Iterable[np.ndarray]) -> None:
    """Not through the map, where a full disk would kill the process instead of raising an error."""
    with path.open("r+b") as stream:
        for row, value in zip(rows.tolist(), values, strict=True):
            stream.seek(row * value.nbytes)
            stream.write(value.tobytes())
