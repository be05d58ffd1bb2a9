"""The exceptions that users see, and helpers for their messages."""

import difflib
import functools
import importlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_FLAG = re.compile(
    r"'rsbench [^']*'|(?<![^\s(])--([a-z][a-z-]*)(?: (\d(?:[\d./]*\d)?(?![\w:]|,\d)|logits|probs|belief|mass|cpu))?"
)


class InputError(ValueError):
    """Bad input. The message gives the cause and the remedy; the command line exits with status 2."""

    with_flags = ""
    """The message for the command line, if `in_keywords` has changed it."""


class OtherTask(InputError):
    """The labels have the shape of another task. A command that was told none starts again with that."""

    def __init__(self, message: str, task: str = "") -> None:
        super().__init__(message)
        self.task = task


class JobsFailed(RuntimeError):
    """Some jobs of an executor failed. The message names each, with its log."""


def unknown(kind: str, name: str, known: Iterable[str], other: str = "") -> InputError:
    """The error for a name that is not among ``known``; ``other`` describes further accepted forms."""
    names = list(known)
    close = difflib.get_close_matches(name.lower(), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return InputError(f"Unknown {kind} {name!r}.{guess} Choose from {listed}{f', or {other}' if other else ''}.")


def summary(error: BaseException) -> str:
    """Another library's exception on one line, to quote inside a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(": .")


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"In the rsbench folder run: pip install '.[{extra}]'"
        raise InputError(f"{module} is not installed, or is broken ({summary(error)}). {remedy}") from error


def in_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """For the public functions: their errors name `batch_size`, not --batch-size. A quoted command stays as it is."""

    def keyword(found: re.Match[str]) -> str:
        name, number = (found[1] or "").replace("-", "_"), found[2]
        return found[0] if not name else f"`{name}={number}`" if number else f"`{name}`"

    @functools.wraps(function)
    def translated(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except InputError as error:
            error.with_flags = error.with_flags or str(error)
            error.args = (_FLAG.sub(keyword, error.with_flags),)
            raise

    return translated


def listed(names: Sequence[Any], form: str = "{!r}", most: int = 10) -> str:
    shown = ", ".join(map(form.format, names[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
