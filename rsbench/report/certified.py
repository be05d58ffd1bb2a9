"""The tables, the figure and the printout of ``rsbench certify``."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from rsbench.report.figures import bracket_band, colour_of, panels, png_and_pdf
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
    return caption + (" Means over the seeds." if certified["seed"].nunique() > 1 else ""), table.rename(
        columns=eps_title
    )


def tabulate_certified(
    norm: str, grid: Sequence[Fraction], found: Sequence[Bracket], attacks: Results | None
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
    return Certification(certified, samples, attacks)


def bracket_figure(certified: pd.DataFrame) -> dict[str, bytes]:
    """A panel for each model, since their bands overlap."""
    first, models = certified.iloc[0], _shares(certified).reset_index().groupby("model")
    with panels(len(models), lambda columns, rows: (max(5, 2.6 * columns), 2.3 * rows + 0.9)) as (figure, axes, _):
        for axis, (model, own) in zip(axes, models, strict=True):
            lines = axis.plot(own["eps"], own["high"], ".-", color=(colour := colour_of(str(model))), linewidth=1)
            lines.append(bracket_band(axis, own["eps"], own["low"], own["high"], colour))
            axis.set(ylim=(-3, 103), xlabel=f"{NORM_NAMES[first['norm']]} ε", title=display_name(str(model)))
        figure.legend(lines, ["not broken", "proved"], loc="outside lower center", ncols=2)
        figure.supylabel(f"% of {first['n']} test samples", fontsize=9)
        return png_and_pdf(figure, "certified")
