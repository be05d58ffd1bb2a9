"""What the clean uncertainty evaluation costs beside the bare forward passes over the same images."""

import statistics
import time

import torch

import rsbench
from benchmarks.support import harness
from rsbench.core.compute import default_batch_size
from rsbench.data.dataset import as_pixels

NETWORKS = ("cifar10_plain", "cifar10_cnn_a_adv", "mnist_trades_smallcnn", "mnist_wk17a")
TEST, VALIDATION, OOD = 5000, 2500, 2500
REPEATS = 3


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(flags, network):
    module, x, y = harness.load(flags, network, TEST + VALIDATION + OOD)
    test, validation, ood = (x * 255).round().byte().split([TEST, VALIDATION, OOD])
    ood = 255 - ood  # what the images show does not change the cost

    @torch.no_grad()
    def bare():
        for images in (test, validation, ood):
            for batch in images.split(default_batch_size(x.device)):
                module(as_pixels(batch))

    def ours():
        held_out = validation, y[TEST : TEST + VALIDATION]
        return rsbench.uncertainty(module, test, y[:TEST], 0, ood=ood, validation=held_out, score="msp,entropy,energy")

    bare()
    passes = int(ours().cost["forwards"].sum())
    pairs = [(seconds(bare), seconds(ours)) for _ in range(REPEATS)]
    times = [round(statistics.median(column), 3) for column in zip(*pairs, strict=True)]
    row = {"network": network, "images": len(x), "forwards": passes, "bare_seconds": times[0], "seconds": times[1]}
    return row | {"ratio": round(times[1] / times[0], 2)}


if __name__ == "__main__":
    flags = harness.parser(__doc__).parse_args()
    harness.report(flags, "uncertainty", [measure(flags, network) for network in NETWORKS])
