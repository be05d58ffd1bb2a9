"""rsbench.perturb with PGD-10 on 128 images, beside a bare PyTorch loop. Each time is the median of seven, in turn."""

import time

import numpy as np
import torch
from torch.nn import functional as F

import rsbench
from benchmarks.support import harness

CASES = {
    "mnist_wk17a": 0.1,
    "mnist_trades_smallcnn": 0.3,
    "cifar10_cnn_a_adv": 2 / 255,
    "cifar10_resnet20_adv": 8 / 255,
}
NO_BREAK = 1e-5  # at which no image leaves early


def bare(module, x, y, eps):
    points = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for _ in range(10):
        (gradient,) = torch.autograd.grad(F.cross_entropy(module(points.requires_grad_()), y), points)
        points = (points.detach() + eps / 4 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return points


def seconds(attack, *arguments):
    started = time.perf_counter()
    attack(*arguments)
    return time.perf_counter() - started


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    for network, usual in CASES.items():
        module, x, y = harness.load(flags, network, 128)
        for eps, labels in ((usual, y), (NO_BREAK, module(x).argmax(1))):
            times = [[seconds(one, module, x, labels, eps) for one in (bare, rsbench.perturb)] for _ in range(8)]
            theirs, ours = np.median(times[1:], axis=0)
            rows.append({"network": network, "eps": eps, "bare": theirs, "perturb": ours, "ratio": ours / theirs})
    harness.report(flags, "perturb", rows)
