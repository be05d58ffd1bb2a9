"""Large dense layers in oneDNN. MKL, which PyTorch would take for them on a CPU, is half as fast on AMD processors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LARGE_LAYER = 2**16  # weights; below this, the call costs more than it gains


class OneDnnDense(TorchFunctionMode):
    """For frozen float32 layers. The operator is private to PyTorch, so use this only after a check of its results."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and args[1].numel() >= _LARGE_LAYER:
            is_frozen = not any(part is not None and part.requires_grad for part in args[1:])
            if is_frozen and args[0].dtype == args[1].dtype == torch.float32:
                return _Dense.apply(*args)
        return func(*args, **kwargs or {})


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Dense.apply(gradient, ctx.weight.T, None), None, None
