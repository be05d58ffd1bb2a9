"""The figures, as bytes. They use no pyplot state, so they leave a caller's own plots alone."""

import io
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import Tensor

from rsbench.attacks.ledger import WORST_CASE
from rsbench.budgeting.choice import Budget
from rsbench.masking.evidence import CONVENTIONAL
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
_COLOURS = {"CNN": "C0", "BNN": "C1", "EDL": "C2", "RS-NN": "C3", "Ensemble": "C4", "LB-BNN": "C5"}
_COLOURS |= {"RS-NN (mass)": "C6", "MC dropout": "C8"}
_FURTHER_COLOURS = (
    "C9",
    "navy",
    "teal",
    "goldenrod",
    "maroon",
    "indigo",
    "darkgreen",
    "magenta",
    "salmon",
    "black",
    "peru",
)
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


def colour_of(model: str) -> str:
    """The same in every figure, for a model's name or its display name."""
    name = display_name(model)
    return _COLOURS.get(name) or _FURTHER_COLOURS[zlib.crc32(name.encode()) % len(_FURTHER_COLOURS)]


def _titles(clean: pd.DataFrame) -> dict[str, str]:
    notes = clean.groupby("model")["note"].max()
    return {model: display_name(model) + (f" ({note})" if note else "") for model, note in notes.items()}


def accuracy_curves(accuracy: pd.DataFrame, clean: pd.DataFrame) -> dict[str, bytes]:
    """The worst case beside PGD; every attack; and the worst cases of all models together."""
    every = sorted(set(accuracy["attack"]) - {WORST_CASE}, key=attack_order)
    usual = [name for name in every if name in (*CONVENTIONAL, "greedy")]
    files = _panels_of_attacks(accuracy, clean, usual, "accuracy")
    files |= _panels_of_attacks(accuracy, clean, every, "attacks") if every != usual else {}
    with worst_case_figure(accuracy, clean) as figure:
        return files | png_and_pdf(figure, WORST_CASE_FIGURE)


def _panels_of_attacks(
    accuracy: pd.DataFrame, clean: pd.DataFrame, attacks: Sequence[str], name: str
) -> dict[str, bytes]:
    """A panel for each model. Only the worst case has a colour and a band; the attacks differ by their markers."""
    means, titles, first = _means(accuracy, ["model", "attack", "eps"]), _titles(clean), accuracy.iloc[0]
    with panels(len(titles), lambda wide, tall: (max(4.5, 2.6 * wide), 2.2 * tall + 1.1)) as (figure, axes, columns):
        lines = {}
        for axis, (model, title) in zip(axes, titles.items(), strict=True):
            lines["worst case, in the model's colour"] = _curve(axis, means.loc[model, WORST_CASE], model, ".", 2.2)
            for place, attack in enumerate(attacks):
                if (model, attack) in means.index:
                    points, marker = means.loc[model, attack]["accuracy"], MARKERS[place % len(MARKERS)]
                    style = {"linewidth": 0.8, "markersize": 4.5, "fillstyle": "none"}
                    (lines[attack],) = axis.plot(points, marker + ("--", ":")[place % 2], color="0.25", **style)
            axis.set(title=title, ylim=(-3, 103), xlabel=f"{NORM_NAMES[first['norm']]} ε")
        legend = figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=1 + columns)
        legend.legend_handles[0].set_color("black")  # type: ignore[union-attr]
        figure.supylabel("accuracy (%)", fontsize=9)
        figure.suptitle(f"{first['dataset']}, {first['n']} test samples")
        return png_and_pdf(figure, name)


@contextmanager
def worst_case_figure(accuracy: pd.DataFrame, clean: pd.DataFrame) -> Iterator["Figure"]:
    """For a paper: a line for each model, and no title."""
    worst, titles = accuracy[accuracy["attack"] == WORST_CASE], _titles(clean)
    means = _means(worst, ["model", "eps"])
    with canvas(5.2, 3.4) as figure:
        axis, grid = figure.subplots(), sorted(worst["eps"].unique())
        lines = [_curve(axis, means.loc[model], model, MARKERS[k % len(MARKERS)]) for k, model in enumerate(titles)]
        figure.legend(lines, titles.values(), loc="outside right upper")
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


def _curve(axis: Any, points: pd.DataFrame, model: str, marker: str, width: float = 1.0) -> Any:
    colour = colour_of(model)
    (line,) = axis.plot(points.index, points["accuracy"], color=colour, marker=marker, markersize=3, linewidth=width)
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


def as_picture(image: Tensor) -> np.ndarray:
    pixels = image.float().movedim(0, -1).numpy()
    pixels = pixels if pixels.shape[2] == 3 else pixels[..., 0]
    return pixels if 0 <= pixels.min() <= pixels.max() <= 1 else (pixels - pixels.min()) / (np.ptp(pixels) or 1)
