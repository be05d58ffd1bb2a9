"""The figure of results/mnist-active, from its tables."""

from pathlib import Path

import pandas as pd

from rsbench.report.figures import canvas, rendered

STUDY = Path("results/mnist-active")
PANELS = {"active": ("A pool of 10,000 images", 800, 75), "copies": ("3,000 images, each three times", 140, 55)}

if __name__ == "__main__":
    tables = {name: pd.read_csv(STUDY / f"{name}.csv") for name in PANELS}
    colours = {name: f"C{k}" for k, name in enumerate(tables["active"]["strategy"].unique())} | {"random": "black"}
    with canvas(10, 3.8) as page:
        for axis, (name, (title, most, lowest)) in zip(page.subplots(1, 2), PANELS.items(), strict=True):
            for strategy, rows in tables[name].groupby("strategy", sort=False):
                spread = 100 * rows.groupby("labels")["accuracy"].agg(["mean", "min", "max"])
                axis.plot(spread["mean"], ".-", color=colours[strategy], markersize=3, label=strategy)
                axis.fill_between(spread.index, spread["min"], spread["max"], color=colours[strategy], alpha=0.1, lw=0)
            axis.set(title=title, xlabel="labels", ylabel="test accuracy (%)", xlim=(15, most), ylim=(lowest, 99))
            axis.grid(alpha=0.25)
        page.legend(*page.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        (STUDY / "active.png").write_bytes(rendered(page))
