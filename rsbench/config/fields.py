"""How a setting is declared, and the forms in which its value may be typed."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

from rsbench.core.choices import MAX_SIDE, Kind
from rsbench.core.errors import InputError

_MAX_ITEMS = 10_000


class Section(BaseModel):
    """Settings that belong together. Users see them all in one flat list."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Use(NamedTuple):
    """How one command takes a setting, where that is not as the others do."""

    text: str = ""
    metavar: str = ""
    default: Any = None
    is_apart: bool = False
    """Whether it means something else there, and so is kept as ``COMMAND_SETTING``."""


class Traits(NamedTuple):
    names: Literal["file", "code", "data"] | None = None
    """What its value may be the path of, which is then made absolute."""
    fits: Kind | tuple[Kind, ...] | None = None
    """The only kinds of data that it applies to."""
    reset_by: tuple[str, ...] = ()
    """A run folder forgets it when one of these settings changes."""
    is_remembered: bool = True
    in_memory: bool = False
    """Whether it is also a keyword beside a model and tensors."""
    takes_list: bool = False
    """Though its type is text."""
    may_vary: bool = True
    """Whether a list of its values makes a grid of runs."""
    uses: Mapping[str, Use] = {}
    """These commands have it as a flag too."""


def setting(default: Any, metavar: str, text: str, **more: Any) -> Any:
    """A field that is also a flag. A ``metavar`` that ends in ``...`` makes the flag repeatable.

    ``more`` are its `Traits`, and pydantic's limits.
    """
    traits: Any = Traits(**{name: more.pop(name) for name in more.keys() & Traits._fields})
    value = {"default_factory" if callable(default) else "default": default}
    return Field(**value, title=metavar, description=text, json_schema_extra={"traits": traits}, **more)


def traits_of(field: Any) -> Traits:
    return (getattr(field, "json_schema_extra", None) or {}).get("traits", Traits())


def _items(value: Any) -> Any:
    """One value, a list, text with commas, or a list of such texts, as one flat list."""
    values = value if isinstance(value, list | tuple | range) else [value]
    if len(values) > _MAX_ITEMS:
        raise ValueError(f"it has {len(values)} values, and the limit is {_MAX_ITEMS}")
    parts = (part for item in values for part in (_split(item) if isinstance(item, str) else [item]))
    return [part.strip() if isinstance(part, str) else part for part in parts]


def _split(text: str) -> list[str]:
    """At commas, but for those in a path and those between a library attack's options."""
    file, _, name = text.rpartition(":")
    is_path = os.path.exists(text) or (os.path.isfile(file) and "," not in name)  # noqa: PTH110, PTH113
    return [text] if is_path else re.split(r",(?![^()]*\))", text) if ")" in text else text.split(",")


def distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def _class_lists(value: Any) -> Any:
    """Each set is a list of classes, or text such as ``cat,dog`` or ``"cat, wild",dog``."""
    sets = value if isinstance(value, list | tuple) else [value]
    lists = [s if isinstance(s, list | tuple) else next(csv.reader([str(s)], skipinitialspace=True)) for s in sets]
    return [[str(name) for name in names] for names in lists]


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path | int) else value


