"""The one table of results/cifar10-threats, from its run folder."""

import argparse
from pathlib import Path

import pandas as pd

from rsbench.data.corruptions import HELD_OUT
from rsbench.report.tables import csv_bytes, read_table

STUDY, NORMS = Path("results/cifar10-threats"), ("linf", "l2", "l1", "l0", "patch")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/cifar10-threats"))
    cells = [parser.parse_args().run / "cells" / f"norm={norm}" for norm in NORMS]
    accuracy = pd.concat(read_table(cell / "accuracy.csv") for cell in cells)
    corruptions = read_table(cells[0] / "corruptions.csv")
    worst = accuracy[accuracy["attack"] == "worst-case"]
    table = worst.query("eps > 0").pivot_table("accuracy", "model", "norm")[[*NORMS]]
    table.insert(0, "clean", worst.query("eps == 0").groupby("model")["accuracy"].first())
    usual = corruptions[(corruptions["severity"] > 0) & ~corruptions["corruption"].isin(HELD_OUT)]
    table[["corrupted", "corrupted_ece"]] = usual.groupby("model")[["accuracy", "ece"]].mean().round(4)
    for name, rows in {"accuracy": accuracy, "corruptions": corruptions, "table": table.reset_index()}.items():
        (STUDY / f"{name}.csv").write_bytes(csv_bytes(rows))
    print((100 * table).round(1))
