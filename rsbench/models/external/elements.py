"""A user's model of masks or of several labels, as a classifier of elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.classifier import Classifier
from rsbench.core.compute import full_precision, is_out_of_memory
from rsbench.core.digest import digest
from rsbench.core.draws import depends_on_neighbours
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.seeds import forked_globals, seeded
from rsbench.models.external.examine import Examined, Unfit
from rsbench.models.external.modes import buffer_restorer, to_eval
from rsbench.models.external.readouts import check_reading, readout_for
from rsbench.models.external.spec import InputAdapter, ModelSpec
from rsbench.models.external.wrapper import RandomWrapped, Wrapped, named_tensors

_USUAL_KEYS = ("out", "logits")  # torchvision's, and Hugging Face's


class OfElements(Wrapped):
    """Raw outputs are [B·P, W]. ``shape`` is that of a sample's targets."""

    shape: tuple[int, ...]
    reader_of_logits: Classifier
    """Only if it gives probabilities: what would read the logits behind them."""

    def _call(self, x: Tensor) -> Tensor:
        if self.reset:
            self.reset()
        outputs = self._picked(self.module(self.fed(x)))
        if len(self.shape) == 1 and outputs.numel() == len(x) * self.shape[0] == len(x) * outputs.shape[-1]:
            return outputs.reshape(-1, 1)
        if len(self.shape) == 1 and outputs.shape == (len(x), *self.shape, 2):
            return outputs.flatten(0, 1)
        maps = outputs[:, None] if outputs.ndim == 3 else outputs
        if len(self.shape) == 2 and maps.ndim == 4 and len(maps) == len(x):
            if maps.shape[2:] != self.shape and maps.shape[1:3] == self.shape:
                return maps.flatten(0, 2)
            if maps.shape[2:] != self.shape:
                maps = F.interpolate(maps.float(), self.shape, mode="bilinear")
            return maps.movedim(1, -1).flatten(0, 2)
        wanted = "[B, classes, H, W], or one logit a pixel" if len(self.shape) == 2 else f"[B, {self.shape[0]}]"
        raise InputError(f"The model gives outputs of shape {(*outputs.shape,)} for {len(x)} samples. Return {wanted}.")

    def _picked(self, given: Any) -> Tensor:
        if isinstance(given, list) and given and not isinstance(given[0], Tensor):  # scikit-learn's, for each label
            return torch.stack([torch.as_tensor(one) for one in given], 1)
        if isinstance(given, Tensor):
            return given
        tensors = named_tensors(given)
        key = self.output_key or next((name for name in _USUAL_KEYS if name in tensors), None)
        if (key := key or (next(iter(tensors)) if len(tensors) == 1 else "")) not in tensors:
            raise unknown("--output-key", key, tensors or ["(the model returns no tensor)"])
        return tensors[key]

    def check_clean(self, x: Tensor, raw: Tensor) -> None:
        self.check_outputs(raw.flatten(0, -2))


class RandomOfElements(OfElements, RandomWrapped):
    """Raw outputs are [B·P, S, W]."""

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with forked_globals(x.device):
            return torch.stack([self._draw(x, seed) for seed in draws], 1)


def examine_elements(module: nn.Module, spec: ModelSpec, sample: Tensor, shape: tuple[int, ...]) -> Examined:
    """As `examine` does for a classifier."""
    to_eval(module)
    weights = digest({name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)})
    if isinstance(module, Classifier):
        outputs = module.deployed_outputs(sample, 1)
        found = {"outputs": "classes", "classes": module.n_classes, **spec.recorded(), "random": module.random}
        return Examined(module, weights, digest(outputs), {}, found)
    model = OfElements(module, InputAdapter(spec, tuple(sample.shape[1:])).to(sample.device), spec.output_key)
    model.shape, reset = shape, buffer_restorer(module)

    def call(x: Tensor, seed: int = 0) -> Tensor:
        with torch.no_grad(), seeded(seed, x.device), full_precision(x.device):
            return Wrapped.forward(model, x)

    try:
        outputs = call(sample)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        raise Unfit(f"The model fails on inputs of shape {(*sample.shape,)} ({summary(error)}).") from error
    model.reset = reset if reset() else None
    if not all(torch.equal(call(sample, seed).nan_to_num(), outputs.nan_to_num()) for seed in (1, 2, 3)):
        model.__class__ = RandomOfElements
    elif len(sample) > 1:
        model.depends_on_batch = depends_on_neighbours(lambda x: call(x).view(len(x), -1), sample)
    if outputs.shape[1] == 1 and len(shape) == 2 and outputs.max() > 1 and (outputs == outputs.round()).all():
        raise InputError("The model returns each pixel's class. Return its score for every class, [B, classes, H, W].")
    readout, words = readout_for(outputs, spec.output, spec.focal_sets, spec.threshold)
    model.read_with(readout, None)
    model.n_outputs, model.check_outputs = outputs.shape[1], partial(check_reading, readout, spec.output)
    model.is_black_box = getattr(module, "is_black_box", False)
    if (readout.gives_probabilities or getattr(readout, "is_probability", False)) and not model.random:
        model.reader_of_logits = readout_for(outputs, "logits", None, spec.threshold)[0]
    found = {"outputs": words, "classes": model.n_classes, **spec.recorded(), "random": model.random}
    # Its key must change with its code, which may leave clean samples alone.
    return Examined(model, weights, digest([outputs, call(sample[:1] * 0.99 + 0.003)]), {}, found)
