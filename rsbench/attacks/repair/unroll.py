"""A gradient through the steps of an optimisation inside the model. The forward values stay as they are."""

import warnings
from typing import Any

import torch
from torch import Tensor

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_live
from rsbench.attacks.repair.skips import INNER_GRADIENTS


class Unrolled(CallInterceptor):
    """Keeps the graph of the model's own gradients. Its variables are made no leaves, so that updates are recorded."""

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in INNER_GRADIENTS:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using backward")  # its cycle ends with the pass's own variables
                return func(*args, **kwargs | {"create_graph": True})
        if func is Tensor.requires_grad_ and not is_live(args[0]) and all([*args[1:], *kwargs.values()]):
            return _recorded(args[0])
        if kwargs.get("requires_grad") and func is not Tensor.requires_grad_:
            return _recorded(func(*args, **kwargs | {"requires_grad": False}))
        return func(*args, **kwargs)


def _recorded(variable: Tensor) -> Tensor:
    with torch.enable_grad():
        variable.add_(variable.new_zeros((), requires_grad=True)).retain_grad()
    return variable
