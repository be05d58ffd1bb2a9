"""The tables, the figure and the printout of ``rsbench certify``."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from rsbench.report.figures import bracket_band, canvas, png_and_pdf
from rsbench.report.layout import bracket_text, display_name, eps_title
from rsbench.report.results import Results
from rsbench.report.tables import NORM_NAMES, bullets, csv_bytes

STATUSES = ["certified", "broken", "undecided"]


class Bracket(NamedTuple):
    """One model under one seed. Arrays are [n]."""

    model: str
    seed: int
    rows: np.ndarray
    labels: np.ndarray
    proved: np.ndarray
    """The largest ε that is proved; negative if not even 0 is."""
    proved_by: np.ndarray
    broken: np.ndarray
    """The smallest ε that is broken."""
    broken_by: np.ndarray


@dataclass(frozen=True, repr=False)
class Certification:
    """``certified.csv`` and ``certified_samples.csv`` as data frames. Printing it gives the brackets."""

    certified: pd.DataFrame
    samples: pd.DataFrame
    attacks: Results | None
    """The tables of the attack that came first. A smoothed model has none."""
    notes: tuple[str, ...] = ()

    def files(self) -> dict[str, bytes]:
        tables = {f"certify/{name}": part for name, part in self.attacks.files().items()} if self.attacks else {}
        return {"certified.csv": csv_bytes(self.certified), "certified_samples.csv": csv_bytes(self.samples), **tables}

    def measures(self) -> pd.DataFrame:
        shares = self.certified.eval("certified_accuracy = certified / n\nunbroken_accuracy = 1 - broken / n")
        return shares.melt(["model", "seed", "eps"], ["certified_accuracy", "unbroken_accuracy"], "metric")

    def __repr__(self) -> str:
        caption, table = brackets(self.certified)
        shown = table.rename_axis(index=None, columns=None).to_string()
        return "\n\n".join(filter(None, [caption, shown, "\n".join(bullets(self.notes))]))


def _shares(certified: pd.DataFrame) -> pd.DataFrame:
    """In %, as means over the seeds."""
    both = certified.eval("low = 100 * certified / n\nhigh = 100 * (n - broken) / n")
    return both.groupby(["model", "eps"])[["low", "high"]].mean()


def brackets(certified: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """(a caption, a row of texts for each model)."""
    first, shares = certified.iloc[0], _shares(certified)
    table = pd.Series([*map(bracket_text, shares["low"], shares["high"])], shares.index).unstack("eps")
    caption = f"Robust accuracy in % on {first['n']} test samples, by {NORM_NAMES[first['norm']]} ε: from what is "
    caption += "proved to what no attack broke. One figure alone is exact."
    return caption + " Means over the seeds." * (certified["seed"].nunique() > 1), table.rename(columns=eps_title)


def tabulate_certified(
    norm: str, grid: Sequence[Fraction], found: Sequence[Bracket], attacks: Results | None, notes: Sequence[str]
) -> Certification:
    parts = []
    for one in sorted(found, key=lambda one: (one.model, one.seed)):
        for eps in map(float, grid):
            known = [one.proved >= eps, one.broken <= eps]
            by = np.select(known, [one.proved_by, one.broken_by], "") if eps else ""
            row = {"model": one.model, "seed": one.seed, "norm": norm, "eps": eps, "index": one.rows}
            parts.append(
                pd.DataFrame(
                    row | {"label": one.labels, "status": np.select(known, STATUSES[:2], STATUSES[2]), "by": by}
                )
            )
    samples = pd.concat(parts, ignore_index=True)
    counted = samples.assign(n=1, **{status: samples["status"] == status for status in STATUSES})
    certified = counted.groupby(["model", "seed", "norm", "eps"], as_index=False)[["n", *STATUSES]].sum()
    return Certification(certified, samples, attacks, tuple(notes))


def bracket_figure(certified: pd.DataFrame) -> dict[str, bytes]:
    with canvas(6.2, 3.6) as figure:
        axis, first, bands = figure.subplots(), certified.iloc[0], {}
        for place, (model, own) in enumerate(_shares(certified).groupby("model")):
            eps, colour = own.index.get_level_values("eps"), f"C{place}"
            (bands[display_name(model)],) = axis.plot(eps, own["high"], ".-", color=colour, linewidth=1)
            bracket_band(axis, eps, own["low"], own["high"], colour)
        figure.legend(bands.values(), bands.keys(), loc="outside right center")
        axis.set(ylim=(-3, 103), xlabel=f"{NORM_NAMES[first['norm']]} ε", ylabel="robust accuracy (%)")
        axis.set_title(f"{first['n']} test samples: not broken (solid) and proved (dashed)")
        axis.grid(alpha=0.25)
        return png_and_pdf(figure, "certified")
