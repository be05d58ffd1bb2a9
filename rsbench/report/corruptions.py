"""The tables and the figure of common corruptions, from the rows of ``corruptions.csv``."""

import pandas as pd

from rsbench.data.corruptions import HELD_OUT
from rsbench.report.figures import MARKERS, canvas, colour_of, png_and_pdf
from rsbench.report.layout import Table, cells, display_name, over_seeds

FIGURE = "corruptions"


def _measures(rows: pd.DataFrame) -> dict[str, tuple[str, float, int]]:
    """(title, scale, digits) by column. Of the scores, entropy or else the first."""
    scores = [name for name in rows if name.startswith("mean_")]
    score = "mean_entropy" if "mean_entropy" in scores else scores[0]
    found = {"accuracy": ("accuracy (%)", 100, 1), "ece": ("ECE", 1, 3), "nll": ("NLL", 1, 2)}
    return found | {score: (score.replace("_", " ", 1), 1, 3)}


def _by_severity(rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """(each seed's means over the kinds, what they are over)."""
    usual = rows[~rows["corruption"].isin(HELD_OUT)]
    usual = usual if usual["severity"].any() else rows
    first = rows.iloc[0]
    words = f"mean of {usual['corruption'].nunique() - 1} kinds from {first['source']}, on {first['n']} images"
    return usual.groupby(["model", "seed", "severity"], as_index=False)[[*_measures(rows)]].mean(), words


def corruption_tables(rows: pd.DataFrame) -> list[Table]:
    means, words = _by_severity(rows)
    parts = {
        title: over_seeds(means, ["model", "severity"], name, scale, digits).unstack("severity")
        for name, (title, scale, digits) in _measures(rows).items()
    }
    table = pd.concat(parts, names=["measure"]).fillna("")
    kinds = rows[rows["severity"] > 0].groupby(["corruption", "model", "seed"], as_index=False)["accuracy"].mean()
    by_kind = over_seeds(kinds, ["corruption", "model"], "accuracy").unstack("model").fillna("")
    header = ["Measure", "Model", *(str(severity or "Clean") for severity in table)]
    caption = "Accuracy in % under each corruption: mean of the severities."
    return [
        Table("corruptions", f"Common corruptions by severity: {words}.", header, cells(table), 2),
        Table("corruption_kinds", caption, ["Kind", *by_kind], cells(by_kind), folded=True),
    ]


def corruption_figure(rows: pd.DataFrame) -> dict[str, bytes]:
    means, words = _by_severity(rows)
    with canvas(11, 3.3) as figure:
        for axis, (name, (title, scale, _)) in zip(figure.subplots(1, 4), _measures(rows).items(), strict=True):
            curves = scale * means.pivot_table(name, "severity", "model", dropna=False)
            lines = [
                axis.plot(curves[model], marker=MARKERS[k % len(MARKERS)], markersize=3, color=colour_of(model))[0]
                for k, model in enumerate(curves)
            ]
            axis.set(title=title, xlabel="severity (0 is clean)", xticks=curves.index)
            axis.grid(alpha=0.25)
        figure.legend(lines, [*map(display_name, curves)], loc="outside lower center", ncols=7)
        figure.suptitle(f"Common corruptions: {words}")
        return png_and_pdf(figure, FIGURE)
