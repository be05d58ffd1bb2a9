"""``--time-limit``, ``--timeout`` and ``--max-queries``."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rsbench.core.errors import InputError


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


class OutOfQueries(TimeUp):
    """Work ends on it as it does when the time is up."""


class QueryBudget:
    """The samples that one command may still hand to the user's models."""

    def __init__(self, most: int | None = None) -> None:
        self.most, self._left = most, most or math.inf

    def spend(self, count: int) -> None:
        """Before the call. Once one is refused, all are."""
        self._left -= count
        if self._left < 0:
            raise OutOfQueries

    @contextmanager
    def or_refusal(self) -> Iterator[None]:
        """For work that has no figure to give if it is cut short."""
        try:
            yield
        except OutOfQueries:
            raise InputError(
                f"The {self.most:,} queries of --max-queries ran out while the model was being checked on clean "
                "samples, before any attack. Raise it, or lower --limit."
            ) from None
