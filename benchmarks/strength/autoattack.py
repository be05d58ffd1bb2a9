"""adaptive beside AutoAttack on shallow published networks. A finished case is kept in --cache, so a run resumes."""

import json
from fractions import Fraction

from benchmarks.strength.real_networks import run_ours
from benchmarks.support import harness
from benchmarks.support.harness import Case

CASES = (
    Case("mnist_wk17a", "linf", "0.1", 500),
    Case("mnist_trades_smallcnn", "linf", "0.3", 50),
    Case("cifar10_cnn_a_adv", "linf", "2/255", 200),
)
SEEDS = (0, 1, 2)


def run_autoattack(module, x, y, case):
    """(survivors, passes)."""
    from pyautoattack import AutoAttack

    counted, norm = harness.Counted(module), {"linf": "Linf", "l2": "L2"}[case.norm]
    peer = AutoAttack(counted, norm=norm, eps=float(Fraction(case.eps)), version="standard", seed=0, device=x.device)
    points = peer.run_standard_evaluation(x, y)[0]
    return int(harness.survivors(module, x, y, points, case.norm, case.eps).sum()), counted.passes


def counts(module, x, y, case, seed):
    """(survivors at the largest ε, passes)."""
    left, passes, _, _ = run_ours(module, x, y, case, seed)
    return len(left), passes


def measure(flags, case):
    module, x, y = harness.load(flags, case.network, case.n)
    runs = {("autoattack", 0): (peer := run_autoattack(module, x, y, case))}
    runs |= {("adaptive", seed): counts(module, x, y, case, seed) for seed in SEEDS}
    runs["adaptive, 7-point grid", 0] = counts(module, x, y, case._replace(eps=f"0:{case.eps}"), 0)
    return [
        case._asdict()
        | {"attack": attack, "seed": seed, "survivors": left, "passes": passes}
        | {"fewer_passes": round(peer[1] / passes, 1)}
        for (attack, seed), (left, passes) in runs.items()
    ]


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    flags.cache.mkdir(parents=True, exist_ok=True)
    for case in CASES:
        kept = flags.cache / f"shallow-{case.network}-{case.norm}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure(flags, case)))
        rows += json.loads(kept.read_text())
    harness.report(flags, "autoattack", rows)
