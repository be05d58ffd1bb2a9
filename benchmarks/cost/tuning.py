"""What each way of speeding up the model pays on this machine: for one input gradient, and for a whole attack."""

import copy
import time

import torch

from benchmarks.support import harness
from benchmarks.support.harness import Case
from rsbench.attacks.fuse import fused
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec

CASES = (Case("cifar10_plain", "linf", "1/255", 100), Case("mnist_adversarial", "linf", "0.3", 100))
BATCH, ROUNDS = 100, 10


def with_forward(model, forward):
    other = copy.copy(model)
    other.forward = forward
    return other


def variants(model, x):
    plain, ours = copy.deepcopy(model).requires_grad_(False), fused(model, x[:4])

    def rounded(*inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.is_grad_enabled()):
            return ours(*inputs)

    return {
        "as given": plain,
        "channels-last": copy.deepcopy(plain).to(memory_format=torch.channels_last),
        "channels-last and folded (used)": ours,
        "and bfloat16 gradients": with_forward(ours, rounded),
        "and torch.compile": with_forward(ours, torch.compile(ours.forward)),
    }


def gradient_seconds(model, x):
    point = x[:BATCH].clone().requires_grad_()
    started = time.perf_counter()
    torch.autograd.grad(model(point)[:, 0].sum(), point)
    return time.perf_counter() - started


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    for case in CASES:
        module, x, y = harness.load(flags, case.network, case.n)
        models = variants(examine(module, ModelSpec(), x[:4], 10).model, x)
        times = torch.tensor([[gradient_seconds(model, x) for model in models.values()] for _ in range(ROUNDS)])
        typical = times.median(0).values
        for (name, model), speed_up in zip(models.items(), (typical[0] / typical).tolist(), strict=True):
            outcome = harness.cascade(module, x, y, case, 0, proposer=model, repair=False)
            rows.append(
                case._asdict()
                | {"variant": name, "gradient_speed_up": round(speed_up, 2)}
                | {"survivors": int((~outcome.broken).sum()), "adaptive_seconds": round(outcome.seconds, 1)}
            )
    harness.report(flags, "tuning", rows)
