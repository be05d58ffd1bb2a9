"""A gradient through the steps of an optimisation inside the model. The forward values stay as they are."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_live
from rsbench.attacks.repair.skips import INNER_GRADIENTS


class Unrolled(CallInterceptor):
    """Keeps the graph of the model's own gradients. Its variables are made no leaves, so that updates are recorded."""

    def __init__(self) -> None:
        super().__init__()
        self._variables: list[Tensor] = []
        self._seen: set[Any] = set()

    def __enter__(self) -> Self:
        """The graph saves copies. An optimiser changes its tensors in place, which would close cycles within it."""
        super().__enter__()
        self._eager.enter_context(torch.autograd.graph.saved_tensors_hooks(_copied, lambda saved: saved))
        return self

    def __exit__(self, *error: Any) -> None:
        """A ``grad`` with a graph refers back to its own tensor, and no collector frees that cycle."""
        super().__exit__(*error)
        for variable in self._variables:
            variable.grad = None
        self._seen.clear()

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in INNER_GRADIENTS:
            if name == "backward":
                self._note_leaves(tree_leaves(args[0]))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using backward")  # which warns of that cycle
                return func(*args, **kwargs | {"create_graph": True})
        if func is Tensor.retain_grad:
            self._variables.append(args[0])
        if func is Tensor.requires_grad_ and not is_live(args[0]) and all([*args[1:], *kwargs.values()]):
            return self._recorded(args[0])
        if kwargs.get("requires_grad") and func is not Tensor.requires_grad_:
            return self._recorded(func(*args, **kwargs | {"requires_grad": False}))
        return func(*args, **kwargs)

    def _recorded(self, variable: Tensor) -> Tensor:
        with torch.enable_grad():
            variable.add_(variable.new_zeros((), requires_grad=True)).retain_grad()
        self._variables.append(variable)
        return variable

    def _note_leaves(self, losses: list[Tensor]) -> None:
        """Those that a backward pass from here gives a ``grad``."""
        waiting: list[Any] = [loss.grad_fn for loss in losses]
        while waiting:
            if (step := waiting.pop()) is not None and step not in self._seen:
                self._seen.add(step)
                waiting += [earlier for earlier, _ in step.next_functions]
                if hasattr(step, "variable"):
                    self._variables.append(step.variable)


def _copied(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
