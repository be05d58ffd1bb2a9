"""Gradients through PyTorch's int8 layers, from their dequantised weights. The forward values stay as they are."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_live, with_gradient_of


class Dequantised(CallInterceptor):
    """Repeats each call that involves quantised values on floats, which carry the gradient."""

    def __init__(self) -> None:
        super().__init__()
        self._floats: dict[Tensor, Tensor] = {}
        self.met = False

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_kernel = getattr(func, "_qualified_op_name", "").startswith("quantized::")
        is_entry = name.startswith("quantize_per") and is_live(args[0])
        floats = tuple(map(self._as_floats, args))
        if not (is_kernel or is_entry or (args and floats[0] is not args[0])):
            return func(*args, **kwargs)
        values = func(*(one.detach() if is_live(one) else one for one in args), **kwargs)
        if not isinstance(values, Tensor) or not (values.is_quantized or values.is_floating_point()):
            return values
        with torch.enable_grad():
            if is_kernel:
                lender = _float_kernel(name, *floats)
            elif is_entry or name == "dequantize":
                lender = floats[0]
            else:  # pooling, reshaping and activations serve both kinds
                lender = func(floats[0].clone() if is_live(floats[0]) else floats[0], *floats[1:], **kwargs)
            if not is_live(lender):
                return values
            self.met, repaired = True, with_gradient_of(lender, values.dequantize())
        if not values.is_quantized:
            return repaired
        self._floats[values] = repaired
        return values

    def _as_floats(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(one, Tensor) and one in self._floats for one in value):
            return [*map(self._as_floats, value)]
        return self._floats.get(value, value) if isinstance(value, Tensor) else value


def _float_kernel(name: str, x: Any, other: Any = None, *_: Any) -> Any:
    """``other`` is a layer's packed weights, or a second operand. A kernel that is not known passes its input on."""
    kind, *fused = name.split("_")
    if kind == "linear":
        weight, bias = torch.ops.quantized.linear_unpack(other)[:2] if "fp16" not in fused else other.unpack()
        x = F.linear(x, weight.dequantize(), bias)
    elif kind in ("conv2d", "conv3d"):
        weight, bias = other.unpack()
        shape = other.stride(), other.padding(), other.dilation(), other.groups()
        x = getattr(F, kind)(x, weight.dequantize(), bias, *shape)
    elif kind in ("add", "mul", "cat"):
        x = getattr(torch, kind)(x, other or 0) if kind == "cat" else getattr(torch, kind)(x, other)
    return x.relu() if "relu" in fused else x
