"""The figures, as bytes. They use no pyplot state, so they leave a caller's own plots alone."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.budgeting.choice import Budget
from rsbench.report.layout import display_name
from rsbench.report.tables import CERTIFIED, NORM_NAMES, attack_order, eps_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = {
    "text.parse_math": False,  # a class called $x$ stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MARKERS = "osD^vP<X>*"
WORST_CASE_FIGURE = "worst_case"
_COLUMNS, _LABELLED_EPS = 4, 9
_LISTED_SETS = 30
_NAMED_CLASSES = 40


@contextmanager
def canvas(width: float, height: float) -> Iterator["Figure"]:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(width, height), layout="constrained")


def rendered(figure: "Figure", kind: str = "png") -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format=kind, dpi=130, metadata={"CreationDate": None} if kind == "pdf" else None)
    return stream.getvalue()


@contextmanager
def panels(count: int, size: Callable[[int, int], tuple[float, float]]) -> Iterator[tuple["Figure", Any, int]]:
    """(figure, axes, columns) of ``count`` panels that share their y axis. ``size`` is told (columns, rows)."""
    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    with canvas(*size(columns, rows)) as figure:
        axes = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
        for axis in axes[count:]:
            axis.remove()
        for axis in axes[:count]:
            axis.grid(alpha=0.25)
        yield figure, axes[:count], columns


def png_and_pdf(figure: "Figure", name: str) -> dict[str, bytes]:
    picture = rendered(figure)
    figure.set_layout_engine("none")  # the layout is found, and takes longer than the drawing
    return {f"figures/{name}.png": picture, f"figures/{name}.pdf": rendered(figure, "pdf")}


def accuracy_curves(accuracy: pd.DataFrame, clean: pd.DataFrame) -> dict[str, bytes]:
    """A panel for each model, with a line for each attack; and one that compares the models' worst cases."""
    means = _means(accuracy, ["model", "attack", "eps"])
    notes = clean.groupby("model")["note"].max()
    titles = {model: f"{model} ({note})" if note else model for model, note in notes.items()}
    attacks = sorted(accuracy["attack"].unique(), key=attack_order)
    count = len(titles) + (len(titles) > 1)
    with panels(count, lambda columns, rows: (max(6.5, 3.3 * columns), 2.8 * rows + 1.1)) as (figure, axes, columns):
        lines = {}
        for axis, (model, title) in zip(axes, titles.items(), strict=False):
            for place, attack in enumerate(attacks):
                if (model, attack) in means.index:
                    lines[attack] = _curve(axis, means.loc[model, attack], place, bold=attack == WORST_CASE)
            axis.set_title(title)
        if len(titles) > 1:
            last = axes[-1]
            worst = [_worst_case(last, means.loc[model, WORST_CASE], k) for k, model in enumerate(titles)]
            last.legend(worst, list(titles.values()), fontsize=8)
            last.set_title("worst case of each model")
        first = accuracy.iloc[0]
        for axis in axes:
            axis.set(ylim=(-3, 103), xlabel=f"{NORM_NAMES[first['norm']]} ε")
        shown = [attack for attack in attacks if attack in lines]
        figure.legend([lines[attack] for attack in shown], shown, loc="outside lower center", ncols=2 + 2 * columns)
        figure.supylabel("accuracy (%)", fontsize=9)
        figure.suptitle(f"{first['dataset']}, {first['n']} test samples; bands are 95% Wilson intervals")
        files = png_and_pdf(figure, "accuracy")
    with worst_case_figure(accuracy, clean) as figure:
        return files | png_and_pdf(figure, WORST_CASE_FIGURE)


@contextmanager
def worst_case_figure(accuracy: pd.DataFrame, clean: pd.DataFrame) -> Iterator["Figure"]:
    """For a paper: a line for each model, and no title."""
    worst, notes = accuracy[accuracy["attack"] == WORST_CASE], clean.groupby("model")["note"].max()
    means = _means(worst, ["model", "eps"])
    with canvas(5.2, 3.4) as figure:
        axis, grid = figure.subplots(), sorted(worst["eps"].unique())
        lines = [_curve(axis, means.loc[model], place, bold=False) for place, model in enumerate(notes.index)]
        names = [display_name(model) + (f" ({note})" if note else "") for model, note in notes.items()]
        figure.legend(lines, names, loc="outside right upper")
        axis.set(ylim=(-3, 103), xlabel=f"{NORM_NAMES[worst['norm'].iloc[0]]} ε", ylabel="worst-case accuracy (%)")
        if len(grid) <= _LABELLED_EPS and "/" in eps_label(grid[-1]):
            axis.set_xticks(grid, [*map(eps_label, grid)], rotation=45)
        axis.grid(alpha=0.25)
        yield figure


