"""Budgeting from given features: those of a CNN on CIFAR-10, and synthetic ones for 1,000 classes with K = 3,000."""

import resource
import time

import torch

from benchmarks.support import harness
from rsbench.budgeting import features
from rsbench.budgeting.choice import choose_sets
from rsbench.core.compute import Batcher


def cifar10(flags):
    data, module = harness.dataset(flags, "cifar10"), harness.load(flags, "cifar10_plain", 1)[0]
    seen = features.samples(*data.for_training(), data.n_classes, "umap")[0]
    held_out = data.test[5000:]  # this network has trained on the validation split too
    device, batcher = torch.device("cpu"), Batcher(128)
    probs = features.extract(module, held_out, device, batcher).softmax(1)
    return (features.extract(module[:-1], seen, device, batcher), seen.labels, probs), data.class_names


def synthetic(classes, width=512):
    """Classes in families of ten, with as many samples as 'rsbench budget' would take."""
    torch.manual_seed(0)
    centres = torch.randn(classes // 10, width).repeat_interleave(10, 0) + 0.15 * torch.randn(classes, width)
    labels = torch.arange(classes).repeat(20)
    held_out = centres.repeat(10, 1) + torch.randn(10 * classes, width)
    probs = (-torch.cdist(held_out, centres).square() / 8).softmax(1)
    return (centres[labels] + torch.randn(len(labels), width), labels, probs), list(map(str, range(classes)))


def measure(name, given, class_names, count):
    started = time.perf_counter()
    chosen = choose_sets(*given, count=count).sets
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    best = " ".join("+".join(class_names[k] for k in scored.members) for scored in chosen[:20])
    sizes = {"data": name, "features": "×".join(map(str, given[0].shape)), "sets": len(chosen)}
    return sizes | {"seconds": round(seconds, 1), "peak_mib_so_far": round(peak), "best": best}


if __name__ == "__main__":
    flags = harness.parser(__doc__).parse_args()
    real = cifar10(flags)
    rows = [measure(name, *real, 20) for name in ("cifar10, first call (compiles UMAP)", "cifar10")]
    harness.report(flags, "budgeting", [*rows, measure("1,000 synthetic classes", *synthetic(1000), 3000)])
