"""What each way of speeding up an input gradient pays on this machine."""

import copy
import time

import harness
import torch

from rsbench.attacks.tuning import tuned
from rsbench.models.foreign.examine import Reading, examine

NETWORKS = ("cifar10_plain", "mnist_adversarial")
REPEATS = 5


def seconds(function, x):
    point = x.clone().requires_grad_()
    started = time.perf_counter()
    torch.autograd.grad(function(point)[:, 0].sum(), point)
    return time.perf_counter() - started


def variants(model, x):
    plain, ours = copy.deepcopy(model).requires_grad_(False), tuned(model, x[:4])
    return {
        "as given": plain,
        "channels-last": copy.deepcopy(plain).to(memory_format=torch.channels_last),
        "channels-last and folded (used)": ours,
        "and bfloat16": torch.autocast("cpu", torch.bfloat16)(ours.forward),
        "and torch.compile": torch.compile(ours),
    }


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    for network in NETWORKS:
        module, x, _ = harness.load(flags, network, 128)
        times = {
            name: (seconds(function, x), min(seconds(function, x) for _ in range(REPEATS)))
            for name, function in variants(examine(module, Reading(), x[:4], 10).model, x).items()
        }
        rows += [
            {"network": network, "variant": name, "speed_up": round(times["as given"][1] / best, 2)}
            | {"first_call_seconds": round(first, 2)}
            for name, (first, best) in times.items()
        ]
    harness.report(flags, "tuning", rows)