def _means(accuracy: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return accuracy.reindex(columns=[*keys, "accuracy", "ci_low", "ci_high", CERTIFIED]).groupby(keys).mean() * 100


def bracket_band(axis: Any, eps: Any, proved: Any, unbroken: Any, colour: str) -> Any:
    axis.fill_between(eps, proved, unbroken, facecolor="none", edgecolor=colour, hatch="||", linewidth=0, alpha=0.4)
    return axis.plot(eps, proved, ".--", color=colour, linewidth=1)[0]


def _worst_case(axis: Any, points: pd.DataFrame, place: int) -> Any:
    """In black, as in the other panels, where colours stand for attacks."""
    style = {"marker": MARKERS[place % len(MARKERS)], "linestyle": ("-", "--", ":")[place % 3], "fillstyle": "none"}
    return axis.plot(points.index, points["accuracy"], color="black", linewidth=0.8, markersize=5, **style)[0]


def _curve(axis: Any, points: pd.DataFrame, place: int, bold: bool) -> Any:
    colour = "black" if bold else f"C{place}"
    style: dict[str, Any] = {"linewidth": 1, "marker": MARKERS[place % len(MARKERS)]}
    style |= {"linewidth": 2.2, "zorder": 1.5, "marker": "."} if bold else {}
    (line,) = axis.plot(points.index, points["accuracy"], color=colour, markersize=3, **style)
    if len(points) == 1:
        axis.vlines(points.index, points["ci_low"], points["ci_high"], color=colour, alpha=0.5)
    axis.fill_between(points.index, points["ci_low"], points["ci_high"], color=colour, alpha=0.15, linewidth=0)
    if points[CERTIFIED].notna().any():
        band = bracket_band(axis, points.index, points[CERTIFIED], points["accuracy"], colour)
        axis.legend([band], ["proved"], loc="upper right", fontsize=8).legend_handles[0].set_color("black")
    return line


def embedding_picture(budget: Budget, class_names: Sequence[str], embedding: str) -> bytes:
    """The embedding seen along its flattest direction, with the chosen sets drawn between the classes."""
    centred, labels = (budget.points - budget.points.mean(0)).numpy(), budget.labels.numpy()
    points = centred @ np.linalg.svd(centred, full_matrices=False).Vh[:2].T
    centres = pd.DataFrame(points).groupby(labels).median().reindex(range(budget.n_classes)).to_numpy()
    with canvas(10, 6.5) as figure:
        axis, side = figure.subplots(1, 2, width_ratios=(3, 1))
        axis.scatter(*points.T, c=labels % 10, cmap="tab10", vmin=-0.5, vmax=9.5, s=5, alpha=0.5, linewidths=0)
        for rank, scored in enumerate(budget.sets[:_LISTED_SETS]):
            corners, weight = centres[list(scored.members)], 1 - rank / _LISTED_SETS
            if len(corners) == 2:
                axis.plot(*corners.T, color="black", linewidth=0.4 + 2.2 * weight**3, alpha=0.2 + 0.5 * weight)
            else:
                around = np.argsort(np.arctan2(*(corners - corners.mean(0)).T))
                axis.fill(*corners[around].T, color="black", alpha=0.08, linewidth=0)
        in_sets = {k for scored in budget.sets[:_LISTED_SETS] for k in scored.members}
        for k in range(budget.n_classes) if budget.n_classes <= _NAMED_CLASSES else sorted(in_sets):
            box = {"boxstyle": "round", "facecolor": "white", "edgecolor": f"C{k}", "alpha": 0.85}
            axis.annotate(class_names[k], centres[k], ha="center", va="center", bbox=box)
        name = {"umap": "UMAP", "tsne": "t-SNE", "pca": "PCA"}[embedding]
        title = f"{name} of the features. Lines are pairs (thicker is better), shades are larger sets."
        axis.set(title=title, xticks=[], yticks=[])
        listed = [
            f"{k + 1}.  {{{', '.join(class_names[m] for m in s.members)[:48]}}}"
            for k, s in enumerate(budget.sets[:_LISTED_SETS])
        ]
        more = [f"and {len(budget.sets) - len(listed)} more"] if len(budget.sets) > len(listed) else []
        side.text(0, 1, "\n".join(listed + more), va="top", linespacing=1.5)
        side.set_title(f"{len(budget.sets)} compound sets", loc="left")
        side.axis("off")
        return rendered(figure)
