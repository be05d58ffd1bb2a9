"""Training a regressor. It sees no test row: the last tenth of the training rows chooses which weights are kept."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.data.dataset import VALIDATION_SHARE
from rsbench.regression.competitors import Regressor

DEFAULT_STEPS = 3000
_CHECKS = 100


@dataclass(frozen=True)
class RegressionRecipe:
    epochs: int | None
    batch_size: int
    learning_rate: float

    def steps(self, n: int) -> int:
        return self.epochs * math.ceil(n / self.batch_size) if self.epochs else DEFAULT_STEPS


def fit(model: Regressor, x: Tensor, targets: Tensor, recipe: RegressionRecipe) -> float:
    """Adam with a cosine schedule, on shuffled rows. Gives the held-out NLL. It draws from the global generators."""
    std, mean = torch.std_mean(x, dim=0)
    model.mean.copy_(mean)
    model.std.copy_(std)
    n = len(x) - math.ceil(VALIDATION_SHARE * len(x))
    optimiser = torch.optim.Adam(model.parameters(), recipe.learning_rate, fused=True)
    steps, best, kept, batches = recipe.steps(n), math.inf, None, list[Tensor]()
    for step in range(steps):
        batches = batches or [*torch.randperm(n).to(x.device).tensor_split(math.ceil(n / recipe.batch_size))]
        rows = batches.pop()
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.zero_grad()
        model.training_loss(x[rows], targets[rows]).backward()
        optimiser.step()
        if (steps - 1 - step) % math.ceil(steps / _CHECKS) == 0:
            with torch.no_grad():
                held_out = float(model.predictive(model.eval()(x[n:])).nll(targets[n:]).mean())
            if held_out < best:
                best, kept = held_out, copy.deepcopy(model.state_dict())
            model.train()
    if kept is None:
        raise InputError("The training diverged. Lower --learning-rate.")
    model.load_state_dict(kept)
    model.eval().requires_grad_(False)
    return best
