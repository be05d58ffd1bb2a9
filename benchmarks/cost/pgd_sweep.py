"""A PGD-10 sweep over 0:0.05 on 500 CIFAR-10 images and an undefended CNN, beside torchattacks and ART."""

import time

import torch

import rsbench
from benchmarks.support import harness
from rsbench.attacks.libraries.art import import_art
from rsbench.core.grid import parse_grid
from rsbench.core.seeds import seeded

GRID, STEPS, IMAGES = "0:0.05", 10, 500
BATCH_SIZES = (32, 64, 128, 256)


def by_torchattacks(module, x, y, eps, batch):
    import torchattacks

    attack = torchattacks.PGD(module, eps, 2.5 * eps / STEPS, STEPS, random_start=True)
    return torch.cat([attack(*part) for part in zip(x.split(batch), y.split(batch), strict=True)])


def by_art(module, x, y, eps, batch):
    art = import_art()
    estimator = art.estimators.classification.PyTorchClassifier(
        module, torch.nn.CrossEntropyLoss(), tuple(x.shape[1:]), 10, clip_values=(0, 1), device_type="cpu"
    )
    settings = {"max_iter": STEPS, "num_random_init": 1, "batch_size": batch, "verbose": False}
    attack = art.attacks.evasion.ProjectedGradientDescent(estimator, eps=eps, eps_step=2.5 * eps / STEPS, **settings)
    return torch.from_numpy(attack.generate(x.numpy(), y=y.numpy()))


def timed(work, *arguments, **keywords):
    started = time.perf_counter()
    with seeded(0):
        result = work(*arguments, **keywords)
    return result, time.perf_counter() - started


def sweep(peer, module, x, y, batch):
    points = ((eps, peer(module, x, y, float(eps), batch) if eps else x) for eps in parse_grid(GRID))
    return [int(harness.survivors(module, x, y, found, "linf", eps).sum()) for eps, found in points]


def row(name, batch, correct, seconds):
    by_eps = {f"correct_{float(eps):g}": count for eps, count in zip(parse_grid(GRID), correct, strict=True)}
    return {"tool": name, "batch_size": batch, "seconds": round(seconds, 2), **by_eps}


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    module, x, y = harness.load(flags, "cifar10_plain", IMAGES)
    for name, peer in (("torchattacks", by_torchattacks), ("art", by_art)):
        # Each peer gets its fastest batch size, which also warms it up. rsbench keeps its default.
        batch = min(BATCH_SIZES, key=lambda size, peer=peer: timed(peer, module, x[:256], y[:256], 0.01, size)[1])
        rows.append(row(name, batch, *timed(sweep, peer, module, x, y, batch)))
    rsbench.evaluate(module, x[:32], y[:32], GRID, attack="pgd")
    results, seconds = timed(rsbench.evaluate, module, x, y, GRID, attack="pgd", steps=STEPS)
    rows.append(row("rsbench", "default", results.accuracy.query("attack == 'pgd'")["correct"], seconds))
    fastest_peer = min(found["seconds"] for found in rows[:-1])
    harness.report(
        flags, "pgd_sweep", [found | {"speed_up": round(fastest_peer / found["seconds"], 1)} for found in rows]
    )
