"""What happens at every pass of a running attack: the bar moves and shows the figure so far, and time may run out."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rsbench.attacks.judge import Judge
from rsbench.core.deadline import Deadline

_EVERY_SECONDS = 0.5


@dataclass
class Watch:
    title: str
    bar: Any
    advance: Callable[..., None]
    deadline: Deadline
    unbroken: Callable[[], np.ndarray]
    """[n] bool: all test samples at the largest ε, by the stored results."""
    places: np.ndarray
    """Those of the judge's samples among them."""
    judge: Judge | None = None
    """Set once the attack may be stopped."""
    _shown_at: float = 0.0

    def __call__(self, *passes: int) -> None:
        if self.judge and not self.bar.disable and time.monotonic() - self._shown_at > _EVERY_SECONDS:
            self._shown_at, left = time.monotonic(), self.unbroken()
            left[self.places[(self.judge.level < len(self.judge.grid)).cpu().numpy()]] = False
            self.bar.set_description_str(f"{self.title}; worst case so far {left.mean():.1%}", refresh=False)
        self.advance(*passes)
        if self.judge:
            self.deadline.check()
