"""A DataLoader or a torch Dataset as a `Split`. It is read once, in parts, which wait on disk until they are needed.

So a loader that shuffles or augments gives one fixed set of samples, and memory does not grow with their number.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from rsbench.core.errors import InputError
from rsbench.core.seeds import seeded
from rsbench.core.user_code import users_code
from rsbench.data.dataset import MAX_SPLIT_BYTES, Split, as_pixels, is_grouped

Prepare = Callable[[Any, Any], tuple[Tensor, Tensor]]
"""Checks a batch of inputs and labels, and gives them as they are stored."""
_BATCH = 32
_PART_BYTES = 2**24
_INPUT_KEYS = ("pixel_values", "x", "image", "images", "img", "input", "inputs", "data")
_LABEL_KEYS = ("y", "label", "labels", "target", "mask")
_JUDGED_SAMPLES, _JUDGED_BYTES, _MOST_SAMPLES = 50_000, 2**28, 10**6
_TOO_LONG = "The loader is sorted by class, and is too long to draw from. Give it shuffle=True."


def is_loader(source: Any) -> bool:
    return isinstance(source, DataLoader | Dataset | Iterator)


def spooled(source: Any, prepare: Prepare, folder: Path, limit: int | None, labelled: bool = True) -> Split:
    """The samples in the order in which they come. ``folder`` must outlive the split.

    Unless the loader shuffles, it reads past the ``limit`` to see whether the classes are in order; if so, to the end.
    """
    is_judged, is_sorted = not labelled or isinstance(getattr(source, "sampler", None), RandomSampler), False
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
            x, y = prepare(*_pair(batch, labelled))
            if (shape := shape or x.shape[1:]) != x.shape[1:]:
                raise InputError(f"The loader gives inputs of shape {(*shape,)}, then {(*x.shape[1:],)}. Resize them.")
            is_bytes, count = is_bytes and x.dtype == torch.uint8, count + len(x)
            waiting.append(x.clone())
            labels += y.tolist()
            if len(waiting) * x.nbytes >= _PART_BYTES:
                write()
            if (
                limit
                and count >= limit
                and not is_judged
                and (count >= _JUDGED_SAMPLES or count * x[0].nbytes >= _JUDGED_BYTES)
            ):
                is_judged, is_sorted = True, len(set(labels)) == 1 or is_grouped(np.array(labels))
            if limit and count >= limit and is_judged and not is_sorted:
                break
            if is_sorted and (count > _MOST_SAMPLES or count * x[0].nbytes > MAX_SPLIT_BYTES):
                raise InputError(_TOO_LONG)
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


def spooled_pairs(source: Any, as_array: Callable[[Any], np.ndarray], folder: Path, limit: int | None) -> int:
    """For masks or several labels: writes each sample's inputs and targets into ``folder``, and gives their number.

    Unless the loader shuffles, it reads past the ``limit`` to see whether several labels are in order.
    """
    count, labels, shuffles = 0, [], isinstance(getattr(source, "sampler", None), RandomSampler)
    with seeded(0):
        for batch in _batches(DataLoader(source, 1) if isinstance(source, Dataset) else source):
            x, y = map(as_array, _pair(batch, labelled=True))
            if len(x) != len(y):
                raise InputError(f"A batch of the loader has {len(x)} inputs and {len(y)} targets.")
            for one, target in zip(x, y, strict=True):
                np.save(folder / f"x{count}.npy", one)
                np.save(folder / f"y{count}.npy", target)
                count += 1
                if limit and target.ndim == 1 and not shuffles:
                    labels.append(target.tolist())
                    if count >= limit and (count >= _JUDGED_SAMPLES or count * one.nbytes >= _JUDGED_BYTES):
                        if is_grouped(np.array(labels)) or labels.count(labels[0]) == count > 1:
                            raise InputError(_TOO_LONG)
                        return count
                elif count == limit:
                    return count
    return count


def with_every_sample(source: Any) -> Any:
    """A loader that was made for training may skip samples, or draw some twice."""
    if not isinstance(source, DataLoader):
        return source
    batches: Any = source.sampler if source.batch_sampler is None else source.batch_sampler
    draws = getattr(batches, "sampler", source.sampler)
    if getattr(draws, "replacement", False) or (
        isinstance(draws, RandomSampler) and len(draws) > len(draws.data_source)
    ):
        raise InputError("The loader draws some samples twice, as with replacement. Pass its dataset.")
    if not (source.drop_last or getattr(batches, "drop_last", False)):
        return source
    if type(source) is not DataLoader or type(source.batch_sampler) is not BatchSampler:
        raise InputError("The loader drops its last samples. Give it drop_last=False.")
    sampler: dict[str, Any] = {} if isinstance(source.dataset, IterableDataset) else {"sampler": batches.sampler}
    same = {name: getattr(source, name) for name in ("collate_fn", "num_workers", "worker_init_fn", "generator")}
    return DataLoader(source.dataset, batches.batch_size, **sampler, **same)


def _batches(loader: Iterable[Any]) -> Iterator[Any]:
    with users_code("Reading the loader"):
        yield from loader


def _pair(batch: Any, labelled: bool) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        inputs, labels = ([key for key in keys if key in batch] for keys in (_INPUT_KEYS, _LABEL_KEYS))
        # Hugging Face keeps the picture beside what its processor made of it.
        if (len(inputs) == 1 or "pixel_values" in inputs) and (len(labels) == 1 or not labelled):
            return batch[inputs[0]], batch[labels[0]] if labelled else None
        raise InputError(
            f"A batch of the loader has the keys {', '.join(map(str, batch))}. It needs just one of "
            f"{', '.join(_INPUT_KEYS)}, and one of {', '.join(_LABEL_KEYS)}; or make it a pair (inputs, labels)."
        )
    if not labelled:
        return batch[0] if isinstance(batch, tuple | list) else batch, None
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(f"A batch of the loader must be (inputs, labels), but it gives a {type(batch).__name__}.")
    return batch[0], batch[1]
