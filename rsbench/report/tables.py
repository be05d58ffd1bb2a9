"""How tables are written, read back and printed."""

import math
import textwrap
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.attacks.registry import ATTACKS
from rsbench.attacks.targeted import is_targeted
from rsbench.core.errors import InputError, summary
from rsbench.threats import NORMS

CLEAN_FIGURES = ("accuracy", "macro_precision", "macro_recall", "macro_f1", "miou", "dice", "f1", "exact_match")
COLLAPSED, CERTIFIED = "collapsed", "certified_accuracy"
NORM_NAMES = {name: norm.symbol for name, norm in NORMS.items()}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_WORDS = ("dataset", "model", "attack", "ood", "class", "note", "explanation", "remedy", "corruption", "source")
WIDTH = 100


def attack_order(name: str) -> int:
    """For people: ours from the registry, then the libraries', the worst case, and last the targeted ones."""
    if is_targeted(name):
        return len(ATTACKS) + 2 + attack_order(name.partition("@")[0])
    return list(ATTACKS).index(name) if name in ATTACKS else len(ATTACKS) + (name == WORST_CASE)


def joined_notes(notes: Sequence[str], called: Callable[[str], str] = str) -> list[str]:
    """A sentence that is said of several models, as ``name: sentence``, is given once."""
    said: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        who, colon, sentence = note.partition(": ")
        is_named = colon and " " not in who.replace(", ", "")
        said.setdefault(sentence if is_named else note, []).extend(map(called, who.split(", ") if is_named else []))
    return [f"{', '.join(names)}: {sentence}" if names else sentence for sentence, names in said.items()]


def bullets(notes: Sequence[str]) -> list[str]:
    return [textwrap.fill(line, WIDTH, initial_indent="- ", subsequent_indent="  ") for line in joined_notes(notes)]


def eps_label(eps: Any) -> str:
    """As people type it: a short decimal, else so many grey levels, else a small fraction."""
    value = float(eps)
    for scale, unit in ((1, ""), (255, "/255")):
        if math.isclose(float(f"{value * scale:.6g}"), value * scale, rel_tol=1e-12):
            return f"{value * scale:.6g}{unit}"
    near = Fraction(value).limit_denominator(1000)
    return str(near) if math.isclose(near, value, rel_tol=1e-12) else f"{value:.4g}"


def with_spread(mean: float, spread: float, digits: int = 1, sign: str = "±") -> str:
    return f"{mean:.{digits}f}" + (f"{sign}{spread:.{digits}f}" if pd.notna(spread) else "")


def decimal(eps: float) -> str:
    return np.format_float_positional(eps, trim="-")


def as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


def csv_bytes(table: pd.DataFrame) -> bytes:
    table = table.copy()
    for column in table.columns.intersection(
        ["dataset", "data", "model", "ood", "file", "class", "path", "corruption", "source"]
    ):
        table[column] = table[column].map(as_text)
    for column in table.columns.intersection(["eps", "broken_at"]):
        table[column] = table[column].map({eps: decimal(eps) for eps in table[column].dropna().unique()})
    return table.to_csv(index=False, lineterminator="\n").encode()


def read_table(path: Path, **columns: type) -> pd.DataFrame:
    """Undoes `csv_bytes`. The named ``columns`` must be there, with these types."""
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(_WORDS, str), keep_default_na=False, na_values=[""])
        for name in table.columns.intersection(_WORDS):
            table[name] = [
                text[1:] if text == as_text(text[1:]) != text[1:] else text for text in table[name].fillna("")
            ]
        return table.astype(columns)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {path} ({summary(error)}). Repeat the command that wrote it.") from error
