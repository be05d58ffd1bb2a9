"""adaptive beside the exact answer on decision trees, and the peak memory of a long DataLoader."""

import resource
import subprocess
import sys

import numpy as np
import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import rsbench
from benchmarks.support import harness

GRID, SIDE = (0.02, 0.05, 0.1, 0.2), 64


def exact_for_tree(tree, x, y, eps):
    """How many samples reach no leaf of another class within ε, in [0, 1]. A tie is a wrong answer."""

    def reaches_another(node, row, label):
        left, right = tree.children_left[node], tree.children_right[node]
        if left < 0:
            return (np.delete(tree.value[node, 0], label) >= tree.value[node, 0, label]).any()
        value, limit = row[tree.feature[node]], tree.threshold[node]
        sides = [left] * int(max(value - eps, 0) <= limit) + [right] * int(min(value + eps, 1) > limit)
        return any(reaches_another(side, row, label) for side in sides)

    return sum(not reaches_another(0, row, label) for row, label in zip(x, y, strict=True))


def trees():
    for name in ("wine", "breast_cancer", "digits"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        train, test, y_train, y_test = train_test_split(minmax_scale(x).clip(0, 1), y, test_size=100, random_state=0)
        model = DecisionTreeClassifier(random_state=0).fit(train, y_train)
        found = rsbench.evaluate(model, test, y_test, GRID, attack="adaptive").accuracy.query("attack == 'worst-case'")
        for eps, correct in zip(GRID, found["correct"], strict=True):
            exact = exact_for_tree(model.tree_, test, y_test, eps)
            yield {"data": name, "depth": model.get_depth(), "eps": eps, "n": 100, "adaptive": correct, "exact": exact}


class Noise(torch.utils.data.Dataset):
    """Float images that are no whole grey levels, so that they take their full size, with the model's own labels."""

    def __init__(self, n, model):
        self.n, self.model = n, model

    def __len__(self):
        return self.n

    def __getitem__(self, _):
        image = torch.rand(3, SIDE, SIDE)
        return image, self.model(image[None]).argmax()


def peak_of(n):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 10)).requires_grad_(False)
    rsbench.evaluate(model, torch.utils.data.DataLoader(Noise(n, model), 100), eps="1/255", attack="fgsm")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def loaders():
    """Each in a new process."""
    for n in (2000, 50_000):
        peak = int(subprocess.check_output([sys.executable, "-m", __spec__.name, "--peak-of", str(n)]))
        yield {"images": n, "data_mib": n * 12 * SIDE**2 // 2**20, "peak_mib": peak}


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--peak-of", type=int, help="only print the peak MiB of this many images")
    flags = parser.parse_args()
    if flags.peak_of:
        sys.exit(print(peak_of(flags.peak_of)))
    harness.report(flags, "trees", trees())
    harness.report(flags, "loader", loaders())
