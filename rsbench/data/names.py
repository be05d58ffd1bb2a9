"""Matching columns and classes by name, for every table that a run takes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rsbench.core.errors import InputError
from rsbench.data.lists import composed


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(map(str, names[:20])) + (", ..." if len(names) > 20 else "")


def column_places(present: Sequence[Any], wanted: Sequence[Any], table: str, owner: str) -> list[int]:
    """Where each of the ``owner``'s columns is among those of the ``table``, which must have no others."""
    have, need = [*map(composed, present)], [*map(composed, wanted)]
    if have == need:
        return [*range(len(need))]
    underscored = [name.replace(" ", "_") for name in have]
    if sorted(have) != sorted(need) and sorted(underscored) == sorted(need):
        have = underscored  # as LightGBM reports them
    if sorted(have) != sorted(need) or len(set(have)) < len(have):
        raise InputError(
            f"{owner} has the columns {_listed(need)}, and {table} has {_listed(have)}. Give the same ones, each "
            "once; for a file, --ignore leaves one out."
        )
    return [have.index(name) for name in need]


def _spelling(name: Any) -> Any:
    """3, 3.0 and "3" are one class, as are True, "TRUE" and 1."""
    text = composed(name)
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(text.lower(), text))
    return text


def are_numbers(names: Sequence[Any]) -> bool:
    return all(isinstance(_spelling(name), float) for name in names)


def class_places(labels: Sequence[Any], classes: Sequence[Any], table: str, remedy: str = "") -> np.ndarray:
    """Where each of the ``table``'s labels is among a model's ``classes``."""
    places = {_spelling(name): place for place, name in enumerate(classes)}
    places |= {composed(name): place for place, name in enumerate(classes)}
    found = {label: places.get(composed(label), places.get(_spelling(label))) for label in dict.fromkeys(labels)}
    if strange := [label for label, place in found.items() if place is None]:
        raise InputError(f"{table} holds {strange[0]}, but the model's classes are {_listed(classes)}.{remedy}")
    return np.array([found[label] for label in labels], np.int64)
