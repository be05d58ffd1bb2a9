"""The passes that an attack has spent, and the flags that it has raised."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor


class QueryCounter:
    """A pass is one sample through the model once: each draw of a random model counts, and an ensemble is one."""

    def __init__(self, n: int, device: torch.device, on_passes: Callable[[int, int], object] | None = None) -> None:
        self.forwards = self.backwards = 0
        self.flags: dict[str, Tensor] = defaultdict(lambda: torch.zeros(n, dtype=torch.bool, device=device))
        self._device, self._on_passes = device, on_passes

    @property
    def passes(self) -> int:
        return self.forwards + self.backwards

    def branch(self, n: int) -> "QueryCounter":
        """A counter with flags of its own, whose passes count here too."""
        return QueryCounter(n, self._device, self.count)

    def count(self, forwards: int = 0, backwards: int = 0) -> None:
        self.forwards += forwards
        self.backwards += backwards
        if self._on_passes:
            self._on_passes(forwards, backwards)

    def flag(self, name: str, rows: Tensor, raised: Tensor | bool = True) -> None:
        self.flags[name][rows] |= raised
