"""Parts of a defence that an attack's own pass may leave out. These change the values, so the real pass runs too."""

from typing import Any

import torch
from torch import Tensor, nn

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_live

INNER_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_PRODUCTS = ("mul", "multiply", "imul", "div", "divide", "truediv", "itruediv", "true_divide")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_NOISES = ("randn", "randn_like")


class WithoutMasks(CallInterceptor):
    """The bare chain of layers: no dropout, no Gaussian noise, and no activation is multiplied by a mask."""

    def __init__(self, active: bool = True) -> None:
        super().__init__()
        self._active, self.met = active, False

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kept = None
        if name in _NOISES:
            self.met, noise = True, func(*args, **kwargs)
            return torch.zeros_like(noise) if self._active else noise
        if name in _DROPOUTS and kwargs.get("training"):
            kept = args[0]
        elif name in _PRODUCTS and len(args) == 2 and all(map(_is_data, args)) and args[0].shape == args[1].shape:
            kept = next(filter(is_live, args if "mul" in name else args[:1]), None)
        self.met |= kept is not None
        return kept if self._active and kept is not None else func(*args, **kwargs)


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.ndim > 1


class InnerLoop(CallInterceptor):
    """Counts the gradients that the model takes in its own pass. Past ``steps`` they are zero, which ends its loop."""

    def __init__(self, steps: float = torch.inf) -> None:
        super().__init__()
        self._steps, self.count = steps, 0

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func not in INNER_GRADIENTS:
            return func(*args, **kwargs)
        self.count += 1
        if self.count <= self._steps:
            return func(*args, **kwargs | {"retain_graph": True})  # the attack's gradient may pass the same way
        if name == "grad":
            return tuple(map(torch.zeros_like, args[1]))
        losses = args[0] if isinstance(args[0], tuple) else (args[0],)
        zeros = [*map(torch.zeros_like, losses)]
        return torch.autograd.backward(losses, zeros, retain_graph=True, inputs=kwargs.get("inputs") or None)
