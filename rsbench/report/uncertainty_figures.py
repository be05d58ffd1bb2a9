"""The figures of the uncertainty stage. Curves of single images are those of the first seed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rsbench.report.corruptions import corruption_figure
from rsbench.report.figures import canvas, colour_of, panels, png_and_pdf
from rsbench.report.layout import display_name
from rsbench.report.tables import NORM_NAMES
from rsbench.report.uncertainty_text import Uncertainty
from rsbench.uq import metrics
from rsbench.uq.record import ScoreRecord
from rsbench.uq.scores import KNOWN, SCORES, SIGNED, needing
from rsbench.uq.scores.base import GRADIENT

_COLUMNS = 4
_DASHES = ("-", "--", ":", "-.")
_SMALLEST = 1e-30  # on a histogram's axis; lower scores join its first bin


def uncertainty_figures(result: Uncertainty, records: Sequence[ScoreRecord]) -> dict[str, bytes]:
    firsts = sorted((found for found in records if found.seed == records[0].seed), key=lambda found: found.model)
    title = f"{result.dataset}, {result.n} test samples"
    files = _histograms(firsts, title)
    files |= _panels("reliability", firsts, _reliability, "confidence", "accuracy", f"{title}; area shows the count")
    files |= _panels("risk_coverage", firsts, _risks, "share accepted", "errors among those (%)", title)
    if firsts[0].ood:
        files |= _panels("roc", firsts, _roc, "test samples rejected", "OoD samples rejected", title)
    if result.calibration["eps"].max() > 0:
        eps = f"{NORM_NAMES[result.norm]} ε"
        files |= _panels("errors_by_eps", firsts, lambda *on: _errors(result, *on), eps, "error AUROC (%)", title)
        if firsts[0].ood:
            title += "; bands are 95% intervals"
            files |= _panels("ood_by_eps", firsts, lambda *on: _detection(result, *on), eps, "OoD AUROC (%)", title)
    return files | (corruption_figure(result.corruptions) if len(result.corruptions) else {})


def _panels(
    name: str, firsts: Sequence[ScoreRecord], draw: Callable[[Any, ScoreRecord], None], x: str, y: str, title: str
) -> dict[str, bytes]:
    """A panel for each model, and one legend."""
    with panels(len(firsts), lambda wide, tall: (max(6.5, 3.1 * wide), 2.6 * tall + 1.2)) as (figure, axes, columns):
        entries: dict[str, Any] = {}
        for axis, found in zip(axes, firsts, strict=False):
            draw(axis, found)
            axis.set(title=display_name(found.model), xlabel=x)
            entries |= {line.get_gid(): line for line in axis.lines if line.get_gid()}
        if entries:
            labels = sorted(entries, key=lambda label: KNOWN.index(label) if label in KNOWN else len(KNOWN))
            figure.legend([entries[label] for label in labels], labels, loc="outside lower center", ncols=3 + columns)
        figure.supylabel(y, fontsize=9)
        figure.suptitle(title)
        return png_and_pdf(figure, f"uncertainty_{name}")


def _colour(score: str) -> Any:
    """The same in every figure. A user's score has one of ten further colours, by its name."""
    others = ("teal", "gold", "navy", "lime", "maroon", "indigo", "tan", "magenta", "darkgreen", "salmon")
    from matplotlib import colormaps

    known = [*colormaps["tab20"](range(0, 20, 2)), *colormaps["tab20"](range(1, 20, 2))]
    order = sorted(KNOWN, key=lambda name: name in SCORES and not SCORES[name].is_default)
    return known[order.index(score)] if score in order[: len(known)] else others[sum(score.encode()) % len(others)]


def _line(axis: Any, x: Any, y: Any, score: str, dash: int = 0) -> None:
    axis.plot(x, y, _DASHES[dash % len(_DASHES)], color=_colour(score), linewidth=1.1, gid=None if dash else score)


def _name_dashes(axis: Any, found: ScoreRecord) -> None:
    for dash, name in enumerate(found.ood):
        axis.plot([], [], _DASHES[dash % len(_DASHES)], color="grey", gid=f"against {name}")


