"""Time and peak memory of 'rsbench attack' for 1,000 and 10,000 CIFAR-10 images, each in a process of its own."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import rsbench
from benchmarks.support import harness, networks

SIZES = (1_000, 10_000)
NETWORK = "cifar10_adversarial"
# By default glibc keeps freed memory, and oneDNN keeps a kernel for each batch size that it has met.
CACHES = {"default": {}, "off": {"MALLOC_MMAP_THRESHOLD_": "65536", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0"}}


def measure(flags, n):
    model = {"model": f"{Path(networks.__file__)}:{NETWORK}", "weights": flags.cache / f"{NETWORK}.safetensors"}
    data = {"data": flags.cifar10, "data_root": flags.data_root, "limit": n}
    attack = rsbench.attack
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        results = attack(out=out, **model, **data, eps="0:8/255", attack="pgd", save_adversarial=True)
        seconds = time.perf_counter() - started
    status = Path("/proc/self/status").read_text()  # getrusage would report the peak of the parent process
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    times = {"seconds": round(seconds, 1), "attack_seconds": round(results.cost["seconds"].sum(), 1)}
    return {"images": n, **times, "peak_mib": round(peak), "images_as_uint8_mib": round(n * 3 * 32 * 32 / 2**20)}


if __name__ == "__main__":
    flags = harness.parser(__doc__).parse_args()
    harness.load(flags, NETWORK, 1)
    rows = []
    for caches, variables in CACHES.items():
        os.environ.update(variables)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            rows += [{"caches": caches} | pool.apply(measure, (flags, n)) for n in SIZES]
    harness.report(flags, "scaling", rows)
