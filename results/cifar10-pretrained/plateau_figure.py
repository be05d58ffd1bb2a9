"""The figure of results/cifar10-pretrained, from its tables."""

from pathlib import Path

import pandas as pd

from rsbench.report.figures import canvas, rendered

STUDY = Path("results/cifar10-pretrained")
COLOURS = {"rsnn": "C3", "cnn": "C0"}
RECIPES = {"published": ("C3", "as published"), "unclipped": ("C1", "unclipped")}


def by_eps(axis):
    ours, published = (pd.read_csv(STUDY / name) for name in ("accuracy.csv", "published.csv"))
    means = 100 * ours.groupby(["model", "attack", "eps"])[["accuracy", "ci_low", "ci_high"]].mean()
    for model, colour in COLOURS.items():
        theirs, name = published[published["model"] == model], model.upper().replace("RS", "RS-")
        axis.plot(theirs["eps"], 100 * theirs["accuracy"], ":", color=colour, label=f"{name}, published")
        curve = means.loc[model, "pgd-published"]
        axis.plot(curve["accuracy"], "o-", color=colour, markersize=3, label=f"Our {name}, published attack")
        axis.fill_between(curve.index, curve["ci_low"], curve["ci_high"], color=colour, alpha=0.15, linewidth=0)
    worst = means.xs("worst-case", level="attack").groupby("eps")["accuracy"].max()
    axis.plot(worst, color="black", linewidth=2.2, label="Worst case of both")
    axis.set(xlabel="L∞ ε", ylabel="% of 200 test images", title="Accuracy after 200 epochs, mean of three seeds")


def by_epoch(axis):
    for recipe, (colour, name) in RECIPES.items():
        table = pd.read_csv(STUDY / f"by-epoch-{recipe}.csv", index_col="epoch")
        axis.plot(100 * table["saturated"], color=colour, linewidth=1, label=f"Saturated, {name}")
        axis.plot(100 * table["pgd-published"], "o", color=colour, fillstyle="none")
        axis.plot(100 * table["worst-case"], "x", color="black", markersize=4)
    axis.plot([], "o", color="grey", fillstyle="none", label="Published attack")
    axis.plot([], "x", color="black", markersize=4, label="Worst case")
    axis.set(xscale="log", xlabel="epoch", title="One RS-NN during training, ε = 0.03")
    axis.xaxis.set_major_formatter("{x:g}")


if __name__ == "__main__":
    with canvas(10, 3.9) as page:
        for axis, draw, place in zip(
            page.subplots(1, 2, sharey=True), (by_eps, by_epoch), ((0.4, 0.12), (0.02, 0.62)), strict=True
        ):
            draw(axis)
            axis.set_ylim(-3, 100)
            axis.grid(alpha=0.25)
            axis.legend(loc=place)
        (STUDY / "plateau.png").write_bytes(rendered(page))
