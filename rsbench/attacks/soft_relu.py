"""Gradients that see round the kinks of ReLUs.

A robust network keeps many units off throughout the ball, or nearly so, and its gradient says nothing of them. In the
backward pass alone, a ReLU's slope becomes sigmoid(z / (width · mean |z|)), the mean being over the sample's layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rsbench.attacks.losses import Loss, Outputs

_NAMES = ("relu", "relu_", "relu.default", "relu_.default")


@dataclass(frozen=True)
class Softened:
    """A loss whose gradient the oracle takes through soft ReLUs."""

    loss: Loss
    width: float
    of_runs: Tensor | None = None
    """[n]: each run's share of that width."""

    def relus(self, rows: Tensor) -> "SoftReLUs":
        return SoftReLUs(self.width, None if self.of_runs is None else self.of_runs[rows])

    def __call__(self, outputs: Outputs) -> Tensor:
        return self.loss(outputs)


def narrowing(
    steps: list[tuple[Loss, float]], width: float, share: float = 0.6, of_runs: Tensor | None = None
) -> list[tuple[Loss, float]]:
    """These steps, through ReLUs whose width falls from ``width`` to 0 in the first ``share`` of them."""
    widths = (width * (1 - step / (share * len(steps))) for step in range(len(steps)))
    return [
        (Softened(loss, own, of_runs) if own > 0 else loss, size)
        for (loss, size), own in zip(steps, widths, strict=True)
    ]


class SoftReLUs(TorchFunctionMode):
    """Watches a forward pass, and changes no value. Gradients that the model itself takes meanwhile stay exact."""

    def __init__(self, width: float, shares: Tensor | None = None) -> None:
        super().__init__()
        self.width, self._shares, self._slopes = width, shares, list[tuple[Any, Tensor]]()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _NAMES or not (args and args[0].requires_grad and args[0].ndim > 1):
            return func(*args, **kwargs or {})
        z = args[0].detach()
        slope = z.abs()
        scale = slope.mean(tuple(range(1, z.ndim)), keepdim=True).mul_(self.width)
        if self._shares is not None:  # a layer that sees parts or copies of the samples gets their mean share
            shares = self._shares if len(self._shares) == len(z) else self._shares.mean()[None]
            scale *= shares.to(scale).view(-1, *[1] * (z.ndim - 1))
        torch.div(z, scale.clamp_min_(torch.finfo(z.dtype).tiny), out=slope).sigmoid_()
        result = func(*args, **kwargs or {})
        if result.grad_fn and result.grad_fn.name() == "ReluBackward0":
            self._slopes.append((result.grad_fn, slope))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for node, slope in self._slopes:
            node.register_hook(lambda _, upstream, slope=slope: None if upstream[0] is None else (upstream[0] * slope,))
        self._slopes.clear()