def plain(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's. A float32 becomes the decimal that it was typed as."""
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if not hasattr(value, "tolist"):
        return value
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()


def _fraction(value: Any) -> Any:
    above, _, below = str(value).partition("/")
    return float(above) / float(below) if isinstance(value, str) and below and float(below) else value


def _minutes(value: Any) -> Any:
    """Minutes as they are, or Slurm's ``[days-]hours:minutes:seconds``."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(value))):
        return value
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return (24 * days + hours) * 60 + minutes + (seconds > 0)


def _seconds(value: Any) -> Any:
    found = re.fullmatch(r"(\d+\.?\d*) *(s|m|min|h)", str(value))
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2][0]] if found else value


def with_underscores(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    settings = {key.replace("-", "_"): value for key, value in values.items()}
    if len(settings) < len(values):
        raise InputError(f"{where} gives one setting twice, with - and with _. Keep one.")
    return settings


def _bounds(value: Any) -> str:
    """The JSON of (low, high), each a number or an array. From that, ``LOW,HIGH``, or ``LOW:HIGH`` for each feature."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("[") else value.split(",")
    if not isinstance(value, Iterable):
        raise ValueError("it needs a lower and an upper bound")
    parts = [part.tolist() if hasattr(part, "tolist") else part for part in value]
    if all(isinstance(part, str) and ":" in part for part in parts):
        parts = [*zip(*(part.split(":") for part in parts), strict=True)]
    elif len(parts) != 2 and all(isinstance(part, list | tuple) for part in parts):
        parts = [*zip(*parts, strict=True)]
    cells = [np.array(part, object) for part in parts]
    limits = [
        np.where(np.equal(part, None), sign * np.inf, part).astype(float)  # type: ignore[call-overload]
        for part, sign in zip(cells, (-1, 1), strict=False)
    ]
    if len(parts) != 2 or any(np.isnan(limit).any() for limit in limits):
        raise ValueError("write LOW,HIGH for all features, or LOW:HIGH,LOW:HIGH,... for each")
    return json.dumps([limit.tolist() for limit in limits])


def _features(value: Any) -> Any:
    """Names or numbers; or a mask, as the numbers of its true places."""
    if (array := np.asarray(value.tolist() if hasattr(value, "tolist") else value, object)).size == 0:
        return ()
    is_mask = all(isinstance(one, bool | np.bool_) for one in array.flat)
    return [*map(str, np.flatnonzero(array) if is_mask else _items([*array.flat]))]


def _groups(value: Any) -> Any:
    """Each is a list of columns, or text with commas. A plain list of columns is one group."""
    parts = [*value] if isinstance(value, list | tuple) else [value]
    is_one = parts and not any(isinstance(part, list | tuple) or "," in str(part) for part in parts)
    return [_features(part) for part in ([parts] if is_one else parts)]


def _norm(value: Any) -> Any:
    name = str(value).lower().replace("∞", "inf").replace("_", "")
    return f"l{name}" if name == "inf" or name.isdecimal() else name


def _grid(value: Any) -> str:
    if isinstance(value, Mapping):
        return ";".join(f"{_norm(norm)}={_grid(own)}" for norm, own in value.items())
    return ",".join(map(str, _items(value)))


def assignment(text: str) -> str:
    if not re.fullmatch(r"[^.=]+\.[^.=]+=.+", text):
        raise ValueError("write MODEL.NAME=VALUE, such as rsnn+trades.eps=0.3")
    return text


Fractional = BeforeValidator(_fraction)
Bounds = Annotated[str, BeforeValidator(_bounds)]
Features = Annotated[tuple[str, ...], BeforeValidator(_features)]
Groups = Annotated[tuple[tuple[str, ...], ...], BeforeValidator(_groups)]
Norm = Annotated[str, BeforeValidator(_norm)]
Listed = BeforeValidator(_items)
Text = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Joined = Annotated[
    Text, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list | tuple) else value)
]
GENERATED = "generated"
Corruptions = Annotated[Text | None, BeforeValidator(lambda value: GENERATED if value is True else value or None)]
Line = Annotated[Text, Field(pattern=r"^[^\x00-\x1f]+$")]
Grid = Annotated[str, BeforeValidator(_grid)]
Names = Annotated[tuple[str, ...], Listed, AfterValidator(distinct), Field(min_length=1)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Texts = Annotated[tuple[Text, ...], OneOrMore]
ClassLists = Annotated[tuple[tuple[str, ...], ...], BeforeValidator(_class_lists)]
Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds)]
Minutes = Annotated[PositiveInt, BeforeValidator(_minutes)]
Size = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_SIDE)], ...],
    BeforeValidator(lambda value: _items(re.sub("[x×]", ",", value) if isinstance(value, str) else value)),
    Field(min_length=1, max_length=2),
]
