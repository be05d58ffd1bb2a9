"""Progress with the time left, on standard error, shown whenever rsbench's log shows information."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)
_SHAPE = "{desc}: {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left"


class _InLog(tqdm):
    """A line now and then instead of a bar, for when the output goes to a file."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            log.info("%s", self)
        return False

    def clear(self, nolock: bool = False) -> None:
        """Lines in a log stay."""


def progress_bar(description: str, total: int, done: int = 0) -> Any:
    """A tqdm bar that appears after a moment, and disappears at its end."""
    shared = {"desc": description, "total": total, "initial": done, "leave": False, "smoothing": 0, "miniters": 1}
    if not log.isEnabledFor(logging.INFO):
        return tqdm(**shared, disable=True)
    if sys.stderr.isatty():
        return tqdm(**shared, bar_format=_SHAPE, delay=1, mininterval=0.2)
    return _InLog(**shared, bar_format=_SHAPE.replace(" |{bar}|", ","), delay=60, mininterval=60)


@contextmanager
def portion(bar: Any, estimate: int) -> Iterator[Callable[..., None]]:
    """Advances ``bar`` through one piece of work. Whenever it outlasts its ``estimate``, that doubles.

    So the bar never stalls, and never promises an end within seconds for minutes.
    """
    left = granted = max(1, estimate)
    bar.total += left - estimate

    def advance(*amounts: int) -> None:
        nonlocal left, granted
        left -= (amount := sum(amounts))
        while left < 0:
            bar.total, left, granted = bar.total + granted, left + granted, 2 * granted
        bar.update(amount)

    yield advance
    bar.total -= left
