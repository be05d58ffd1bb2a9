"""The optimisers of the training loop. Between them, those of one name hold each parameter once."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rsbench.core.choices import OptimiserName
from rsbench.core.errors import InputError

_SGD_MOMENTUM = 0.9
_MUON_MOMENTUM = 0.7
_MUON_GAIN = 5  # its step, as a share of a layer's norm, over Adam's rate
_QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan et al. (2024)
_ITERATIONS = 4


def build_optimisers(name: OptimiserName, model: nn.Module, rate: float, weight_decay: float) -> list[Optimizer]:
    if name == "sgd":
        return [torch.optim.SGD(model.parameters(), rate, momentum=_SGD_MOMENTUM, weight_decay=weight_decay)]
    filters = _filters(model) if name == "muon" else []
    others = [weights for weights in model.parameters() if not any(weights is taken for taken in filters)]
    adam = torch.optim.AdamW(others, rate, eps=1e-7, weight_decay=weight_decay, fused=True)
    return [adam, Muon(filters, rate)] if filters else [adam]


def _filters(model: nn.Module) -> list[Tensor]:
    """Those that start at zero are left to Adam: at a fixed norm they could never move."""
    filters: list[Tensor] = [
        m.weight for m in model.modules() if isinstance(m, nn.Conv2d) and m.weight.requires_grad and m.weight.any()
    ]
    if not filters:
        raise InputError(
            "--optimiser muon trains convolutions, and this backbone has none that learn. Use adam or sgd."
        )
    return filters


class Muon(Optimizer):
    """Orthogonalised Nesterov momentum for convolutions, each of which keeps its norm.

    torch's own Muon takes only matrices and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, filters: list[Tensor], rate: float) -> None:
        super().__init__(filters, {"lr": rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weights in group["params"]:
            if weights.grad is None:
                continue
            momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights))
            momentum.mul_(_MUON_MOMENTUM).add_(weights.grad)
            direction = orthogonalised(weights.grad.add(momentum, alpha=_MUON_MOMENTUM).flatten(1))
            norm = weights.norm()
            weights -= direction.reshape(weights.shape) * (norm * _MUON_GAIN * group["lr"] / math.sqrt(len(weights)))
            weights *= norm / weights.norm()


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with the singular values brought near 1 by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
