"""Trains a robust ResNet-18 briefly, and times attacks, precisions and every competitor's training on one device.

On a CPU it is scaled down to a check that everything runs. A peer that is not installed is left out.
"""

import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import rsbench
from benchmarks.strength import autoattack
from benchmarks.support import harness
from benchmarks.support.harness import Case
from rsbench.attacks.fuse import fused
from rsbench.core.compute import full_precision, resolve_device
from rsbench.data.dataset import as_pixels
from rsbench.training.registry import COMPETITORS

EPS = "8/255"
PACKED = {"train": 10_000, "test": 1_000}


class Sizes(NamedTuple):
    backbone: str
    robust_images: int
    """That the robust network is trained on, over all epochs."""
    attacked: int
    competitor_images: int
    batches: tuple[int, ...]
    competitors: tuple[str, ...] = tuple(COMPETITORS)


FULL = Sizes("resnet18", 250_000, 500, 2_560, (128, 512, 2048))
SMALL = Sizes("strided-cnn", 10_000, 20, 256, (128,))


def timed(device, work, /, *arguments, **keywords):
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return result, round(time.perf_counter() - started, 3)


def robust_network(settings, data, sizes, device):
    """(the network, its row)."""
    count = min(len(data.train), sizes.robust_images)
    own = {"epochs": round(sizes.robust_images / count), "train_limit": count, "options": {"cnn-adv": {"steps": 2}}}
    with tempfile.TemporaryDirectory() as out:
        seconds = timed(device, rsbench.train, model="cnn-adv", out=out, **settings, **own)[1]
        model = rsbench.load_model(out, "cnn-adv", device=device.type)
    return model, {"job": "robust training", "tool": "rsbench", "images": sizes.robust_images, "seconds": seconds}


def one_eps(module, x, y):
    case = Case("", "linf", EPS, len(x))
    autoattack.counts(module, x[:8], y[:8], case, 0)
    runs = {"rsbench": timed(x.device, autoattack.counts, module, x, y, case, 0)}
    if find_spec("pyautoattack"):
        runs["AutoAttack"] = timed(x.device, autoattack.run_autoattack, module, x, y, case)
    for tool, ((left, passes), seconds) in runs.items():
        found = {"seconds": round(seconds, 3), "passes": passes, "survivors": left}
        yield {"job": f"L∞ {EPS}", "tool": tool, "images": len(x)} | found


def sweep(module, x, y, batches):
    from benchmarks.cost import pgd_sweep

    about = {"job": f"PGD over {pgd_sweep.GRID}", "images": len(x)}
    results, seconds = timed(x.device, rsbench.evaluate, module, x, y, pgd_sweep.GRID, attack="pgd")
    left = results.accuracy.query("attack == 'pgd'")["correct"].iloc[-1]
    yield about | {"tool": "rsbench", "seconds": seconds, "survivors": left}
    for batch in batches[:2] if find_spec("torchattacks") else ():
        correct, seconds = timed(x.device, pgd_sweep.sweep, pgd_sweep.by_torchattacks, module, x, y, batch)
        yield about | {"tool": f"torchattacks, batches of {batch}", "seconds": seconds, "survivors": correct[-1]}


def precisions(model, x, batches):
    """Ten input gradients of the copy that attacks query, and how many of their signs are those of float32."""
    proposer = fused(model, x[:4])

    def signs(points, precision, repeats):
        with full_precision(x.device), torch.autocast(x.device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            if precision == "TF32":
                torch.backends.cudnn.allow_tf32 = True
                torch.set_float32_matmul_precision("high")
            return [torch.autograd.grad(proposer(points)[:, 0].sum(), points)[0] for _ in range(repeats)][-1].sign()

    for batch in batches:
        points = x[torch.arange(batch, device=x.device) % len(x)].requires_grad_()
        exact = signs(points, "float32", 1)
        for precision in ("float32", "TF32", "bfloat16"):
            same = round(float((signs(points, precision, 1) == exact).float().mean()), 4)
            found = {"seconds": timed(x.device, signs, points, precision, 10)[1], "same_signs": same}
            yield {"job": "10 gradients", "tool": precision, "images": batch} | found


def competitors(settings, sizes, device):
    """One epoch each, as a whole command: a competitor's time includes the networks that it starts from."""
    own = {"epochs": 1, "train_limit": sizes.competitor_images, "method": "confusion"}
    for name in sizes.competitors:
        with tempfile.TemporaryDirectory() as out:
            np.savez(outliers := Path(out, "noise.npz"), x=torch.randint(256, (256, 32, 32, 3)).byte())
            seconds = timed(
                device, rsbench.train, model=name, out=Path(out, "run"), outliers=outliers, **settings, **own
            )[1]
        yield {"job": "training", "tool": name, "images": sizes.competitor_images, "seconds": seconds}


def measure(flags, device, sizes):
    data = harness.dataset(flags, "cifar10")
    settings = {"data": flags.cifar10, "data_root": flags.data_root, "device": device.type, "workers": 1}
    settings |= {"backbone": sizes.backbone, "train_batch_size": 256, "limit": sizes.attacked}
    model, row = robust_network(settings, data, sizes, device)
    test, module = data.test[: sizes.attacked], torch.nn.Sequential(model).eval()  # as a user's own
    x, y = as_pixels(test.images(), device), test.labels.to(device)
    yield row
    yield from one_eps(module, x, y)
    yield from sweep(module, x, y, sizes.batches)
    yield from precisions(model, x, sizes.batches)
    yield from competitors(settings, sizes, device)


def pack(flags):
    data, arrays = harness.dataset(flags, "cifar10"), {}
    for name, count in PACKED.items():
        split = getattr(data, name)[:count]
        arrays |= {f"x_{name}": split.images().permute(0, 2, 3, 1), f"y_{name}": split.labels}
    np.savez_compressed(flags.pack, **arrays)


def run(flags, sizes=None):
    device, rows = resolve_device(flags.device), []
    sizes = sizes or (FULL if device.type == "cuda" else SMALL)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    for row in measure(flags, device, sizes):  # a run that is stopped keeps its rows
        rows.append({"device": card, "backbone": sizes.backbone} | row)
        harness.write(flags, f"device_{device.type}", rows)
        print(*row.values(), sep="\t", flush=True)


parser = harness.parser(__doc__)
parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda", "mps"))
parser.add_argument("--pack", type=Path, help="only write a part of CIFAR-10 to this .npz, for a machine offline")

if __name__ == "__main__":
    given = parser.parse_args()
    pack(given) if given.pack else run(given)
