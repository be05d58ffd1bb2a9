"""Time and peak memory of 'rsbench attack' for 1,000 and 10,000 CIFAR-10 images, each in a process of its own."""

import multiprocessing
import tempfile
import time
from pathlib import Path

import harness
import networks

import rsbench

SIZES = (1_000, 10_000)
NETWORK = "cifar10_adversarial"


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
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        harness.report(flags, "scaling", [pool.apply(measure, (flags, n)) for n in SIZES])
