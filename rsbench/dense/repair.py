"""Repairs of masked gradients for a model of elements: those of a classifier's gradient, and its inner logits."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rsbench.attacks.losses import Outputs
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, frozen
from rsbench.attacks.repair.proposals import propose
from rsbench.attacks.repair.repaired import Repair, intercept
from rsbench.attacks.select_repair import unless_it_fails
from rsbench.core.classifier import Classifier, WithReadout


class _Pooled(Classifier):
    """The mean of the elements' class scores, in which `propose` finds the steps that stop a gradient."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model, self.n_classes, self.differentiable = model, model.n_classes, model.differentiable

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return self.model.class_scores(self.model(x, draws)).view(len(x), -1, self.n_classes).mean(1)


class _Unsquashed(CallInterceptor):
    """The model returns the logits that its ``number``-th softmax or sigmoid was given. Without one, it counts them."""

    def __init__(self, number: int = -1) -> None:
        super().__init__()
        self.number, self.count = number, 0

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.count += (squashes := name in ("softmax", "sigmoid"))
        return args[0] if squashes and self.count == self.number else func(*args, **kwargs)


class _Repaired(WithReadout):
    """With an ``inner`` reader, its raw outputs are logits, and that reads them."""

    def __init__(self, model: Classifier, repair: Repair, squash: int = -1, inner: Classifier | None = None) -> None:
        super().__init__()
        self.model, self.readout, self.repair, self.squash = model, inner or model, repair, squash
        self.n_classes, self.random = model.n_classes, model.random

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with frozen(self.model), ExitStack() as interceptors:
            if x.requires_grad:
                intercept(self.repair, interceptors, x)
            if self.squash > 0:
                interceptors.enter_context(_Unsquashed(self.squash))
            return self.model(x, draws)


def repairs_of(oracle: ModelOracle, x: Tensor) -> list[tuple[list[str], ModelOracle]]:
    """(the remedies, the oracle) of each that runs and keeps the model's answers."""
    model, draws = oracle.model, oracle.fresh_draws(1)
    with torch.enable_grad():
        found = unless_it_fails(partial(propose, _Pooled(model), x, draws, oracle.batcher, oracle.counter.count))
    repairs = [Repair(), *(one for one in (found.gradients if found else ()) if not one.changes_values)]
    kind: dict[str, Any] = {}
    if inner := getattr(model, "reader_of_logits", None):
        with _Unsquashed() as counted:
            expected = model.log_probs(model(x, draws)).exp()
        logits = _Repaired(model, Repair(), counted.count, inner)
        oracle.counter.count(2)
        found_logits = unless_it_fails(partial(logits, x, draws)) if counted.count else None
        if found_logits is not None and torch.allclose(inner.log_probs(found_logits).exp(), expected, atol=1e-3):
            kind = {"squash": counted.count, "inner": inner}
    oracles = []
    for repair in repairs:
        remedies = repair.remedies + (["inner_scores"] if kind else [])
        repaired = replace(oracle, model=_Repaired(model, repair, **kind)) if remedies else oracle
        trial = partial(repaired.query, x, x.new_zeros(1).long(), _first_class)
        if not remedies or unless_it_fails(trial) is not None:
            oracles.append((remedies, repaired))
    return oracles


def _first_class(outputs: Outputs) -> Tensor:
    return outputs.model.class_scores(outputs.raw)[:, 0].sum()
