"""The ε grid: exact fractions parsed from ``8/255``, ``0,0.1``, ``0:0.05`` or ``0:0.3:0.1``."""

import math
import re
from fractions import Fraction

from rsbench.core.errors import InputError

MAX_POINTS = 200
_RANGE_SHAPE = tuple(Fraction(tenths, 10) for tenths in (0, 1, 2, 4, 6, 8, 10))
_NUMBER = re.compile(r"[+-]?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][+-]?\d{1,2})?")
_FORMS = "Write a value (8/255 or 0.03), a list (0,0.01,0.03), A:B or A:B:STEP."


def for_norm(text: str, norm: str) -> str | None:
    """One grid serves any norm. ``l1=0:10;l2=0:0.5`` has one for each, and None for the others."""
    return by_norm(text).get(norm) if "=" in text else text


def by_norm(text: str) -> dict[str, str]:
    return {name.strip().lower(): grid for name, _, grid in (part.partition("=") for part in text.split(";"))}


def parse_grid(text: str, whole: bool = False) -> tuple[Fraction, ...]:
    """The distinct values that ``text`` names, ascending. Lists may hold ranges.

    With ``whole``, the inner points of ``A:B`` are rounded up.
    """
    points: set[Fraction] = set()
    for part in dict.fromkeys(text.split(",")):
        points.update(_expand(part, whole))
        if len(points) > MAX_POINTS:
            raise InputError(f"The ε grid has over {MAX_POINTS} points, which is the limit.")
    return tuple(sorted(points))


def seven_points(start: Fraction, stop: Fraction) -> list[Fraction]:
    """Spaced as the RS-NN paper's grid is."""
    return [start + (stop - start) * share for share in _RANGE_SHAPE]


def _expand(part: str, whole: bool) -> list[Fraction]:
    values = [parse_eps(field) for field in part.split(":")]
    if len(values) == 1:
        return values
    if len(values) > 3:
        raise InputError(f"Cannot read the ε range {part!r}. {_FORMS}")
    start, stop = values[:2]
    if stop < start:
        raise InputError(f"The ε range {part!r} is reversed. Put the smaller value first, as in 0:8/255.")
    if len(values) == 2:
        return [start, *(min(Fraction(math.ceil(eps)), stop) if whole else eps for eps in seven_points(start, stop))]
    step = values[2]
    if step == 0 or step > stop - start > 0:
        raise InputError(f"The step of {part!r} must be above 0 and fit in the range; the form is A:B:STEP.")
    count = (stop - start) // step + 1
    if count > MAX_POINTS:
        raise InputError(f"The ε range {part!r} has {count} points; the limit is {MAX_POINTS}. Use a larger step.")
    return [start + step * k for k in range(count)]


def parse_eps(field: str) -> Fraction:
    terms = [term.strip() for term in field.split("/")]
    if len(terms) > 2 or not all(_NUMBER.fullmatch(term) for term in terms):
        raise InputError(f"Cannot read {field!r} as an ε. {_FORMS}")
    denominator = Fraction(terms[1]) if len(terms) == 2 else 1
    if denominator == 0:
        raise InputError(f"The ε {field!r} divides by zero. {_FORMS}")
    value = Fraction(terms[0]) / denominator
    if value < 0:
        raise InputError(f"ε = {field.strip()} is negative. It is a distance, such as 8/255.")
    return value
