"""``--time-limit`` and ``--timeout``."""

import math
import time


class TimeUp(BaseException):
    """It passes through the ``except Exception`` of users' code and of libraries, as Ctrl-C does."""


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = time.monotonic() + (seconds or math.inf)

    @property
    def left(self) -> float:
        return max(1e-9, self._end - time.monotonic())

    def share(self, share: float) -> "Deadline":
        """One that ends after this share of the time that is left."""
        return Deadline(share * self.left)

    def check(self, *_: object) -> None:
        if time.monotonic() >= self._end:
            raise TimeUp
