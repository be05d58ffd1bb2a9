"""Any ``nn.Module`` as a `Classifier`, and how to leave it as it was found."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rsbench.core.classifier import Classifier, SampledClassifier, WithReadout
from rsbench.core.errors import InputError, unknown
from rsbench.core.seeds import forked_globals, seed_globals
from rsbench.models.external.spec import InputAdapter, Loss


class Wrapped(WithReadout):
    """Raw outputs are the module's own, [B, W], in at least float32. `examine` finds out how to read them."""

    is_external = True

    def __init__(self, module: nn.Module, adapter: InputAdapter, output_key: str | None) -> None:
        super().__init__()
        self.module, self.adapter, self.output_key = module, adapter, output_key
        floats = (t.dtype for t in chain(module.parameters(), module.buffers()) if t.is_floating_point())
        self.input_dtype = next(floats, torch.float32)

    def read_with(self, readout: Classifier, loss: Loss | None) -> None:
        """``loss`` gives a value for each sample, in place of the readout's own."""
        self.readout, self.n_classes, self._loss = readout, readout.n_classes, loss
        self.gives_probabilities, self.is_evidential = readout.gives_probabilities, readout.is_evidential
        self.is_softmax = readout.is_softmax and not self.random

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        # A copy, since some modules normalise in place. Only the copy is rounded for a half-precision model.
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            given = self.module(self.adapter(x).to(self.input_dtype, copy=True))
        outputs = _pick(given, self.output_key, len(x))
        outputs = outputs.reshape(-1, 1) if outputs.ndim < 2 else outputs
        return outputs.to(x.device, torch.promote_types(outputs.dtype, torch.float32))

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return (self._loss or self.readout.loss)(raw, labels)


class RandomWrapped(Wrapped, SampledClassifier):
    """Raw outputs are [B, S, W]. A draw seeds the global generators, so its noise depends on a sample's place."""

    random = True
    depends_on_batch = True

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        outputs = []
        with forked_globals(x.device):
            for seed in draws:
                seed_globals(seed, x.device)
                outputs.append(super().forward(x))
        return torch.stack(outputs, dim=1)

    def log_probs(self, raw: Tensor) -> Tensor:
        each = self.readout.log_probs(raw.flatten(0, 1)).unflatten(0, raw.shape[:2])
        return each.logsumexp(1) - math.log(raw.shape[1])

    def class_scores(self, raw: Tensor) -> Tensor:
        return _mean(super().class_scores(raw.flatten(0, 1)), raw)

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return _mean(super().loss(raw.flatten(0, 1), labels.repeat_interleave(raw.shape[1])), raw)

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        own = {name: _mean(score, raw) for name, score in super().uncertainty(raw.flatten(0, 1)).items()}
        return own | SampledClassifier.uncertainty(self, raw)

    def nonconformity(self, raw: Tensor) -> dict[str, Tensor]:
        return {name: _mean(table, raw) for name, table in super().nonconformity(raw.flatten(0, 1)).items()}


def _mean(values: Tensor, raw: Tensor) -> Tensor:
    """Over the draws of ``raw``, of ``values`` [B·S, ...]."""
    return values.unflatten(0, raw.shape[:2]).mean(1)


def _pick(output: Any, key: str | None, count: int) -> Tensor:
    """The class scores among whatever the module returns."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        parts = {str(name): value for name, value in output.items()}
    elif isinstance(output, tuple | list):
        names = getattr(output, "_fields", map(str, range(len(output))))
        parts = dict(zip(names, output, strict=True))
    else:
        names = *getattr(output, "__dict__", ()), "logits"
        parts = {name: getattr(output, name) for name in names if hasattr(output, name)}
    tensors = {name: value for name, value in parts.items() if isinstance(value, Tensor)}
    if not tensors:
        raise InputError(f"The model returns a {type(output).__name__} with no tensor in it. Return the logits.")
    if key is not None:
        if key not in tensors:
            raise unknown("--output-key", key, tensors)
        return tensors[key]
    if "logits" in tensors:
        return tensors["logits"]
    fitting = [
        t for t in tensors.values() if t.is_floating_point() and t.ndim == 2 and t.shape[0] == count and t.shape[1] > 1
    ]
    if len(fitting) == 1:
        return fitting[0]
    raise Ambiguous({name: tuple(tensor.shape) for name, tensor in tensors.items()})


class Ambiguous(InputError):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        super().__init__(f"The model returns several outputs: {listed}. Name the class scores with --output-key.")
        self.shapes = shapes


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Then every submodule's mode and buffers are as before, also after an exception."""
    modes = [(part, part.training) for part in module.modules()]
    buffers = [
        (part, name, buffer, buffer.detach().clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]
    try:
        module.eval()
        yield
    finally:
        for part, training in modes:
            part.training = training
        with torch.no_grad():
            for part, name, buffer, values in buffers:
                if buffer.shape != values.shape or not torch.equal(buffer, values):
                    buffer.set_(values)  # type: ignore[call-overload]
                setattr(part, name, buffer)
