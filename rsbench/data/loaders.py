"""A DataLoader or a torch Dataset as a `Split`. It is read once, in parts, which wait on disk until they are needed.

So a loader that shuffles or augments gives one fixed set of samples, and memory does not grow with their number.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rsbench.core.errors import InputError
from rsbench.core.seeds import seeded
from rsbench.core.user_code import users_code
from rsbench.data.dataset import Split, as_pixels

Prepare = Callable[[Any, Any], tuple[Tensor, Tensor]]
"""Checks a batch of inputs and labels, and gives them as they are stored."""
_BATCH = 32
_PART_BYTES = 2**24
_KEYS = ("x", "image", "images", "img", "pixel_values", "input", "inputs"), ("y", "label", "labels", "target")


def is_loader(source: Any) -> bool:
    return isinstance(source, DataLoader | Dataset | Iterator)


def spooled(source: Any, prepare: Prepare, folder: Path, limit: int | None) -> Split:
    """The first ``limit`` samples, in the order in which they come. ``folder`` must outlive the split."""
    labels: list[int] = []  # small tensors would pin the freed batches between them in memory
    waiting: list[Tensor] = []
    starts, shape, is_bytes, count = [0], None, True, 0

    def write() -> None:
        part = torch.cat(waiting if is_bytes else [*map(as_pixels, waiting)])
        np.save(folder / f"{len(starts) - 1}.npy", part.numpy())
        starts.append(count)
        waiting.clear()

    with seeded(0):  # so that a second call meets the same order, and resumes
        for batch in _batches(DataLoader(source, _BATCH) if isinstance(source, Dataset) else source):
            x, y = (part[: limit and limit - count] for part in prepare(*_pair(batch)))
            if (shape := shape or x.shape[1:]) != x.shape[1:]:
                raise InputError(f"The loader gives inputs of shape {(*shape,)}, then {(*x.shape[1:],)}. Resize them.")
            is_bytes, count = is_bytes and x.dtype == torch.uint8, count + len(x)
            waiting.append(x.clone())
            labels += y.tolist()
            if len(waiting) * x.nbytes >= _PART_BYTES:
                write()
            if count == limit:
                break
    if not count:
        raise InputError("The loader gives no samples.")
    if waiting:
        write()

    def read(rows: np.ndarray) -> Tensor:
        parts = np.searchsorted(starts, rows, side="right") - 1
        found = torch.empty(len(rows), *shape or (), dtype=torch.uint8 if is_bytes else torch.float32)
        for part in np.unique(parts):
            values = torch.from_numpy(np.load(folder / f"{part}.npy", "r")[rows[parts == part] - starts[part]])
            found[parts == part] = values if is_bytes else as_pixels(values)
        return found

    return Split(np.arange(count), torch.tensor(labels), read)


def _batches(loader: Iterable[Any]) -> Iterator[Any]:
    with users_code("Reading the loader"):
        yield from loader


def _pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        found = [[key for key in keys if key in batch] for keys in _KEYS]
        if len(found[0]) == len(found[1]) == 1:
            return batch[found[0][0]], batch[found[1][0]]
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        return batch[0], batch[1]
    given = f"the keys {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
    raise InputError(f"A batch of the loader must be (inputs, labels), but it gives {given} with no such pair.")
