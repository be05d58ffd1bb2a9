"""The time and memory of ``knn`` on 50,000 training features, and the memory of ``fgsm`` on large masks.

    python -m benchmarks.cost.scores_and_masks

Each case runs in a process of its own. Its data comes from a generator or is made before the start.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch import nn

import rsbench
from benchmarks.support import harness


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def scored(score):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 10)), torch.rand(60_000, 32)
    y = torch.cat([model(part).argmax(1) for part in x.split(1000)])
    started = time.process_time()
    rsbench.uncertainty(model, x[50_000:], y[50_000:], 0, train=(x[:50_000], y[:50_000]), score=score)
    return {"case": f"{score}, 512 features", "n": 10_000, "seconds": time.process_time() - started, "peak_mib": peak()}


def masks(count):
    torch.manual_seed(0)
    model, started = nn.Conv2d(3, 4, 1), time.process_time()
    pairs = (
        (torch.randint(256, (1, 3, 512, 512)).byte(), torch.randint(4, (1, 512, 512)).byte()) for _ in range(count)
    )
    rsbench.evaluate(model, pairs, eps="2/255", attack="fgsm", task="segmentation")
    return {"case": "fgsm, 512×512", "n": count, "seconds": time.process_time() - started, "peak_mib": peak()}


if __name__ == "__main__":
    flags = harness.parser(__doc__).parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        cases = (scored, "msp"), (scored, "knn"), (masks, 50), (masks, 500)
        rows = [pool.submit(*case).result() for case in cases]
    print(harness.write(flags, "scores_and_masks", [row | {"seconds": round(row["seconds"], 1)} for row in rows]))
