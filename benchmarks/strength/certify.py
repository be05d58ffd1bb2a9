"""rsbench.certify on two published networks and a residual one, each case in a new process."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import rsbench
from benchmarks.support import harness
from rsbench.certification.prover import METHODS

CASES = {  # network, ε, images, timeout
    "mnist": ("mnist_wk17a", "0.1", 500, 30),
    "cifar10": ("cifar10_cnn_a_adv", "2/255", 200, 30),
    "residual-few": ("cifar10_residual", "0.5/255,1/255,2/255", 10, 3),
    "residual": ("cifar10_residual", "0.5/255,1/255,2/255", 100, 3),
}


def prepare(flags):
    """Trains the residual network, so that this is in no case's peak of memory."""
    harness.load(flags, "cifar10_residual", 1)


def measure(flags, network, eps, n, timeout):
    is_listed = network == "cifar10_cnn_a_adv" and flags.indices
    module, x, y = harness.load(flags, network, 10_000 if is_listed else n)
    rows = np.loadtxt(flags.indices, dtype=int) if is_listed else np.arange(n)
    certify, started = rsbench.certify, time.perf_counter()
    found = certify(module, x[rows], y[rows], eps, timeout=timeout, name=network)
    table = found.certified.assign(timeout=timeout, seconds=round(time.perf_counter() - started))
    for method in METHODS[1:]:
        table[method] = table["eps"].map((found.samples["by"] == method).groupby(found.samples["eps"]).sum())
    if network == "mnist_wk17a" and flags.proofs:
        robust = (pd.read_csv(flags.proofs).sort_values("test_index")["verdict"] == "robust").to_numpy()[:n]
        table["as_published"] = (found.samples["status"][-n:] == np.where(robust, "certified", "broken")).sum()
    table["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return table.assign(clean=table["certified"][0]).query("eps > 0").drop(columns="seed")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--proofs", help="a CSV of test_index,verdict for mnist_wk17a")
    parser.add_argument("--indices", help="the test images of cifar10_cnn_a_adv, one number a line")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    flags = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        pool.submit(prepare, flags).result()
        tables = [pool.submit(measure, flags, *CASES[case]).result() for case in flags.cases]
    harness.report(flags, "certify", pd.concat(tables))
