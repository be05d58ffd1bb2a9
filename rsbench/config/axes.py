"""Settings that are lists of alternatives, and the grid of runs that they span."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args, get_origin

from rsbench.config.settings import checked_settings, settings_type, traits
from rsbench.core.errors import InputError
from rsbench.data.dataset import TEST_SHARE

MAX_RUNS = 1000
REPEAT = "split"
Place = tuple[str, ...]


class Combination(NamedTuple):
    choice: dict[str, Any]
    """Its value on each axis."""
    settings: dict[str, Any]


def is_axis(name: str, value: Any) -> bool:
    """A list is one, unless the setting takes a list anyway. Then a list of lists is."""
    if name not in settings_type().model_fields or not traits(name).may_vary:
        return False
    for _ in range(1 + max(traits(name).takes_list, _depth(settings_type().model_fields[name].annotation))):
        if not (isinstance(value, list | tuple | range) and value):
            return False
        value = next((part for part in value if part != []), value[0])
    return True


def _depth(annotation: Any) -> int:
    """How many lists deep a value of this type is."""
    return (get_origin(annotation) is tuple) + max(map(_depth, get_args(annotation)), default=0)


def _axes(values: Mapping[str, Any]) -> Iterator[tuple[Place, list[Any]]]:
    for name, value in values.items():
        if is_axis(name, value):
            yield (name,), list(value)
    options = values.get("options")
    for model, own in options.items() if isinstance(options, dict) else ():
        if isinstance(own, list):  # of tables, whose options vary together
            yield ("options", model), own
        elif isinstance(own, dict):
            yield from ((("options", model, key), value) for key, value in own.items() if isinstance(value, list))


def combinations_of(values: Mapping[str, Any]) -> list[Combination]:
    """Each checked. Without any axis there is one combination, whose ``choice`` is empty."""
    values = dict(values)
    if splits := checked_settings({"splits": values.pop("splits", None)}).splits:
        if values.get(REPEAT):
            raise InputError("--splits N runs the splits 0 to N − 1. Give that or --split, not both.")
        values[REPEAT] = range(min(splits, MAX_RUNS + 1))
    axes = dict(_axes(values))
    if (REPEAT,) in axes:  # so that data which cannot be split again is refused at split 0 already
        values.setdefault("test_share", TEST_SHARE)
    if not 0 < math.prod(map(len, axes.values())) <= MAX_RUNS:
        listed = ", ".join(".".join(place) for place in axes)
        raise InputError(f"The lists of {listed} must make from 1 to {MAX_RUNS} combinations.")
    for place, choices in axes.items():
        if any(choice in choices[:k] for k, choice in enumerate(choices)):
            raise InputError(f"{'.'.join(place)} lists a value twice. Keep one.")
    combinations = []
    for chosen in itertools.product(*axes.values()):
        settings = copy.deepcopy(values)
        for (*tables, key), value in zip(axes, chosen, strict=True):
            inner = settings
            for table in tables:
                inner = inner[table]
            inner[key] = value
        checked_settings(settings)
        choice = {".".join(place[1:] or place): value for place, value in zip(axes, chosen, strict=True)}
        combinations.append(Combination(choice, settings))
    return combinations
