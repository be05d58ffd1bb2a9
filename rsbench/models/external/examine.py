"""Finding out how to read a user's module, from a few passes on a small batch, before any long work."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rsbench.core.classifier import Classifier, attack_draws
from rsbench.core.compute import full_precision, is_out_of_memory
from rsbench.core.digest import digest
from rsbench.core.errors import InputError, summary
from rsbench.core.seeds import make_generator, seeded
from rsbench.models.external.readouts import readout_for
from rsbench.models.external.spec import InputAdapter, Loss, ModelSpec
from rsbench.models.external.wrapper import Ambiguous, RandomWrapped, Wrapped

_SEEDS = 8  # a model that is random only now and then, such as one that may flip its input, needs several


@dataclass(frozen=True)
class Examined:
    model: Classifier
    weights: str
    """A hash of the weights alone, which is the same on any machine."""
    behaviour: str
    """A hash of the seeded outputs and input gradient on a fixed batch, which an edit of ``forward`` changes."""
    found: dict[str, Any]


def examine(module: nn.Module, spec: ModelSpec, sample: Tensor, n_classes: int) -> Examined:
    """``module`` is in eval mode, on the device of ``sample``, a few real images of data with ``n_classes``."""
    shape = tuple(sample.shape[1:])
    noise = torch.rand(4, *shape, generator=make_generator("probe")).to(sample)
    batch = torch.cat([sample, noise])
    weights = digest({name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)})
    if isinstance(module, Classifier):
        return _one_of_ours(module, spec, noise, weights)
    with full_precision(sample.device):
        model, outputs = _fed(module, spec, batch, n_classes)
        others = [_outputs(model, batch, seed) for seed in range(1, _SEEDS)]
        repeatable = _same(_outputs(model, batch, 0), outputs)
        if not all(_same(other, outputs) for other in others):
            model = RandomWrapped(module, model.adapter, model.output_key)
        else:
            model.depends_on_batch = _depends_on_batch(model, batch, outputs)
        readout, words = readout_for(outputs, spec.output, spec.focal_sets, spec.threshold)
        loss = spec.loss and _per_sample(spec.loss, outputs)
        model.read_with(readout, loss)
        behaviour = _behaviour(model, noise)
        if loss:
            behaviour = digest([behaviour, loss(outputs, torch.arange(len(batch)).to(batch.device) % model.n_classes)])
    found = {
        "outputs": words,
        "classes": model.n_classes,
        **spec.recorded(),
        **({"grey_to_rgb": True} if model.adapter.to_rgb else {}),
        "output_key": model.output_key,
        "random": model.random,
        "repeatable": repeatable,
        "depends_on_batch": model.depends_on_batch and not model.random,
        "differentiable": model.differentiable,
    }
    return Examined(model, weights, behaviour, found)


def _one_of_ours(model: Classifier, spec: ModelSpec, noise: Tensor, weights: str) -> Examined:
    """Such as `load_model` gives: it knows how to read its own outputs."""
    if spec != ModelSpec():
        raise InputError("rsbench's own models know how to be fed and read. Leave out mean, std, output and the like.")
    try:
        prediction = model.predict(noise)
    except RuntimeError as error:
        raise InputError(f"The model fails on images of shape {tuple(noise.shape[1:])} ({summary(error)}).") from error
    loss = model.loss(prediction.raw, prediction.log_probs.argmin(1))
    found = {"outputs": "classes", "classes": model.n_classes, **spec.recorded(), "random": model.random}
    return Examined(model, weights, digest([prediction.log_probs, loss]), found)


def _fed(module: nn.Module, spec: ModelSpec, batch: Tensor, n_classes: int) -> tuple[Wrapped, Tensor]:
    """(the model, its outputs). One that fails on grey images gets them as RGB."""
    channels = batch.shape[1]
    model = Wrapped(module, InputAdapter(spec, channels).to(batch.device), spec.output_key)
    try:
        return model, _first_outputs(model, batch, n_classes)
    except _Unfit as as_grey:
        if channels != 1 or model.adapter.to_rgb:
            raise
        model.adapter = InputAdapter(spec, channels, to_rgb=True).to(batch.device)
        try:
            return model, _first_outputs(model, batch, n_classes)
        except _Unfit:
            raise as_grey from as_grey.__cause__


class _Unfit(InputError):
    """The model throws on these images."""


def _per_sample(loss: Loss, outputs: Tensor) -> Loss:
    """Most losses take the mean of their batch. Such a one is called for each sample."""
    labels = outputs.new_zeros(len(outputs), dtype=torch.long)
    try:
        with torch.enable_grad():
            values = loss(outputs.clone().requires_grad_(), labels)
            fits = values.requires_grad and values.numel() in (1, len(labels))
    except Exception as error:
        raise InputError(f"--loss fails when called as loss(outputs, labels) ({summary(error)}).") from error
    if not fits:
        raise InputError("--loss must return a differentiable tensor: one value, or one for each image.")
    if values.numel() > 1:
        return lambda raw, labels: loss(raw, labels).flatten()
    return lambda raw, labels: torch.cat(
        [loss(*one).flatten() for one in zip(raw.split(1), labels.split(1), strict=True)]
    )


def _outputs(model: Wrapped, batch: Tensor, seed: int) -> Tensor:
    with torch.no_grad(), seeded(seed, batch.device):
        return model(batch)


def _first_outputs(model: Wrapped, batch: Tensor, n_classes: int) -> Tensor:
    try:
        outputs = _outputs(model, batch, 0)
        alone = _outputs(model, batch[:1], 0)
    except Ambiguous as error:
        fitting = [name for name, shape in error.shapes.items() if shape == (len(batch), n_classes)]
        if len(fitting) != 1:
            raise
        model.output_key = fitting[0]
        return _first_outputs(model, batch, n_classes)
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _Unfit(
            f"The model fails on the data's images, of shape {tuple(batch.shape[1:])} (C, H, W), in batches of "
            f"{len(batch)} and 1 ({summary(error)}). "
            "If it wants another size, give --input-size, or for image files --resize and --crop."
        ) from error
    if outputs.ndim != 2 or len(outputs) != len(batch) or alone.shape != outputs[:1].shape:
        raise InputError(
            f"The model gives outputs of shape {tuple(outputs.shape)} for {len(batch)} images, but the data needs "
            f"{(len(batch), n_classes)}. Return a score for each class, or one score for two classes."
        )
    return outputs


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _depends_on_batch(model: Wrapped, batch: Tensor, outputs: Tensor) -> bool:
    """The batch keeps its size, so that the same kernels run and rounding stays the same."""
    changed = _outputs(model, torch.cat([batch[:1], 1 - batch[1:]]), 0)
    return not torch.allclose(changed[0], outputs[0], rtol=1e-4, atol=0, equal_nan=True)


def _behaviour(model: Wrapped, noise: Tensor) -> str:
    """Also finds out whether the module can be differentiated at all."""
    generator = make_generator("behaviour")
    draws, x = attack_draws(2, generator), noise.clone().requires_grad_()
    try:
        with torch.enable_grad():
            raw = model(x, draws)
            mixed = (raw * torch.randn(raw.shape, generator=generator).to(raw)).sum()
            return digest([raw, torch.autograd.grad(mixed, x)[0]])
    except RuntimeError as error:  # it detaches, runs under no_grad, or goes through NumPy
        if is_out_of_memory(error):
            raise
        model.differentiable = False
        with torch.no_grad():
            return digest(model(noise, draws))
