"""A differentiable stand-in for a head that has no gradient, such as nearest neighbours or a forest.

It is a linear layer on the last features that do have one, fitted to the model's own answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_layer, is_live

_WIDEST = 8192  # features
_ITERATIONS, _DECAY = 100, 1e-4
_HELD_OUT = 5  # every fifth point


class Features(CallInterceptor):
    """Numbers the results that have a gradient and a row for each sample. Keeps the ``wanted``, or the last few."""

    def __init__(self, x: Tensor, wanted: Sequence[int] | None = None) -> None:
        super().__init__()
        self._batch, self._wanted, self._count = len(x), wanted, 0
        self._has_layer, self._device = False, x.device
        self.results: dict[int, Tensor] = {}

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not is_live(result) or result.ndim < 2 or len(result) != self._batch:
            return result
        self._count += 1
        if self._wanted is None and is_layer(name, args):  # the candidates are this layer's and those after it
            self._has_layer, self.results = True, {}
        is_candidate = self._has_layer and result[0].numel() <= _WIDEST
        if is_candidate if self._wanted is None else self._count in self._wanted:
            with torch.enable_grad():
                self.results[self._count] = result.flatten(1).to(self._device, torch.float32, copy=True)
        return result


@dataclass(frozen=True, eq=False)
class Readout:
    features: int
    """Their number among the `Features`."""
    weight: Tensor
    bias: Tensor

    def of(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def of_any(self, results: dict[int, Tensor]) -> Tensor | None:
        """None if the pass took another branch, in which that number is not those features'."""
        features = results.get(self.features)
        return self.of(features) if features is not None and features.shape[1] == self.weight.shape[1] else None


def fit_readout(features: dict[int, Tensor], probs: Tensor) -> Readout:
    """On those of the candidate ``features`` [n, F] from which the answers ``probs`` [n, N] are predicted best."""
    held = torch.arange(len(probs), device=probs.device) % _HELD_OUT == 0

    def error(number: int) -> float:
        fitted = _fit(number, features[number][~held], probs[~held])
        return float(F.cross_entropy(fitted.of(features[number][held]), probs[held]).nan_to_num(torch.inf))

    best = min(features, key=error) if len(features) > 1 else next(iter(features))
    return _fit(best, features[best], probs)


def _fit(number: int, features: Tensor, probs: Tensor) -> Readout:
    """Softmax regression."""
    centre, scale = features.mean(0), features.var(0).mean().sqrt().clamp_min(torch.finfo(features.dtype).eps)
    standard = (features - centre) / scale
    weight, bias = probs.new_zeros(probs.shape[1], features.shape[1]), probs.new_zeros(probs.shape[1])
    optimiser = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(F.linear(standard, weight, bias), probs) + _DECAY * weight.square().sum()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    unscaled = weight.detach() / scale
    return Readout(number, unscaled, bias.detach() - unscaled @ centre)
