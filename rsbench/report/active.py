"""The tables, figure and printout of ``rsbench active``."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rsbench.report.figures import panels, png_and_pdf
from rsbench.report.tables import csv_bytes, with_spread
from rsbench.uq.acquisition import DIVERSE, RANDOM

TARGETS = (0.9, 0.95)
_CURVE = ["model", "strategy"]
_PRINTED_ROUNDS = 5
_SHARES = ["ood_let_in", "label_accuracy", "accuracy"]


@dataclass(frozen=True, repr=False)
class Active:
    """``active.csv``, ``labels_needed.csv`` and ``pseudo_labels.csv`` as data frames. The last may be empty."""

    active: pd.DataFrame
    labels_needed: pd.DataFrame
    pseudo_labels: pd.DataFrame
    title: str

    def files(self) -> dict[str, bytes]:
        tables = {name: table for name, table in vars(self).items() if isinstance(table, pd.DataFrame)}
        return {f"{name}.csv": csv_bytes(table) for name, table in tables.items() if len(table)}

    def measures(self) -> pd.DataFrame:
        names = "active:" + self.active["strategy"] + ":" + self.active["labels"].astype(str)
        return self.active.assign(metric=names, eps=0.0, value=self.active["accuracy"])

    def __repr__(self) -> str:
        table = self.active.groupby([*_CURVE, "labels"], sort=False)["accuracy"].agg(_percent).unstack(sort=False)
        table = table.iloc[:, np.unique(np.linspace(0, table.shape[1] - 1, _PRINTED_ROUNDS).round().astype(int))]
        needed = self.labels_needed.astype({"labels": float}).fillna({"labels": np.inf})
        for target, rows in needed.groupby("accuracy"):
            medians = rows.groupby(_CURVE)["labels"].median()
            table[f"to {target:.0%}"] = medians.map(lambda count: f"{count:g}" if np.isfinite(count) else "–")
        several = self.active["seed"].nunique() > 1
        parts = [
            f"Accuracy in % by the number of labels, and the labels needed; {self.title}"
            + ("\nMean ± standard deviation over the seeds, and the median of the labels needed" if several else ""),
            table.rename_axis(index=[None, None], columns=None).to_string(),
        ]
        if len(self.pseudo_labels):
            filters = self.pseudo_labels.groupby(["model", "accepted", "filter"])[_SHARES].agg(_percent)
            parts += [
                f"Pseudo-labels beside {self.pseudo_labels['labels'].iloc[0]} true ones, in %",
                filters.to_string(),
            ]
        return "\n\n".join(parts)


def _percent(shares: pd.Series) -> str:
    return with_spread(100 * shares.mean(), 100 * shares.std()) if shares.notna().any() else ""


def tabulate_active(title: str, tables: Sequence[pd.DataFrame]) -> Active:
    """``tables`` are learning curves, and comparisons of filters."""
    curves = pd.concat([table for table in tables if "strategy" in table], ignore_index=True)
    filters = pd.concat([table for table in tables if "filter" in table] or [pd.DataFrame()], ignore_index=True)
    if len(filters):
        filters = filters[[*filters.columns.drop("accuracy"), "accuracy"]].astype({"rarest_class": "Int64"})
    needed = [
        (*curve, target, rows.loc[rows["accuracy"] >= target, "labels"].min())
        for curve, rows in curves.groupby(["model", "seed", "strategy"], sort=False)
        for target in TARGETS
    ]
    table = pd.DataFrame(needed, columns=["model", "seed", "strategy", "accuracy", "labels"])
    return Active(curves, table.astype({"labels": "Int64"}), filters, title)


def active_figures(result: Active) -> dict[str, bytes]:
    """A score has one colour, and is dashed without diversity."""
    models, lines = result.active.groupby("model", sort=False), {}
    scores = [*dict.fromkeys(name.removesuffix(DIVERSE) for name in result.active["strategy"] if name != RANDOM)]
    with panels(len(models), lambda wide, tall: (max(7.5, 4 * wide), 3.6 * tall + 1.2)) as (figure, axes, columns):
        for axis, (model, curves) in zip(axes, models, strict=True):
            for strategy, rows in curves.groupby("strategy", sort=False):
                spread = 100 * rows.groupby("labels")["accuracy"].agg(["mean", "min", "max"])
                colour = "black" if strategy == RANDOM else f"C{scores.index(strategy.removesuffix(DIVERSE))}"
                style = "-" if strategy == RANDOM or strategy.endswith(DIVERSE) else "--"
                (lines[strategy],) = axis.plot(spread["mean"], color=colour, linestyle=style, marker=".", markersize=3)
                axis.fill_between(spread.index, spread["min"], spread["max"], color=colour, alpha=0.08, linewidth=0)
            axis.set(title=model, xlabel="labels")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=3 + columns)
        figure.supylabel("accuracy (%)", fontsize=9)
        figure.suptitle(result.title + ("; bands span the seeds" if result.active["seed"].nunique() > 1 else ""))
        return png_and_pdf(figure, "active")
