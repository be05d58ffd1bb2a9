"""adaptive beside AutoAttack: survivors, passes and time. A finished case is kept in --cache, so a run resumes."""

import json
import time
from fractions import Fraction

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter

import rsbench
from benchmarks.support import harness, networks
from benchmarks.support.harness import Case
from rsbench.core.grid import parse_grid
from rsbench.report.figures import canvas, rendered
from rsbench.report.tables import NORM_NAMES

CASES = (
    Case("mnist_wk17a", "linf", "0.1", 500),
    Case("mnist_trades_smallcnn", "linf", "0.3", 50),
    Case("cifar10_cnn_a_adv", "linf", "2/255", 200),
    Case("mnist_wk17a", "l2", "1.32", 100),
    Case("mnist_trades_smallcnn", "l2", "1.657", 50),
    Case("cifar10_cnn_a_adv", "l2", "0.407", 100),
    Case("cifar100_plain", "linf", "2/255", 100),
    Case("cifar10_residual", "linf", "2/255", 100),
    Case("mnist_adversarial", "linf", "0.3", 100),
)
SEEDS = (0, 1, 2)


def run_autoattack(module, x, y, case):
    """(survivors [n], passes, seconds, curve)."""
    from pyautoattack import AutoAttack

    counted = harness.Counted(module)
    norm = {"linf": "Linf", "l2": "L2"}[case.norm]
    peer = AutoAttack(counted, norm=norm, eps=float(Fraction(case.eps)), version="standard", seed=0, device=x.device)
    curve = [(len(x), int((module(x).argmax(1) == y).sum()))]

    def recorded(perturb):
        def run(images, labels):
            points = perturb(images, labels)
            curve.append((counted.passes, curve[-1][1] - int((module(points).argmax(1) != labels).sum())))
            return points

        return run

    for part in (peer.apgd, peer.apgd_targeted, peer.fab, peer.square):
        part.perturb = recorded(part.perturb)
    started = time.perf_counter()
    points = peer.run_standard_evaluation(x, y)[0]
    seconds = time.perf_counter() - started
    curve.append((counted.passes, curve[-1][1]))
    standing = harness.survivors(module, x, y, points, case.norm, case.eps).cpu().numpy()
    return standing, counted.passes, seconds, curve


def run_ours(module, x, y, case, eps, seed):
    """(survivors [n] at the largest ε, passes, seconds), for the whole call: clean passes and tables too."""
    started = time.perf_counter()
    results = rsbench.evaluate(module, x, y, eps, norm=case.norm, attack="adaptive", seeds=seed)
    seconds = time.perf_counter() - started
    standing = results.samples.query("attack == 'adaptive'")["broken_at"].isna().to_numpy()
    return standing, len(x) + int(results.cost[["forwards", "backwards"]].sum(axis=None)), seconds


def measure(flags, case):
    module, x, y = harness.load(flags, case.network, case.n)
    proved = None
    if flags.proofs and case == CASES[0]:
        proved = (pd.read_csv(flags.proofs).sort_values("test_index")["verdict"] == "robust").to_numpy()[: case.n]
    *peer, peer_curve = run_autoattack(module, x, y, case)
    runs = {("autoattack", 0): peer}
    run_ours(module, x[:8], y[:8], case, case.eps, 0)  # which imports what the timed runs need
    runs |= {("adaptive", seed): run_ours(module, x, y, case, case.eps, seed) for seed in SEEDS}
    if case.norm == "linf" and case.network not in networks.RECIPES:
        grid = f"0:{case.eps}"
        runs["adaptive, 7-point grid", 0] = run_ours(module, x, y, case, grid, 0)
        runs |= {(f"adaptive at {eps}", 0): run_ours(module, x, y, case, str(eps), 0) for eps in parse_grid(grid)[1:-1]}
    rows = [
        case._asdict()
        | {"attack": attack, "seed": seed, "survivors": int(standing.sum()), "passes": passes}
        | {"seconds": round(seconds, 2), "fewer_passes": round(peer[1] / passes, 1)}
        | {"less_time": round(peer[2] / seconds, 1), "only_autoattack_broke": int((standing & ~peer[0]).sum())}
        | {"proved_but_broken": "" if proved is None else int((proved & ~standing).sum())}
        for (attack, seed), (standing, passes, seconds) in runs.items()
    ]
    outcome = harness.cascade(module, x, y, case, SEEDS[0])
    spent = [0, *sorted(outcome.judge.found_at[outcome.broken[:, 0]].tolist())]
    curve = [(len(x) + passes, len(outcome.broken) - count) for count, passes in enumerate(spent)]
    curve.append((len(x) + outcome.judge.counter.passes, curve[-1][1]))
    return {"rows": rows, "curves": {"AutoAttack": peer_curve, "adaptive": curve}}


def figure(measured):
    with canvas(10.5, 10) as sheet:
        axes = sheet.subplots(3, 3).flatten()
        for axis, (case, found) in zip(axes, measured.items(), strict=False):
            for name, curve in found["curves"].items():
                passes, left = np.array(curve).T
                label = f"{name}: {left[-1]} after {passes[-1]:,}"
                axis.step(passes, left, where="post", marker="o", markevery=[-1], label=label)
            title = f"{case.network}\n{NORM_NAMES[case.norm]} ε = {case.eps}, {case.n} images"
            axis.set(xscale="log", xlabel="passes", ylabel="survivors", title=title)
            axis.xaxis.set_major_formatter(EngFormatter(sep=""))
            axis.set_ylim(top=left[0] + 0.3 * (left[0] - left[-1]))
            axis.yaxis.get_major_locator().set_params(integer=True)
            axis.legend(loc="upper right", fontsize=8)
        for axis in axes[len(measured) :]:
            axis.remove()
        sheet.suptitle("Survivors against passes, seed 0. AutoAttack is counted after each batch of each of its parts.")
        return rendered(sheet)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--proofs", help="a CSV of test_index,verdict for mnist_wk17a")
    flags, measured = parser.parse_args(), {}
    flags.cache.mkdir(parents=True, exist_ok=True)
    for case in CASES:
        kept = flags.cache / f"autoattack-{case.network}-{case.norm}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure(flags, case)))
        measured[case] = json.loads(kept.read_text())
        table = pd.DataFrame(row for found in measured.values() for row in found["rows"]).astype(object)
        table.loc[table["attack"].str.contains(" at "), "fewer_passes":] = ""  # AutoAttack ran at another ε
        harness.report(flags, "autoattack", table)
        (flags.out / "autoattack.png").write_bytes(figure(measured))
