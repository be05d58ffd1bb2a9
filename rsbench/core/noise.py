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


def uniform(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    """In [0, 1)."""
    return _windows(_table(False, device), shape, generator)


def normal(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    return _windows(_table(True, device), shape, generator)


def signs(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    """±1."""
    return uniform(shape, generator, device).round_().mul_(2).sub_(1)


@cache
def _table(is_normal: bool, device: torch.device) -> Tensor:
    draw = torch.randn if is_normal else torch.rand
    return draw(_TABLE, generator=make_generator("noise"), dtype=torch.float32).to(device)


def _windows(table: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    count = math.prod(shape)
    starts = torch.randint(_TABLE - _WINDOW, (count // _WINDOW + 1,), generator=generator).tolist()
    parts = [table[start : start + min(_WINDOW, count - k * _WINDOW)] for k, start in enumerate(starts)]
    return torch.cat(parts).view(*shape)
