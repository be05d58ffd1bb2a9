"""Reading, or replacing, the tables of scores that a forward pass makes on its way to the output."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_layer


class Tap(NamedTuple):
    """The ``number``-th result of shape [B, width] that calls of ``function`` gave. It holds for any B."""

    function: str
    width: int
    number: int


BACKBONES = Tap("backbones", 0, 0)
"""Stands for the outputs of a competitor's backbones: of its members side by side, as a mean over its draws."""


class Taps(CallInterceptor):
    """Keeps the ``wanted`` taps, or all. ``swap(tap, result)`` gives what the model is to go on with."""

    def __init__(
        self,
        batch: int,
        wanted: Collection[Tap] | None = None,
        swap: Callable[[Tap, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._batch, self._wanted, self._swap = batch, wanted, swap
        self._counts: Counter[tuple[str, int]] = Counter()
        self.results: dict[Tap, Tensor] = {}
        self.layers: list[Tap] = []
        """The taps that learned weights made."""
        self.features: Tensor | None = None
        """The input of the latest dense layer."""
        self.inputs: dict[Tap, Tensor] = {}
        """Of every dense layer."""
        self.weights: dict[Tap, tuple[Tensor, Tensor | None]] = {}
        """The weight and the bias of every dense layer."""
        self._has_argmax = self.counts_answers = False
        """Whether hard answers are taken, and then compared or counted."""

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.counts_answers |= self._has_argmax and name in ("eq", "one_hot", "mode", "bincount", "scatter_add")
        self._has_argmax |= name in ("argmax", "max")
        if not self._is_table(result):
            return result
        width = max(result.shape[1:])
        tap = Tap(name, width, self._counts[name, width])
        self._counts[name, tap.width] += 1
        if name == "linear" and args:
            self.features = self.inputs[tap] = args[0].flatten(1)
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            self.weights[tap] = given["weight"], given.get("bias")
        if is_layer(name, args):
            self.layers.append(tap)
        if self._wanted is None or tap in self._wanted:
            self.results[tap] = result.flatten(1).clone()  # the model may go on to change it in place
            return self._swap(tap, result.flatten(1)).view_as(result) if self._swap else result
        return result

    def _is_table(self, result: Any) -> bool:
        """[B, width], but for axes of length 1, such as a convolutional head leaves."""
        fits = isinstance(result, Tensor) and result.ndim >= 2 and len(result) == self._batch
        return fits and result.is_floating_point() and result.numel() == self._batch * max(result.shape[1:])


def with_features(forward: Callable[[Tensor], Tensor], x: Tensor, layer: Tap | None) -> tuple[Tensor, Tensor | None]:
    """(``forward(x)``, the input of that dense layer)."""
    if layer is None:
        return forward(x), None
    if layer == BACKBONES:
        found: dict[nn.Module, list[Tensor]] = {}

        def note(module: nn.Module, _: object, features: Tensor) -> None:
            if getattr(module, "gives_features", False):
                found.setdefault(module, []).append(features)

        with nn.modules.module.register_module_forward_hook(note):
            outputs = forward(x)
        return outputs, torch.cat([torch.stack(own).mean(0) for own in found.values()], 1) if found else None
    with Taps(len(x), ()) as taps:
        return forward(x), taps.inputs.get(layer)


def readout_layer(forward: Callable[[Tensor], Tensor], x: Tensor, n_classes: int) -> tuple[Tap | None, bool]:
    """(the last dense layer that gives a value for each class and reaches the outputs, whether it also ran last)."""
    with Taps(len(x), ()) as taps:
        outputs = forward(x)
    for tap in reversed(taps.inputs):
        if tap.width >= n_classes or (tap.width, n_classes) == (1, 2):
            with Taps(len(x), [tap], lambda _, result: -result - 1):
                if not torch.allclose(forward(x), outputs, equal_nan=True):
                    return tap, tap == [*taps.inputs][-1]
    return None, True
