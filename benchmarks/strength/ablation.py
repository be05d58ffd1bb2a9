"""adaptive without each phase in turn, and at each effort, on images that no other benchmark uses."""

from dataclasses import replace

from benchmarks.support import harness
from benchmarks.support.harness import Case
from rsbench.attacks.adaptive.schedule import SCHEDULES

CASES = (
    Case("mnist_wk17a", "linf", "0.13", 300),
    Case("mnist_adversarial", "linf", "0.3", 200),
    Case("cifar10_cnn_a_adv", "linf", "4/255", 500),
    Case("cifar10_adversarial_half_masked", "linf", "8/255", 200),
)
FIRST_IMAGE = 2000
PHASES = ("screening", "probe", "targeted", "shrink", "restart", "square", "polish")


def schedules():
    standard = SCHEDULES["standard"]
    without = {f"without {phase}": replace(standard, **{phase: 0}) for phase in PHASES}
    return {"untargeted alone": replace(standard, **dict.fromkeys(PHASES, 0)), **without, **SCHEDULES}


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    for case in CASES:
        module, x, y = harness.load(flags, case.network, case.n, FIRST_IMAGE)
        for name, schedule in schedules().items():
            outcome = harness.cascade(module, x, y, case, 0, schedule, repair=False)
            found = {"survivors": int((~outcome.broken).sum()), "passes": outcome.judge.counter.passes}
            rows.append(case._asdict() | {"schedule": name} | found)
            print(*rows[-1].values(), flush=True)
    harness.report(flags, "ablation", rows)
