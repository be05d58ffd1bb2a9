"""The parts of a report, in no particular format. All text is plain; each format escapes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from rsbench.report.tables import CERTIFIED, eps_label, with_spread

DISPLAY_NAMES = {
    **{"cnn": "CNN", "rsnn": "RS-NN", "rsnn-mass": "RS-NN (mass)", "bnn": "BNN", "lb-bnn": "LB-BNN", "edl": "EDL"},
    **{"ensemble": "Ensemble", "mc-dropout": "MC dropout", "epinet": "Epinet", "temperature": "Temperature scaling"},
    **{"prior-net": "Prior network", "uaspl": "UASPL", "spl": "SPL", "edl-adaptive": "EDL (adaptive)"},
    **{
        "edl-prototype": "EDL (prototypes)",
        "cnn-adv": "CNN (adv.)",
        "rsnn-adv": "RS-NN (adv.)",
        "edl-adv": "EDL (adv.)",
    },
}


def display_name(model: str) -> str:
    name, plus, variant = model.partition("+")
    return DISPLAY_NAMES.get(name, name) + plus + variant


class Cell(NamedTuple):
    text: str
    mark: str = ""
    """A superscript."""
    bold: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    labels: int = 1
    """The first columns, which hold words; the others hold numbers."""
    folded: bool = False
    """Whether HTML shows it only on request."""

    @property
    def has_marks(self) -> bool:
        """They get columns of their own, so that the numbers stay aligned."""
        return any(cell.mark for row in self.rows for cell in row)


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes | None = None
    folded: bool = False


class Callout(NamedTuple):
    title: str
    word: str
    lines: Sequence[str]
    command: str
    """That which trains a robust version, if there is one."""


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    findings: Sequence[Callout] = ()
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    notes: Sequence[str] = ()


def eps_title(eps: float) -> str:
    return f"ε = {eps_label(eps)}" if eps else "Clean"


def over_seeds(rows: pd.DataFrame, keys: list[str], values: str, scale: float = 100, digits: int = 1) -> pd.Series:
    """Text such as ``91.2 ± 0.4``."""
    found = scale * rows.dropna(subset=values).groupby(keys, observed=True)[values].agg(["mean", "std"])
    texts = [with_spread(mean, std, digits, " ± ") for mean, std in found.to_numpy()]
    return pd.Series(texts, found.index, dtype=object)


def by_eps(rows: pd.DataFrame, keys: list[str], values: str) -> pd.DataFrame:
    return over_seeds(rows, [*keys, "eps"], values).unstack("eps").fillna("")


def cells(table: pd.DataFrame) -> list[list[Cell]]:
    """With the index as the first columns."""
    return [[Cell(str(value)) for value in row] for row in table.reset_index().to_numpy()]


def bracket_text(low: float, high: float) -> str:
    return f"{high:.1f}" if math.isclose(low, high) else f"{low:.1f} to {high:.1f}"


def bracket_column(accuracy: pd.DataFrame) -> dict[str, pd.Series]:
    """By its title, if there are proofs: each model's bracket at the largest ε where any has one."""
    rows = accuracy[accuracy[CERTIFIED].notna() & (accuracy["eps"] > 0)] if CERTIFIED in accuracy else accuracy[:0]
    if rows.empty:
        return {}
    eps = max([rows["eps"].min(), *rows.loc[rows[CERTIFIED] > 0, "eps"]])
    means = 100 * rows[rows["eps"] == eps].groupby("model")[[CERTIFIED, "accuracy"]].mean()
    texts = pd.Series([bracket_text(*pair) for pair in means.to_numpy()], means.index)
    return {f"Proved at {eps_label(eps)}": texts.reindex(accuracy["model"].unique(), fill_value="")}


def printed(table: Table) -> str:
    texts = pd.DataFrame([[cell.text for cell in row] for row in table.rows], columns=table.header)
    texts = texts.set_index([*table.header[: table.labels]]).rename_axis([None] * table.labels)
    return f"{table.caption.rstrip('.')}\n{texts.to_string()}"
