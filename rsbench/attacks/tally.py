"""What an attack has spent, and the oddities that it met on the way."""

from collections.abc import Callable

import torch
from torch import Tensor

from rsbench.repair.repaired import REMEDIES

FLAGS = (
    "zero_gradient",
    "nan_gradient",
    "nan_output",
    "nan_point",
    "broken_late",
    "scores_only",
    "no_gradient",
    *REMEDIES,
)


class Tally:
    """A pass is one sample through the model once: each draw of a random model counts, and an ensemble is one."""

    def __init__(
        self,
        n: int,
        device: torch.device,
        on_passes: Callable[[int], object] | None = None,
        parent: "Tally | None" = None,
    ) -> None:
        self.forwards = self.backwards = 0
        self.flags = {name: torch.zeros(n, dtype=torch.bool, device=device) for name in FLAGS}
        self._device, self._on_passes, self._parent = device, on_passes, parent

    @property
    def passes(self) -> int:
        return self.forwards + self.backwards

    def branch(self, n: int) -> "Tally":
        """A tally with flags of its own, whose passes count here too."""
        return Tally(n, self._device, parent=self)

    def count(self, forwards: int = 0, backwards: int = 0) -> None:
        if self._parent:
            self._parent.count(forwards, backwards)
        self.forwards += forwards
        self.backwards += backwards
        if self._on_passes:
            self._on_passes(forwards + backwards)

    def flag(self, name: str, rows: Tensor, raised: Tensor | bool = True) -> None:
        self.flags[name][rows] |= raised
