"""Follows one RS-NN through long training: how many test images saturate, and what each attack then reports."""

import copy
import math
from pathlib import Path

import harness
import pandas as pd
import torch

import rsbench
from rsbench.config.request import Request
from rsbench.data.dataset import as_pixels
from rsbench.models.competitor import Role
from rsbench.report.figures import canvas, rendered
from rsbench.stages.context import Context

ATTACKS = ("pgd-published", "pgd-own", "adaptive")
STYLES = {
    "clean": {"color": "grey"},
    "pgd-published": {"color": "C0", "marker": "o", "markersize": 7},
    "pgd-own": {"color": "C1", "marker": "s", "markersize": 3},
    "worst-case": {"color": "black", "linewidth": 2.2},
}
LOOKS = 14


def measure(model, x, y, eps):
    moving = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model.loss(model(moving), y).sum(), moving)
    right, flat = model.predict(x).classes == y, ~gradient.flatten(1).any(1)
    accuracy = rsbench.evaluate(model, x, y, eps=eps, attack=ATTACKS).accuracy
    attacked = accuracy[accuracy["eps"] == accuracy["eps"].max()].set_index("attack")["accuracy"]
    return {"clean": int(right.sum()) / len(y), "saturated": int((right & flat).sum()) / len(y), **attacked}


def figure(table, title):
    with canvas(6.5, 3.6) as page:
        axis = page.subplots()
        saturated = "saturated: right, and the loss has no gradient"
        axis.fill_between(table["epoch"], 100 * table["saturated"], color="C2", alpha=0.3, linewidth=0, label=saturated)
        for column, style in STYLES.items():
            axis.plot(table["epoch"], 100 * table[column], label=column, **style)
        axis.set(xlabel="epoch", ylabel="% of test images", title=title)
        axis.grid(alpha=0.25)
        page.legend(loc="outside lower center", ncols=3)
        return rendered(page)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--config", type=Path, default=Path("results/cifar10/saturation.toml"))
    parser.set_defaults(out=Path("results/cifar10"))
    flags = parser.parse_args()
    name = flags.config.stem
    given = {"data": flags.cifar10, "data_root": str(flags.data_root)}
    context = Context("train", Request(given, flags.cache / name, flags.config, forget=True))
    settings, cache = context.settings, context.checkpoints
    test, model = cache.dataset.test[: settings.limit], cache.untrained(Role("rsnn", "rsnn"), 0)
    x, y = as_pixels(test.images(), cache.device), test.labels.to(cache.device)
    looks = {math.ceil(settings.epochs * (look / LOOKS) ** 2) for look in range(1, LOOKS + 1)}
    rows = []
    for epoch, _ in enumerate(cache.trainer(model, cache.train, 0).epochs("Training rsnn"), start=1):
        if epoch in looks:
            frozen = copy.deepcopy(model).requires_grad_(False)
            rows.append({"epoch": epoch, "n": len(y), **measure(frozen, x, y, settings.eps)})
            print(rows[-1], flush=True)
    harness.report(flags, name, rows)
    title = f"RS-NN ({settings.backbone}) on {len(cache.train):,} CIFAR-10 images, L∞ ε = {settings.eps}"
    (flags.out / f"{name}.png").write_bytes(figure(pd.DataFrame(rows), title))
