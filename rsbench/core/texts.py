"""Texts as tensors, so that every stage serves them: [n, 1, 1, width] of each character's code point plus 1, then 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError

MAX_LENGTH = 100_000  # characters of one text
ROOM = 512  # characters by which an attack may lengthen the longest text
_UNITS = "utf-32-le"


def are_texts(x: Any) -> bool:
    """Whether a user's inputs are strings, in a list, an array or a series."""
    if isinstance(x, list | tuple) or (getattr(x, "ndim", 0) == 1 and not isinstance(x, Tensor)):
        return any(isinstance(one, str) for one in x)
    return isinstance(x, str)


def checked_texts(x: Any, name: str) -> list[str]:
    if isinstance(x, str) or not are_texts(x):
        raise InputError(f"{name} must be a list of texts, not this {type(x).__name__}.")
    for place, text in enumerate(x):
        if not isinstance(text, str):
            raise InputError(f"{name}[{place}] is {text!r:.40}, which is no text. Remove it, or make it a string.")
        if len(text) > MAX_LENGTH:
            raise InputError(f"Text {place} of {name} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    return [*map(str, x)]


def encoded(texts: Sequence[str], width: int | None = None) -> Tensor:
    """As float32, like every other input, which holds each code point exactly."""
    longest = max(map(len, texts), default=0)
    if width is not None and longest > width:
        raise InputError(f"An attack may lengthen the longest text by {ROOM} characters at most. Lower --eps.")
    codes = np.zeros((len(texts), width or longest + 1), np.float32)
    for row, text in zip(codes, texts, strict=True):
        row[: len(text)] = np.frombuffer(text.encode(_UNITS, "surrogatepass"), "<u4") + 1
    return torch.from_numpy(codes)[:, None, None]


def decoded(x: Tensor) -> list[str]:
    rows = x.flatten(1).numpy(force=True)
    return [(row[row > 0] - 1).astype("<u4").tobytes().decode(_UNITS, "surrogatepass") for row in rows]
