"""adaptive in L2, L1 and L0 beside the best minimum-norm attacks and AutoAttack, and patches beside PGD at every place.

Each finished part is kept in --cache, so a run resumes.
"""

import json
from functools import partial

import numpy as np
import torch
from adv_lib import attacks
from pyautoattack import AutoAttack
from torch.nn import functional as F

import rsbench
from benchmarks.support import harness
from rsbench.threats import NORMS

NETWORKS, COMPARED = ("mnist_wk17a", "cifar10_cnn_a_adv", "mnist_trades_smallcnn"), ("l2", "l1", "l0")
STEPS, PATCH_STEPS = 300, 10
PEERS = {
    "pdpgd-l1": partial(attacks.pdpgd, norm=1, num_steps=STEPS),
    "pdpgd-l2": partial(attacks.pdpgd, norm=2, num_steps=STEPS),
    "sigma-zero": partial(attacks.sigma_zero, num_steps=STEPS),
    "ddn": partial(attacks.ddn, steps=STEPS, levels=None),
    **{f"fmn-l{order}": partial(attacks.fmn, norm=order, steps=STEPS) for order in (0, 1, 2)},
}
PATCHES = {"mnist_wk17a": (2, 50), "cifar10_cnn_a_adv": (3, 50), "mnist_trades_smallcnn": (4, 15)}
"""(side, images)."""


def kept(flags, name, make):
    if not (file := flags.cache / f"threats-{name}.json").exists():
        file.write_text(json.dumps(make()))
    return json.loads(file.read_text())


def peer_sizes(peer, module, x, y):
    """Of its example of each image in every norm: 0 if it is wrong when clean, infinite after a failure."""
    right = module(x).argmax(1) == y
    points = x.index_put((right,), PEERS[peer](module, x[right], y[right]).detach())
    failed = module(points).argmax(1) == y
    return {
        norm: NORMS[norm].distance(points.double() - x).masked_fill(failed, torch.inf).tolist() for norm in COMPARED
    }


def ours(module, x, y, norm, grid):
    """Each run starts from nothing, so no example of another norm helps it."""
    results = rsbench.evaluate(module, x, y, grid, norm=norm, attack="adaptive")
    broken_at = results.samples.query("attack == 'adaptive'")["broken_at"].fillna(np.inf)
    return {
        "broken_at": broken_at.tolist(),
        "passes": len(x) + int(results.cost[["forwards", "backwards"]].sum(axis=None)),
    }


def autoattack(module, x, y, norm, eps):
    counted = harness.Counted(module)
    points = AutoAttack(counted, norm=norm.upper(), eps=eps, version="standard", seed=0).run_standard_evaluation(x, y)[
        0
    ]
    return {"left": harness.survivors(module, x, y, points, norm, str(eps)).tolist(), "passes": counted.passes}


def pgd_everywhere(module, x, y, side):
    """Whether each image survives PGD on the cross-entropy at every place, from random content."""
    torch.manual_seed(0)
    height, width = x.shape[2:]
    masks = torch.zeros(height - side + 1, width - side + 1, 1, height, width, dtype=torch.bool)
    for top, left in np.ndindex(masks.shape[:2]):
        masks[top, left, :, top : top + side, left : left + side] = True

    def survives(image, label, masks):
        points = torch.rand(len(masks), *image.shape).where(masks, image)
        for _ in range(PATCH_STEPS):
            logits = module(points.requires_grad_())
            if (logits.argmax(1) != label).any():
                return False
            (gradient,) = torch.autograd.grad(
                F.cross_entropy(logits, label.expand(len(masks)), reduction="sum"), points
            )
            points = (points.detach() + 2.5 / PATCH_STEPS * gradient.sign()).clamp(0, 1).where(masks, image)
        return bool((module(points).argmax(1) == label).all())

    right, parts = module(x).argmax(1) == y, masks.flatten(0, 1).split(128)
    return [bool(right[k]) and all(survives(x[k], y[k], part) for part in parts) for k in range(len(x))]


def by_quartile(flags, network, module, x, y):
    found = {peer: kept(flags, f"{network}-{peer}", partial(peer_sizes, peer, module, x, y)) for peer in PEERS}
    for norm in COMPARED:
        sizes = np.array([found[peer][norm] for peer in PEERS])
        best = sizes.min(0)
        grid = np.quantile(best[best > 0], (0.25, 0.5, 0.75), method="lower").round(3).tolist()
        run = kept(flags, f"{network}-adaptive-{norm}", partial(ours, module, x, y, norm, grid))
        for quartile, eps in enumerate(grid, start=1):
            left, standing = (sizes > eps).sum(1), np.array(run["broken_at"]) > eps
            row = {"network": network, "norm": norm, "quartile": quartile, "eps": eps, "n": len(x)}
            row |= {"best_peer": [*PEERS][left.argmin()], "its_survivors": left.min(), "all_peers": (best > eps).sum()}
            yield row | {
                "adaptive": standing.sum(),
                "broken_of_first_50": (~standing[:50]).sum(),
                "passes": run["passes"],
            }


def at_the_median(flags, module, x, y, row):
    network, norm, eps = row["network"], row["norm"], row["eps"]
    run = kept(flags, f"{network}-adaptive-{norm}-median", partial(ours, module, x, y, norm, eps))
    peer = kept(flags, f"{network}-autoattack-{norm}", partial(autoattack, module, x, y, norm, eps))
    left, theirs = np.array(run["broken_at"]) > eps, np.array(peer["left"])
    row = {name: row[name] for name in ("network", "norm", "eps", "n")}
    row |= {"adaptive": left.sum(), "autoattack": theirs.sum()}
    return row | {"passes": run["passes"], "autoattack_passes": peer["passes"]}


def patches(flags, network, module, x, y):
    side, n = PATCHES[network]
    peer = np.array(kept(flags, f"{network}-pgd-everywhere", partial(pgd_everywhere, module, x[:n], y[:n], side)))
    run = kept(flags, f"{network}-adaptive-patch", partial(ours, module, x[:n], y[:n], "patch", side))
    left = np.array(run["broken_at"]) > side
    row = {"network": network, "side": side, "n": n, "pgd_everywhere": peer.sum(), "adaptive": left.sum()}
    return row | {"passes": run["passes"]}


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--skip", nargs="+", choices=("autoattack", "patches"), default=())
    flags, tables = parser.parse_args(), {"threats": [], "threats_autoattack": [], "threats_patches": []}
    flags.cache.mkdir(parents=True, exist_ok=True)
    for network in flags.networks:
        module, x, y = harness.load(flags, network, 100)
        case = module.requires_grad_(False), x, y
        tables["threats"] += (rows := [*by_quartile(flags, network, *case)])
        medians = [
            row for row in rows if row["quartile"] == 2 and row["norm"] == "l1" and "autoattack" not in flags.skip
        ]
        tables["threats_autoattack"] += [at_the_median(flags, *case, row) for row in medians]
        tables["threats_patches"] += [patches(flags, network, *case)] if "patches" not in flags.skip else []
    for name, rows in tables.items():
        harness.report(flags, name, rows)
