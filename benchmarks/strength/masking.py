"""adaptive beside AutoAttack on a run's RS-NN, at every ε of its grid.

To save hours, AutoAttack starts on each image at the largest ε that adaptive could not break. It goes up the grid
until it succeeds, or down for as long as it does.
"""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pyautoattack import AutoAttack

import rsbench
from benchmarks.support import harness
from rsbench.data.dataset import as_pixels

IMAGES = 300


class LogProbabilities(torch.nn.Sequential):
    def forward(self, x):
        return self[0].log_probs(self[0](x))


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/mnist"), help="a finished run on MNIST")
    flags = parser.parse_args()
    model, test = rsbench.load_model(flags.run, "rsnn"), harness.dataset(flags, "mnist").test[:IMAGES]
    x, y, peer = as_pixels(test.images()), test.labels, LogProbabilities(model).eval()
    grid = np.unique(pd.read_csv(flags.run / "accuracy.csv")["eps"])
    samples = pd.read_csv(flags.run / "samples.csv").query("model == 'rsnn' and attack == 'adaptive' and seed == 0")
    ours = np.searchsorted(grid, samples["broken_at"].fillna(np.inf).to_numpy()[:IMAGES])
    theirs = np.where(ours == 0, 0, len(grid))

    def attack(level, rows):
        if len(rows):
            found = AutoAttack(peer, eps=float(grid[level]), seed=0).run_standard_evaluation(x[rows], y[rows])[0]
            held = harness.survivors(
                lambda z: model.predict(z).log_probs, x[rows], y[rows], found, "linf", Fraction(grid[level])
            )
            theirs[rows[~held.numpy()]] = level
            print(f"ε = {grid[level]}: AutoAttack broke {int((~held).sum())} of {len(rows)}", flush=True)

    for level in range(1, len(grid)):
        attack(level, np.flatnonzero((ours - 1 <= level) & (theirs > level)))
    for level in reversed(range(1, len(grid))):
        attack(level, np.flatnonzero((ours - 1 > level) & (theirs == level + 1)))
    rows = [
        {"eps": eps, "n": IMAGES, "adaptive": (ours > level).sum(), "autoattack": (theirs > level).sum()}
        | {"only_autoattack_broke": ((theirs <= level) & (ours > level)).sum()}
        for level, eps in enumerate(grid)
    ]
    harness.report(flags, "masking", rows)
