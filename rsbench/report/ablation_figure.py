"""The figure of a grid of runs: a panel for each main measure, a line for each setting, a mark for each model."""

from rsbench.report.ablation import Study
from rsbench.report.figures import MARKERS, panels, png_and_pdf

_MOST_PANELS = 12
_TALLEST = 12  # inches, of a panel
_WIDEST = 12  # inches, of the settings' names


def ablation_figure(study: Study) -> dict[str, bytes]:
    rows = study.headlines
    if rows.empty:
        return {}
    rows["setting"] = [", ".join(map(str, values)) for values in rows[list(study.axes)].to_numpy()]
    settings, models = (rows.sort_index()[column].unique().tolist() for column in ("setting", "model"))
    titles = rows["title"].unique()[:_MOST_PANELS]
    height = min(_TALLEST, 0.9 + len(settings) * (0.2 + 0.1 * len(models)))
    labels = min(_WIDEST, 1 + 0.07 * max(map(len, settings)))
    with panels(len(titles), lambda wide, tall: (labels + 2.4 * wide, 0.9 + tall * height)) as (figure, axes, columns):
        marks = {}
        for axis, title in zip(axes, titles, strict=False):
            for model, own in rows[rows["title"] == title].groupby("model"):
                k = models.index(model)
                places = own["setting"].map(settings.index) + 0.6 * ((k + 0.5) / len(models) - 0.5)
                style = {"color": f"C{k}", "fmt": MARKERS[k % len(MARKERS)], "markersize": 4, "linewidth": 1}
                marks[model] = axis.errorbar(100 * own["mean"], places, xerr=100 * own["std"].fillna(0), **style)
            axis.set(title=title, xlabel="%", ylim=(len(settings) - 0.5, -0.5))
            axis.set_yticks(range(len(settings)), settings)
        figure.supylabel(", ".join(study.axes), fontsize=9)
        figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=2 * columns)
        if (runs := rows["runs"].max()) > 1:
            figure.suptitle(f"Mean ± standard deviation of {runs} runs")
        return png_and_pdf(figure, "ablation")
