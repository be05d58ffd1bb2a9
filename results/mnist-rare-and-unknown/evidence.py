"""How much evidence the known and the unknown classes get: prints a CSV table of a run folder's vacuities."""

import sys
from pathlib import Path

import pandas as pd

if __name__ == "__main__":
    scores = pd.read_csv(Path(sys.argv[1]) / "scores.csv").dropna(subset="vacuity")
    vacuity = scores.groupby(["model", "seed", "data"])["vacuity"]
    print(vacuity.agg(median="median", above_half=lambda values: (values > 0.5).mean()).round(4).to_csv(), end="")
