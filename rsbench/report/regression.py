"""The tables, figures and printout of ``rsbench regress``."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rsbench.report.figures import MARKERS, canvas, panels, png_and_pdf
from rsbench.report.tables import NORM_NAMES, csv_bytes, eps_label

_PRINTED = ("rmse", "nll", "coverage95", "width95")
_UNDER_ATTACK = {
    "rmse": "RMSE of each row's worst error",
    "coverage95": "share of targets that stay in the 95% interval",
}
_DRAWN_ROWS = 150


@dataclass(frozen=True, repr=False)
class Regression:
    """``regression.csv`` and ``regression_rows.csv`` as data frames. Printing it gives the means over the splits."""

    regression: pd.DataFrame
    rows: pd.DataFrame
    norm: str

    def files(self) -> dict[str, bytes]:
        return {"regression.csv": csv_bytes(self.regression), "regression_rows.csv": csv_bytes(self.rows)}

    def measures(self) -> pd.DataFrame:
        return self.regression.rename(columns={"split": "seed"})

    @property
    def means(self) -> pd.DataFrame:
        """By (metric, model, eps), with the standard error over the splits."""
        return self.regression.groupby(["metric", "model", "eps"])["value"].agg(["mean", "sem"])

    @property
    def title(self) -> str:
        splits = self.regression["split"].nunique()
        return self.regression["dataset"].iloc[0] + (
            f", mean ± standard error of {splits} splits" if splits > 1 else ""
        )

    def __repr__(self) -> str:
        cells = self.means.apply(
            lambda row: f"{row['mean']:.4g}" + (f" ± {row['sem']:.2g}" if pd.notna(row["sem"]) else ""), axis=1
        )
        clean = cells.xs(0.0, level="eps").unstack("metric")[[*_PRINTED]]
        parts = [f"{self.title}, in the target's units", clean.rename_axis(index=None, columns=None).to_string()]
        for metric, words in _UNDER_ATTACK.items() if self.regression["eps"].any() else ():
            table = self.means.loc[metric, "mean"].unstack("eps").rename(columns=eps_label)
            parts += [f"By {NORM_NAMES[self.norm]} ε, a share of each feature's range: {words}"]
            parts += [table.rename_axis(index=None, columns=None).to_string(float_format="{:.4g}".format)]
        return "\n\n".join(parts)


def regression_figures(result: Regression) -> dict[str, bytes]:
    return _intervals(result) | (_by_eps(result) if result.regression["eps"].any() else {})


def _intervals(result: Regression) -> dict[str, bytes]:
    models = result.rows[result.rows["split"] == 0].groupby("model", sort=False).head(_DRAWN_ROWS).groupby("model")
    with panels(len(models), lambda wide, tall: (max(6.5, 3.1 * wide), 3 * tall + 0.8)) as (figure, axes, _):
        for axis, (model, rows) in zip(axes, models, strict=True):
            colours = np.where(rows["target"].between(rows["low95"], rows["high95"]), "C0", "C3")
            axis.vlines(rows["target"], rows["low95"], rows["high95"], colors=colours, alpha=0.35, linewidth=1)
            axis.scatter(rows["target"], rows["mean"], c=colours, s=8)
            axis.plot(*2 * [rows["target"].agg(["min", "max"])], color="black", linewidth=0.8)
            axis.set(title=model, xlabel="target")
        figure.supylabel("prediction and 95% interval", fontsize=9)
        figure.suptitle(f"{result.rows['dataset'].iloc[0]}, test rows of split 0; red intervals miss the target")
        return png_and_pdf(figure, "regression_intervals")


def _by_eps(result: Regression) -> dict[str, bytes]:
    with canvas(8, 3.8) as figure:
        for axis, (metric, words) in zip(figure.subplots(1, 2), _UNDER_ATTACK.items(), strict=True):
            for place, (model, points) in enumerate(result.means.loc[metric].groupby("model")):
                eps, mean, error = points.index.get_level_values("eps"), points["mean"], points["sem"].fillna(0)
                axis.plot(eps, mean, marker=MARKERS[place], markersize=3, label=model)
                axis.fill_between(eps, mean - error, mean + error, alpha=0.15, linewidth=0)
            axis.set(xlabel=f"{NORM_NAMES[result.norm]} ε, as a share of each feature's range", title=words)
            axis.grid(alpha=0.25)
        figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.suptitle(result.title)
        return png_and_pdf(figure, "regression_by_eps")
