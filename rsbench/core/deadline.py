"""``--time-limit``."""

import math
import time


class TimeUp(BaseException):
    """It passes through the ``except Exception`` of users' code and of libraries, as Ctrl-C does."""


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = time.monotonic() + (seconds or math.inf)

    def check(self, *_: object) -> None:
        if time.monotonic() >= self._end:
            raise TimeUp
