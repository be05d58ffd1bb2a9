"""Finding out how to read a user's module, from a few passes on a small batch, before any long work."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rsbench.core.classifier import Classifier, attack_draws
from rsbench.core.compute import full_precision, is_out_of_memory
from rsbench.core.digest import digest
from rsbench.core.errors import InputError, summary
from rsbench.core.seeds import make_generator, seeded
from rsbench.models.backbones import Standardise
from rsbench.models.foreign.wrapper import Ambiguous, RandomWrapped, Wrapped

_SEEDS = 8  # a model that is random only now and then, such as one that may flip its input, needs several
_SUM_TOLERANCE = 0.02  # bfloat16 probabilities sum to 1 no better


@dataclass(frozen=True)
class Reading:
    """How the user says that their module is to be fed and read."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    output_key: str | None = None


@dataclass(frozen=True)
class Examined:
    model: Classifier
    weights: str
    """A hash of the weights alone, which is the same on any machine."""
    behaviour: str
    """A hash of the seeded outputs and input gradient on a fixed batch, which an edit of ``forward`` changes."""
    found: dict[str, Any]


def examine(module: nn.Module, reading: Reading, sample: Tensor, n_classes: int) -> Examined:
    """``module`` is in eval mode, on the device of ``sample``, a few real images of data with ``n_classes``."""
    shape = tuple(sample.shape[1:])
    noise = torch.rand(4, *shape, generator=make_generator("probe")).to(sample)
    batch = torch.cat([sample, noise])
    weights = digest({name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)})
    if isinstance(module, Classifier):
        return _one_of_ours(module, reading, noise, weights)
    model = Wrapped(module, _standardiser(reading, shape[0]).to(sample.device), reading.output_key)
    with full_precision(sample.device):
        outputs = _first_outputs(model, batch, n_classes)
        others = [_outputs(model, batch, seed) for seed in range(1, _SEEDS)]
        repeatable = _same(_outputs(model, batch, 0), outputs)
        if not all(_same(other, outputs) for other in others):
            model = RandomWrapped(module, model.standardise, model.output_key)
        else:
            model.depends_on_batch = _depends_on_batch(model, batch, outputs)
        model.n_classes = outputs.shape[1]
        model.gives_probabilities = _are_probabilities(outputs)
        behaviour = _behaviour(model, noise)
    found = {
        "outputs": "probabilities" if model.gives_probabilities else "logits",
        "classes": model.n_classes,
        **asdict(reading),
        "output_key": model.output_key,
        "random": model.random,
        "repeatable": repeatable,
        "depends_on_batch": model.depends_on_batch and not model.random,
        "differentiable": model.differentiable,
    }
    return Examined(model, weights, behaviour, found)


def _one_of_ours(model: Classifier, reading: Reading, noise: Tensor, weights: str) -> Examined:
    """Such as `load_model` gives: it knows how to read its own outputs."""
    if reading != Reading():
        raise InputError(
            "rsbench's own models normalise their input and read their outputs. Leave out mean, std and output_key."
        )
    try:
        prediction = model.predict(noise)
    except RuntimeError as error:
        raise InputError(f"The model fails on images of shape {tuple(noise.shape[1:])} ({summary(error)}).") from error
    loss = model.loss(prediction.raw, prediction.log_probs.argmin(1))
    found = {"outputs": "classes", "classes": model.n_classes, **asdict(reading), "random": model.random}
    return Examined(model, weights, digest([prediction.log_probs, loss]), found)


def _standardiser(reading: Reading, channels: int) -> nn.Module:
    for flag, values in (("--mean", reading.mean), ("--std", reading.std)):
        if values and len(values) not in (1, channels):
            raise InputError(
                f"{flag} has {len(values)} values for images with {channels} channels. Give 1 or {channels}."
            )
        if values and max(values) > 2:
            raise InputError(
                f"{flag} {max(values):g} looks like grey levels, but pixels are in [0, 1]. Divide it by 255."
            )
    return Standardise(reading.mean or [0.0], reading.std or [1.0]) if reading.mean or reading.std else nn.Identity()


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
        raise InputError(
            f"The model fails on the data's images, of shape {tuple(batch.shape[1:])} (C, H, W), in batches of "
            f"{len(batch)} and 1 ({summary(error)}). "
            "Give data of the shape it was built for, or adapt it in its factory."
        ) from error
    if outputs.ndim != 2 or len(outputs) != len(batch) or outputs.shape[1] < 2 or alone.shape != outputs[:1].shape:
        raise InputError(
            f"The model gives outputs of shape {tuple(outputs.shape)} for {len(batch)} images, but the data needs "
            f"{(len(batch), n_classes)}. Return a score for each class; for one logit z, torch.cat([-z, z], 1) / 2."
        )
    return outputs


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _depends_on_batch(model: Wrapped, batch: Tensor, outputs: Tensor) -> bool:
    """The batch keeps its size, so that the same kernels run and rounding stays the same."""
    changed = _outputs(model, torch.cat([batch[:1], 1 - batch[1:]]), 0)
    return not torch.allclose(changed[0], outputs[0], rtol=1e-4, atol=0, equal_nan=True)


def _are_probabilities(outputs: Tensor) -> bool:
    finite = outputs[outputs.isfinite().all(1)]
    return bool(len(finite) and (finite >= 0).all() and ((finite.sum(1) - 1).abs() < _SUM_TOLERANCE).all())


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
