"""Random numbers for the steps of an attack, which need no upload and are the same on every device.

They are windows of a fixed table that lies on the device, at places that a generator on the CPU chooses. That is
random enough to propose points. Nothing that decides a result or bounds a probability may use them.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from rsbench.core.seeds import make_generator

_TABLE, _WINDOW = 2**19, 2**16
_DRAWS_TABLE, _DRAWS_WINDOW = 2**21, 2**20  # so that most layers' noise is one window, and needs no copy
_MOST_KEPT = 2**28  # values of a model's deployed draws; any more are drawn again each time


def uniform(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    """In [0, 1)."""
    return _copied(_table(False, device), shape, generator)


def normal(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    return _copied(_table(True, device), shape, generator)


def signs(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    """±1."""
    return uniform(shape, generator, device).round_().mul_(2).sub_(1)


class Draws:
    """The random numbers of a model's draws, by seed. Never write to them.

    The deployed draws, which are even, decide its answers. Theirs come from the CPU's generator, as in every release,
    and are uploaded once. The attacks' draws take theirs from the table.
    """

    def __init__(self, is_normal: bool) -> None:
        self._is_normal, self._kept, self._values = is_normal, dict[tuple[object, ...], list[Tensor]](), 0

    def __call__(self, seed: int, shapes: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
        if seed & 1:
            generator, table = make_generator(seed), _table(self._is_normal, device, _DRAWS_TABLE)
            return [_shared(table, shape, generator) for shape in shapes]
        if (found := self._kept.get(key := (seed, device, *shapes))) is None:
            generator, draw = make_generator(seed), torch.randn if self._is_normal else torch.rand
            found = [draw(shape, generator=generator).to(device) for shape in shapes]
            self._values += sum(part.numel() for part in found)
            if self._values <= _MOST_KEPT:
                self._kept[key] = found
        return found

    def __deepcopy__(self, _: object) -> "Draws":
        return self


@cache
def _table(is_normal: bool, device: torch.device, size: int = _TABLE) -> Tensor:
    draw = torch.randn if is_normal else torch.rand
    return draw(size, generator=make_generator("noise"), dtype=torch.float32).to(device)


def _copied(table: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """The caller may write to it."""
    return torch.cat(_windows(table, shape, generator, _WINDOW)).view(*shape)


def _shared(table: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """A view of the table, if one window is enough."""
    parts = _windows(table, shape, generator, _DRAWS_WINDOW)
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(*shape)


def _windows(table: Tensor, shape: Sequence[int], generator: torch.Generator, width: int) -> list[Tensor]:
    count = math.prod(shape)
    starts = torch.randint(len(table) - width, (count // width + 1,), generator=generator).tolist()
    return [table[start : start + min(width, count - k * width)] for k, start in enumerate(starts)]
