"""``adaptive`` beside SEA (Croce et al. 2023), on the U-Nets of a run folder.

    python -m benchmarks.strength.segmentation runs/camvid --data camvid.npz

SEA is written here from the paper: APGD on masked cross-entropy, on its class-balanced form and on the Jensen-Shannon
divergence. Each has 300 steps, in balls of 2ε, 1.5ε and ε for 30%, 30% and 40% of them. Each image takes its worst.
"""

import time

import numpy as np
import torch
from torch.nn import functional as F

import rsbench
from benchmarks.support import harness
from rsbench.attacks.fuse import fused
from rsbench.core.grid import parse_eps

STEPS, BATCH = 300, 5


def masked(log_probs, truth, weights):
    return F.nll_loss(log_probs, truth, reduction="none") * (log_probs.argmax(1) == truth)


def balanced(log_probs, truth, weights):
    return masked(log_probs, truth, weights) * weights[truth]


def jensen_shannon(log_probs, truth, weights):
    """From the one-hot truth, which depends only on the true class's probability."""
    log_p = log_probs.gather(1, truth[:, None])[:, 0]
    return (log_p.exp() * log_p - (1 + log_p.exp()) * log_p.exp().log1p()) / 2


def apgd(measure, x, start, eps, steps):
    """(the point with the fewest right pixels, their count). The step halves where progress stalls."""

    def project(points):
        return points.clamp(x - eps, x + eps).clamp(0, 1)

    def each(values):
        return values.view(-1, 1, 1, 1)

    point = previous = project(start)
    loss, right, gradient = measure(point)
    top, worst = [point, loss, gradient], [point, right]
    size, interval = torch.full_like(loss, 2 * eps), max(1, int(0.22 * steps))
    rises, since, top_before, was_halved = torch.zeros_like(loss), 0, loss, torch.ones_like(loss).bool()
    for step in range(steps - 1):
        share, ahead = 0.75 if step else 1.0, project(point + each(size) * gradient.sign())
        point, previous = project(point + share * (ahead - point) + (1 - share) * (point - previous)), point
        earlier, (loss, right, gradient) = loss, measure(point)
        worst = [torch.where(each(right < worst[1]), point, worst[0]), right.minimum(worst[1])]
        wins = each(loss > top[1])
        top = [torch.where(wins, point, top[0]), loss.maximum(top[1]), torch.where(wins, gradient, top[2])]
        rises, since = rises + (loss > earlier), since + 1
        if since == interval:
            was_halved = (rises <= 0.75 * interval) | (~was_halved & (top[1] <= top_before))
            size = size.where(~was_halved, size / 2)
            point, gradient = top[0].where(each(was_halved), point), top[2].where(each(was_halved), gradient)
            rises, since, top_before = 0 * rises, 0, top[1]
            interval = max(interval - max(1, int(0.03 * steps)), 1, int(0.06 * steps))
    return worst


def sea(model, x, masks, eps, weights):
    """[3, n]: the right pixels that each loss leaves."""
    scored, truth, found = masks.flatten(1) != 255, masks.flatten().long().clamp_max(len(weights) - 1), []
    for loss in (masked, balanced, jensen_shannon):

        def measure(points, loss=loss):
            points = points.clone().requires_grad_()
            log_probs = model.class_scores(model(points)).log_softmax(1)
            values = (loss(log_probs, truth, weights).view(scored.shape) * scored).sum(1)
            right = ((log_probs.argmax(1) == truth).view(scored.shape) & scored).sum(1)
            return values.detach(), right, torch.autograd.grad(values.sum(), points)[0]

        point = x + 2 * eps * (2 * torch.rand_like(x) - 1)
        for radius, share in ((2, 0.3), (1.5, 0.3), (1, 0.4)):
            point, right = apgd(measure, x, point, radius * eps, int(share * STEPS))
        found.append(right)
    return torch.stack(found)


def main():
    flags = harness.parser(__doc__)
    flags.add_argument("run")
    flags.add_argument("--data", required=True)
    flags.add_argument("--cases", nargs="+", default=["cnn=2/255", "edl+fast=8/255"])
    flags.add_argument("--first", type=int, default=0)
    flags.add_argument("--count", type=int, default=30)
    flags, rows = flags.parse_args(), []
    data, part = np.load(flags.data), slice(flags.first, flags.first + flags.count)
    x, masks = torch.tensor(data["x_test"][part]).movedim(-1, 1) / 255, torch.tensor(data["y_test"][part])
    weights = 1 / torch.tensor(np.bincount(data["y_train"].ravel())[: len(data["class_names"])]).float()
    torch.manual_seed(0)
    for name, _, eps in (case.partition("=") for case in flags.cases):
        model, started = rsbench.load_model(flags.run, name), time.process_time()
        ours = rsbench.evaluate(model, x, masks, eps, attack="pgd,adaptive")
        accuracy, cost = ours.accuracy.groupby("attack")["accuracy"], ours.cost.set_index("attack").loc["adaptive"]
        row = {"model": name, "eps": eps, "n": len(x), "clean": accuracy.first()["pgd"]}
        row |= {"pgd": accuracy.last()["pgd"], "adaptive": accuracy.last()["adaptive"]}
        row |= {"adaptive_passes": (cost["forwards"] + cost["backwards"]) / len(x)}
        row["seconds"], started, fast = round(time.process_time() - started), time.process_time(), fused(model, x[:2])
        parts = zip(x.split(BATCH), masks.split(BATCH), strict=True)
        right = torch.cat([sea(fast, *one, float(parse_eps(eps)), weights / weights.mean()) for one in parts], 1)
        row |= {"sea": float(right.amin(0).sum() / (masks != 255).sum()), "sea_passes": 6 * STEPS}
        rows.append(row | {"sea_seconds": round(time.process_time() - started)})
        print(rows[-1], flush=True)
        harness.write(flags, "segmentation", rows)


if __name__ == "__main__":
    main()
