"""Independent, repeatable random streams that leave the caller's generators alone."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rsbench.core.compute import current_device


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, such as (run seed, role, member)."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def make_generator(*parts: int | str) -> torch.Generator:
    """A private generator. It is on the CPU, so that every device sees the same numbers."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed every global generator that a model on ``device`` may draw from. Use inside `forked_globals`."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with current_device(device):
            torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def forked_globals(device: torch.device) -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python back as they were on leaving."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Run code that draws from the global generators, repeatably and without trace."""
    with forked_globals(torch.device(device)):
        seed_globals(seed, torch.device(device))
        yield
