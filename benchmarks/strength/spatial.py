"""adaptive under rotations and shifts, beside the usual grid of 31 angles and 5 × 5 shifts."""

import itertools

import numpy as np
import torch

import rsbench
from benchmarks.support import harness
from rsbench.threats.spatial import Spatial

NETWORKS, IMAGES, EPS, SEEDS = ("mnist_wk17a", "cifar10_resnet20_adv"), 200, 30, range(3)
GRID = torch.tensor([*itertools.product(np.linspace(-EPS, EPS, 31), *[np.linspace(-EPS, EPS, 5)] * 2)]).float()


@torch.no_grad()
def by_grid(module, x, y):
    """(survivors, the passes of the whole grid, those if an image leaves at its first success)."""
    right, passes = module(x).argmax(1) == y, 0
    whole = len(GRID) * int(right.sum())
    for z in GRID:
        if len(rows := right.nonzero()[:, 0]):
            right[rows] = module(Spatial.apply(x[rows], z.expand(len(rows), 3))).argmax(1) == y[rows]
            passes += len(rows)
    return int(right.sum()), whole, passes


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    for network in NETWORKS:
        module, x, y = harness.load(flags, network, IMAGES)
        grid = dict(zip(("grid_survivors", "grid_passes", "grid_passes_stopping"), by_grid(module, x, y), strict=True))
        for seed in SEEDS:
            found = rsbench.perturb(module, x, y, EPS, "adaptive", "spatial", seed)
            ours = {"survivors": int((~found.success).sum()), "passes": found.passes}
            rows.append({"network": network, "n": IMAGES, "eps": EPS, "seed": seed} | ours | grid)
    harness.report(flags, "spatial", rows)
