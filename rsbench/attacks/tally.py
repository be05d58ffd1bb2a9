"""What an attack has spent, and the oddities that it met on the way."""

from collections.abc import Callable

import torch
from torch import Tensor

FLAGS = ("zero_gradient", "nan_gradient", "nan_output", "nan_point", "broken_late")


class Tally:
    """A pass is one sample through the model once: each draw of a random model counts, and an ensemble is one."""

    def __init__(self, n: int, device: torch.device, on_passes: Callable[[int], object] | None = None) -> None:
        self.forwards = self.backwards = 0
        self.flags = {name: torch.zeros(n, dtype=torch.bool, device=device) for name in FLAGS}
        self._on_passes = on_passes

    @property
    def passes(self) -> int:
        return self.forwards + self.backwards

    def count(self, forwards: int = 0, backwards: int = 0) -> None:
        self.forwards += forwards
        self.backwards += backwards
        if self._on_passes:
            self._on_passes(forwards + backwards)

    def flag(self, name: str, rows: Tensor, raised: Tensor) -> None:
        self.flags[name][rows] |= raised