def _reliability(axis: Any, found: ScoreRecord) -> None:
    counts, stated, accuracy = metrics.reliability(found.probs.max(1), found.right)
    axis.plot([0, 1], [0, 1], ":", color="grey")
    areas = 8 + 400 * counts / counts.sum()
    axis.scatter(stated, accuracy, s=areas, color=colour_of(found.model), alpha=0.7, linewidths=0, clip_on=False)


def _risks(axis: Any, found: ScoreRecord) -> None:
    n = len(found.labels)
    for score, values in zip(found.names, found.scores.T, strict=True):
        _line(axis, np.arange(1, n + 1) / n, 100 * metrics.risk_curve(values, ~found.right), score)


def _roc(axis: Any, found: ScoreRecord) -> None:
    for dash, outside in enumerate(found.ood.values()):
        for column, score in enumerate(found.names):
            _line(axis, *metrics.roc(found.scores[:, column], outside[:, 0, column]), score, dash)
    _name_dashes(axis, found)


def _detection(result: Uncertainty, axis: Any, found: ScoreRecord) -> None:
    own = result.ood[result.ood["model"] == found.model]
    means = 100 * own.groupby(["ood", "score", "eps"])[["auroc", "ci_low", "ci_high"]].mean()
    for dash, name in enumerate(found.ood):
        for score in found.names:
            curve = means.loc[name, score]
            _line(axis, curve.index, curve["auroc"], score, dash)
            axis.fill_between(curve.index, curve["ci_low"], curve["ci_high"], color=_colour(score), alpha=0.1, lw=0)
    _name_dashes(axis, found)
    _chance(axis)


def _errors(result: Uncertainty, axis: Any, found: ScoreRecord) -> None:
    means = result.calibration[result.calibration["model"] == found.model].groupby(["metric", "eps"])["value"].mean()
    for score in found.names:
        curve = 100 * means[f"error_auroc:{score}"]
        _line(axis, curve.index, curve, score)
    _chance(axis)


def _chance(axis: Any) -> None:
    axis.axhline(50, color="grey", linewidth=0.6)
    axis.set_ylim(-3, 103)


def _histograms(firsts: Sequence[ScoreRecord], title: str) -> dict[str, bytes]:
    """A row for each model, and a panel for each of its scores."""
    columns, rows = max(len(found.names) for found in firsts), len(firsts)
    width, height = max(6.5, 2.1 * columns + 0.5), 1.35 * rows + 0.9
    with canvas(width, height) as figure:
        figure.set_layout_engine("none")  # fixed margins, since finding those of so many panels takes seconds
        margins = {"left": 0.45 / width, "right": 0.99, "top": 1 - 0.65 / height, "bottom": 0.6 / height}
        grid = figure.add_gridspec(rows, columns, hspace=0.65, wspace=0.1, **margins)
        for row, found in enumerate(firsts):
            for column, score in enumerate(found.names):
                axis = figure.add_subplot(
                    grid[row, column], yticks=[], ylabel="" if column else display_name(found.model)
                )
                groups = [found.scores[:, column], *(outside[:, 0, column] for outside in found.ood.values())]
                steps = _histogram(axis, score, groups)
        figure.legend(steps, ["test samples", *firsts[0].ood], loc="lower center", ncols=_COLUMNS)
        figure.suptitle(f"{title}: clean scores; higher is less sure", y=1 - 0.1 / height)
        return png_and_pdf(figure, "uncertainty_histograms")


def _histogram(axis: Any, score: str, groups: Sequence[np.ndarray]) -> list[Any]:
    in_logs = score in KNOWN and score not in (*SIGNED, *needing(GRADIENT, KNOWN))
    groups = [(np.log10(values.clip(_SMALLEST)) if in_logs else values)[np.isfinite(values)] for values in groups]
    edges = np.histogram_bin_edges(np.concatenate(groups).round(9), 40)
    axis.set_title(f"log₁₀ {score}" if in_logs else score, fontsize=8, pad=2)
    axis.locator_params("x", nbins=3)
    axis.tick_params(labelsize=7)
    shares = [np.histogram(values.round(9), edges)[0] / max(1, len(values)) for values in groups]
    return [axis.stairs(part, edges, color=f"C{k}", fill=not k, alpha=1 if k else 0.5) for k, part in enumerate(shares)]
