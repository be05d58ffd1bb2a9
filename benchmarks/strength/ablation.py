"""adaptive without one or several of its phases, and at two efforts, on images that no other benchmark uses."""

from dataclasses import replace
from pathlib import Path

import rsbench
from benchmarks.support import harness
from benchmarks.support.faults import FAULTS
from benchmarks.support.harness import Case
from rsbench.attacks.adaptive.schedule import SCHEDULES

CASES = (
    Case("mnist_wk17a", "linf", "0.13", 300),
    Case("mnist_adversarial", "linf", "0.3", 200),
    Case("cifar10_cnn_a_adv", "linf", "4/255", 500),
    Case("cifar10_adversarial_half_masked", "linf", "8/255", 200),
    Case("cifar10_cnn_a_adv", "l2", "0.5", 100),
    Case("mnist_rsnn", "linf", "0.16", 200),
    Case("cifar10_cnn_a_adv_random", "linf", "4/255", 100),
)
FIRST_IMAGE = 2000
PHASES = ("screening", "probe", "targeted", "restarts", "square")
LEFT_OUT = (*zip(PHASES), ("screening", "targeted"), ("targeted", "restarts"), ("probe", "square"), PHASES)


def schedules():
    standard = SCHEDULES["standard"]
    without = {f"without {' and '.join(some)}": replace(standard, **dict.fromkeys(some, 0)) for some in LEFT_OUT}
    return without | {effort: SCHEDULES[effort] for effort in ("quick", "standard")}


def load(flags, case):
    if case.network == "mnist_rsnn":
        return rsbench.load_model(flags.run, "rsnn"), *harness.load(flags, "mnist_wk17a", case.n, FIRST_IMAGE)[1:]
    module, x, y = harness.load(flags, case.network.removesuffix("_random"), case.n, FIRST_IMAGE)
    return FAULTS["input noise"].plant(module).eval() if case.network.endswith("_random") else module, x, y


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/mnist"), help="a run folder with an RS-NN for MNIST")
    flags, rows = parser.parse_args(), []
    for case in CASES:
        module, x, y = load(flags, case)
        for name, schedule in schedules().items():
            outcome = harness.cascade(module, x, y, case, 0, schedule, repair=False)
            found = {"survivors": int((~outcome.broken).sum()), "passes": outcome.judge.counter.passes}
            rows.append(case._asdict() | {"schedule": name} | found)
            print(*rows[-1].values(), flush=True)
    harness.report(flags, "ablation", rows)
