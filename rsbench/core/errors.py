"""The exceptions that users see, and helpers for their messages."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Bad input. The message gives the cause and the remedy; the command line exits with status 2."""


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
