"""The time of an epoch with a training method, over that of a plain one. Validation is included.

The methods take turns, and each time is the median of three epochs.
"""

import time

import numpy as np

from benchmarks.support import harness
from rsbench.core.compute import Batcher
from rsbench.models.competitor import Blueprint
from rsbench.training.loop import Recipe, Trainer
from rsbench.training.methods import METHODS
from rsbench.training.registry import COMPETITORS

CASES = [("mnist", "strided-cnn", 60_000), ("mnist", "strided-cnn", 4000), ("cifar10", "tiny-cifar", 2000)]
"""(the data, the backbone, the most training images)."""
EPOCHS = 3


def epochs_of(name, data, backbone, count):
    kind, (train, validation) = COMPETITORS[name], data.for_training(count)
    model = kind(Blueprint(backbone, data.shape, data.n_classes), kind.options_type())
    recipe = Recipe(EPOCHS, 128, 1e-3, 0.25, 0.0, "none")
    return Trainer(model, train, recipe, 0, Batcher(128), data.domain, None, validation).epochs(name)


def seconds(epochs):
    started = time.perf_counter()
    next(epochs)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["fast"])
    flags, rows = parser.parse_args(), []
    names = ["cnn", *(f"cnn+{method}" for method in flags.methods)]
    for source, backbone, count in CASES:
        data = harness.dataset(flags, source)
        runs = [epochs_of(name, data, backbone, count) for name in names]
        medians = np.median([[*map(seconds, runs)] for _ in range(EPOCHS)], axis=0)
        for name, median in zip(names, medians, strict=True):
            row = {"data": source, "backbone": backbone, "images": count, "model": name, "seconds": round(median, 2)}
            rows.append(row | {"plain_epochs": round(median / medians[0], 2)})
    harness.report(flags, "training", rows)
