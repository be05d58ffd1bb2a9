"""Large dense layers in oneDNN. MKL, which PyTorch would take for them on a CPU, is half as fast on AMD processors."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

log = logging.getLogger(__name__)
_LARGE_LAYER = 2**16  # weights; below this, the call costs more than it gains


def fastest_kernels(device: torch.device) -> type[AbstractContextManager[Any]]:
    """What to enter round a competitor's forward pass. Its answers are never computed inside it."""
    return OneDnnDense if device.type == "cpu" and torch.backends.mkldnn.enabled and _is_sound() else nullcontext


class OneDnnDense(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and args[0].ndim == 2 and args[1].numel() >= _LARGE_LAYER:
            is_plain = args[0].dtype == args[1].dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            if is_plain and len(args[0]):
                return _Dense.apply(*args)
        return func(*args, **kwargs or {})


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Dense.apply(gradient, weight.T, None) if needs[0] else None,
            _Dense.apply(gradient.T, x.T, None) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )


@cache
def _is_sound() -> bool:
    """The operator is private to PyTorch, so its values and gradients are checked against the public one's."""
    generator = torch.Generator().manual_seed(0)
    parts = [torch.rand(shape, generator=generator, requires_grad=True) for shape in ((5, 30), (40, 30), (40,))]
    try:
        with torch.enable_grad():
            outputs = _Dense.apply(*parts), F.linear(*parts)
            torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().mean(), parts)) for y in outputs))
    except (AssertionError, AttributeError, RuntimeError) as error:
        log.debug("Dense layers do not run in oneDNN: %r", error)
        return False
    return True
