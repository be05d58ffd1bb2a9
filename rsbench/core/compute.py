"""Where and how a network runs: the device, its precision, and batches that shrink when memory runs out."""

import ctypes
import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rsbench.core.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")
_TINY_INPUT, _TINY_BATCH = 256, 512  # values of a sample; samples


def resolve_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    if not available[name]:
        raise InputError(f"PyTorch finds no {name} device on this machine. Use --device cpu or --device auto.")
    return torch.device(name)


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def default_batch_size(device: torch.device) -> int:
    """Larger batches are slower on a CPU, where each pass has to fetch their memory from the system again."""
    return {"cpu": 128, "cuda": 512}.get(device.type, 256)


@lru_cache(maxsize=256)
def constants(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uploaded once. Never write to it."""
    return torch.tensor(values, dtype=dtype, device=device)


def places_of(*masks: Tensor) -> list[Tensor]:
    """Where each of the masks [B] is true, after one wait for the device in all."""
    if masks[0].is_cpu:
        return [mask.nonzero()[:, 0] for mask in masks]
    counts = torch.stack([mask.sum() for mask in masks]).tolist()
    return [(~mask).int().argsort(stable=True)[:count] for mask, count in zip(masks, counts, strict=True)]


def release_freed_memory() -> None:
    """Small results that lie between large freed tensors keep glibc from using that space again, or returning it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def as_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64; MPS has no such type, so there it moves to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, and cuDNN kernels that give the same result each time."""
    backends: Any = torch.backends
    on_cuda = device.type == "cuda"
    kinds = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if on_cuda:
        kinds += [backends.cudnn.conv, backends.cudnn.rnn]
    reduced = {kind: kind.fp32_precision for kind in kinds if kind.fp32_precision not in ("none", "ieee")}
    with ExitStack() as restore:
        for kind in kinds if reduced else ():
            restore.callback(_restore_precision, kind, kind.fp32_precision)
        # torch has an older interface too. Its getters, which users' models call, raise unless the two agree.
        with suppress(RuntimeError):
            if on_cuda and reduced and backends.cudnn.allow_tf32:
                restore.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (level := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, level)
                torch.set_float32_matmul_precision("highest")
        for kind in reduced:
            kind.fp32_precision = "ieee"
        with repeatable_kernels(), torch.autocast(device.type, enabled=False), current_device(device):
            yield


def _restore_precision(kind: Any, precision: str) -> None:
    """A value that was inherited from ``torch.backends.fp32_precision`` must be inherited again."""
    kind.fp32_precision = "none"
    if kind.fp32_precision != precision:
        kind.fp32_precision = precision


def current_device(device: torch.device) -> AbstractContextManager[Any]:
    """Seeding, ART and a bare ``.cuda()`` all act on the current GPU, which need not be the model's."""
    return torch.cuda.device(device) if device.type == "cuda" and device.index is not None else nullcontext()


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA raises a class of its own. MPS, the CPU's allocator, cuBLAS and cuDNN raise a RuntimeError that says so."""
    says_so = any(words in str(error) for words in ("out of memory", "can't allocate memory", "_ALLOC_FAILED"))
    return isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and says_so)


@dataclass
class Batcher:
    """Runs work in batches of ``size``, which halves for good whenever the device runs out of memory."""

    size: int
    shrunk_from: list[int] = field(default_factory=list)
    stretches: bool = False
    """Whether tiny inputs go in larger batches, since the cost of a call would outweigh their arithmetic."""

    def retry(self, work: Callable[[], T]) -> T:
        """Call ``work``, which reads ``size``, until it fits."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.size == 1:
                    raise
            self.shrunk_from.append(self.size)
            self.size, self.stretches = self.size // 2, False
            log.warning("Out of device memory: going on with batches of %d.", self.size)

    def size_for(self, x: Tensor) -> int:
        is_tiny = self.stretches and x.is_floating_point() and x.shape[1:].numel() <= _TINY_INPUT
        return max(self.size, _TINY_BATCH * is_tiny)

    def map(self, function: Callable[..., tuple[Tensor, ...]], *columns: Tensor) -> tuple[Tensor, ...]:
        """Apply ``function`` to equal slices of the columns, and join each of its results in order."""
        parts: list[tuple[Tensor, ...]] = []
        done = 0

        def next_part() -> tuple[Tensor, ...]:
            return function(*(column[done : done + self.size_for(columns[0])] for column in columns))

        while done < len(columns[0]):
            parts.append(self.retry(next_part))
            done += self.size_for(columns[0])
        return parts[0] if len(parts) == 1 else tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))


def batcher_for(size: int | None, device: torch.device) -> Batcher:
    return Batcher(size or default_batch_size(device), stretches=not size)
