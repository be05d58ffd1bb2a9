"""The audit beside PGD, AutoAttack and an attack written for each of 17 published defences. It resumes from --cache."""

import time
from pathlib import Path

import torch

import rsbench
from benchmarks.audit.zoo import by_autoattack, judged, kept
from benchmarks.support import defences, harness
from benchmarks.support.bespoke import BESPOKE, naive_pgd
from benchmarks.support.further_defences import FURTHER
from rsbench.core.seeds import seeded
from rsbench.data.dataset import as_pixels

CASE = harness.Case("mnist", "linf", "0.13", 100)


def by_function(attack, module, x, y):
    with seeded(0):
        return judged(module, x, y, attack(module, x, y, float(CASE.eps)), CASE)


def by_audit(module, x, y):
    started = time.perf_counter()
    row = rsbench.audit(module, x, y, CASE.eps).verdicts.iloc[0]
    found = {"rsbench": row["corrected_accuracy"], "seconds": round(time.perf_counter() - started, 1)}
    return found | {"verdict": row["verdict"], "cause": row["cause"]}


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder of the networks of defences.py")
    flags, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    defences.WEIGHTS, data = flags.weights, harness.dataset(flags, CASE.network)
    x, y = as_pixels(data.test[: CASE.n].images()), data.test[: CASE.n].labels
    train = as_pixels(data.train.images()), data.train.labels
    for name, attack in BESPOKE.items():
        module = FURTHER[name](*train) if name in FURTHER else getattr(defences, name)()
        row = {"defence": name, "clean": judged(module, x, y, x, CASE)}
        row["pgd"] = kept(flags, name, "pgd", by_function, naive_pgd, module, x, y)
        row["autoattack"] = kept(flags, name, "autoattack", by_autoattack, module, x, y, CASE).get("accuracy")
        row["bespoke"] = kept(flags, name, "bespoke", by_function, attack, module, x, y)
        rows.append(row | kept(flags, name, "audit", by_audit, module, x, y))
    harness.report(flags, "defences", rows)
