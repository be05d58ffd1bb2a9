"""What an attack changed in a table's row or in a text, in words."""

import re
from difflib import SequenceMatcher
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rsbench.core.texts import decoded
from rsbench.data.layout import Layout
from rsbench.data.units import OwnUnits

_PIECE = r"\w+|\W+"
_CONTEXT = 60  # characters on each side of a change


def changes_of(clean: Tensor, attacked: Tensor, data: dict[str, Any]) -> str:
    """``data`` is what a manifest says of the data. The result is empty for an image."""
    if data.get("kind") == "text":
        return marked(*decoded(torch.stack([clean, attacked])))
    if not (layout := Layout.from_record(data)):
        return ""
    numbers = OwnUnits(data.get("scale"), None, layout)(torch.stack([clean, attacked]), torch.float64)
    frame, changed = layout.frame(numbers), (numbers[0] != numbers[1]) & ~numbers[0].isnan()
    texts = frame.loc[:, changed.numpy()].map(
        lambda cell: f"{cell:.7g}" if isinstance(cell, Real) and cell % 1 else cell
    )
    return "; ".join(f"{name}: {old} → {new}" for name, (old, new) in texts.items())


def marked(clean: str, attacked: str) -> str:
    """Such as "a [good → fine] film". Long stretches without a change are cut."""
    old, new, parts = re.findall(_PIECE, clean), re.findall(_PIECE, attacked), []
    for kind, start, stop, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        part = "".join(old[start:stop])
        if kind != "equal":
            parts.append(f"[{part} → {''.join(new[first:last])}]")
        else:
            parts.append(part if len(part) <= 3 * _CONTEXT else f"{part[:_CONTEXT]} … {part[-_CONTEXT:]}")
    return "".join(parts)
