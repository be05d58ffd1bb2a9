"""Finding out how to read a user's module, from a few passes on a small batch, before any long work."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from rsbench.core.classifier import Classifier, attack_draws
from rsbench.core.compute import full_precision, is_out_of_memory
from rsbench.core.digest import digest
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError, summary
from rsbench.core.seeds import make_generator, seeded
from rsbench.models.competitor import Competitor
from rsbench.models.external.abstention import add_score_and_rule
from rsbench.models.external.adapters import FromEstimator, FromFunction
from rsbench.models.external.modes import buffer_restorer, to_eval
from rsbench.models.external.readouts import check_reading, readout_for
from rsbench.models.external.spec import InputAdapter, Loss, ModelSpec
from rsbench.models.external.state import refuse_carried_state
from rsbench.models.external.text import FromTransformers
from rsbench.models.external.wrapper import Ambiguous, RandomWrapped, Wrapped, depends_on_batch

log = logging.getLogger(__name__)
_SEEDS = 8  # a model that is random only now and then, such as one that may flip its input, needs several


@dataclass(frozen=True)
class Examined:
    model: Classifier
    weights: str
    """A hash of the weights alone, which is the same on any machine."""
    behaviour: str
    """A hash of ``probes``, bit for bit."""
    probes: dict[str, Tensor]
    """Its seeded outputs, loss and input gradient on fixed noise, which an edit of ``forward`` changes."""
    found: dict[str, Any]
    notes: tuple[str, ...] = ()
    gradient_error: str = ""
    """PyTorch's, if it fails to give a gradient that exists."""
    probed: str = ""
    """A hash of the inputs of ``probes``, if those are made from the data."""


def examine(
    module: nn.Module, spec: ModelSpec, sample: Tensor, n_classes: int, domain: Domain | None = None
) -> Examined:
    """Puts ``module`` in eval mode. It is on the device of ``sample``, a few real images of data with ``n_classes``."""
    noise = torch.rand(4, *sample.shape[1:], generator=make_generator("probe")).to(sample)
    probed = ""
    if domain and (
        domain.fixed or domain.constraints or domain.lexicon
    ):  # a model may refuse other codes than those of the data
        noise = domain.nearby(sample.repeat(4, *[1] * (sample.ndim - 1))[:4], noise)
        probed = digest(noise)
    if isinstance(module, FromTransformers):
        if not spec.is_text:
            raise InputError("This model classifies texts. Give it a list of strings, or a table's file with --text.")
        if spec.max_tokens:
            module.reading(spec.max_tokens)
    elif isinstance(module, FromFunction):
        module.take_table(spec.layout)
    elif spec.layout and spec.layout.with_words:
        raise InputError(
            f"A module takes numbers, and the column {spec.layout.with_words[0]!r} holds words. Give the columns as "
            "the module takes them, or a function that takes a data frame."
        )
    batch, switched_on = torch.cat([sample, noise]), to_eval(module)
    weights = digest({name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)})
    if isinstance(module, Classifier):
        return _one_of_ours(module, spec, noise, weights)
    with full_precision(sample.device):
        reset = buffer_restorer(module)
        model, outputs = _fed(module, spec, batch, n_classes)
        if changing := reset():  # such as the observers of quantisation-aware training
            model.reset = reset
            outputs = _outputs(model, batch, 0)
        others = [_outputs(model, batch, seed) for seed in range(1, _SEEDS)]
        repeatable = _same(_outputs(model, batch, 0), outputs)
        if not all(_same(other, outputs) for other in others):
            model.__class__ = RandomWrapped
            try:
                cast(RandomWrapped, model).batch_draws(batch)
            except (RuntimeError, ValueError) as failure:
                log.info("The model fails on many copies (%s), so it is judged draw by draw.", summary(failure))
        else:
            model.depends_on_batch = depends_on_batch(model, batch)
        readout, words = readout_for(outputs, spec.output, spec.focal_sets, spec.threshold)
        loss = spec.loss and _per_sample(spec.loss, outputs)
        model.read_with(readout, loss)
        model.n_outputs = outputs.shape[1]
        model.may_be_no_logits = words == "logits" and not spec.output and bool((outputs >= 0).all() and outputs.any())
        model.check_outputs = partial(check_reading, readout, spec.output)
        if spec.is_text:
            model.differentiable, probes, error = False, {"outputs": outputs[-len(noise) :]}, ""
        else:
            probes, error = _probes(model, noise)
        behaviour = digest([*probes.values()] if model.differentiable else probes["outputs"])
        if loss:
            probes["loss"] = loss(outputs, torch.arange(len(batch)).to(batch.device) % model.n_classes)
            behaviour = digest([behaviour, probes["loss"]])
        model.is_black_box = getattr(module, "is_black_box", False)
        model.decides = _decides_itself(model, spec, sample)
        add_score_and_rule(model, spec, sample)
        reset()
    found = {
        "outputs": words,
        "classes": model.n_classes,
        **spec.recorded(),
        **({"grey_to_rgb": True} if model.adapter.to_rgb else {}),
        "output_key": model.output_key,
        "random": model.random,
        **({"draws_as_copies": True} if model.draws_as_copies else {}),
        **({"decides_by": "predict"} if model.decides else {}),
        "repeatable": repeatable,
        "depends_on_batch": model.depends_on_batch and not model.random,
        "differentiable": model.differentiable,
    }
    notes = _notes(module, found, switched_on, changing, error)
    # These errors are of a step that has no derivative, which is a property of the model.
    is_step = any(
        words in error
        for words in ("derivative for", "numpy()", "does not require grad", "not have been used in the graph")
    )
    return Examined(model, weights, behaviour, probes, found, tuple(notes), "" if is_step else error, probed)


def _decides_itself(model: Wrapped, spec: ModelSpec, sample: Tensor) -> bool:
    """An estimator may have a threshold, or another function than its probabilities, to decide by."""
    is_read_as_it_is = spec.threshold is None and spec.focal_sets is None and not model.random
    return (
        isinstance(model.module, FromEstimator) and is_read_as_it_is and model.module.gives_classes(model.fed(sample))
    )


def _notes(
    module: nn.Module, found: dict[str, Any], switched_on: list[str], changing: list[str], error: str
) -> Iterator[str]:
    parts = dict(module.named_modules())
    on, off = (
        [
            f"{name} ({type(parts[name]).__name__})"
            for name in switched_on
            if parts[name].training == kept and not parts[name]._modules
        ]
        for kept in (True, False)
    )
    if on and found["random"]:
        yield f"{', '.join(on[:3])} came in training mode and stays so, as for MC dropout. Call eval() to end that."
    if off:
        yield f"{', '.join(off[:3])} came in training mode, and is run in eval mode, on its stored statistics."
    if changing:
        yield f"it keeps state between calls ({', '.join(changing[:3])}). Each call starts from the state it came in."
    if found["depends_on_batch"]:
        yield "its outputs depend on the rest of the batch, so each sample is judged alone. Its accuracy may fall."
    if not found["repeatable"]:
        yield "it has a generator or a state of its own that no seed resets, so its results will not repeat or verify."
    if getattr(module, "is_black_box", False) and "is_text" not in found:
        yield "it runs outside PyTorch, so it is attacked as a black box. Gradient attacks stand still on it."
    elif error:
        yield (
            f"PyTorch gives no gradient of its outputs ({error}), so gradient attacks stand still. Only adaptive looks "
            "for one inside. If that is not meant, mend it or try --device cpu."
        )


def _one_of_ours(model: Classifier, spec: ModelSpec, noise: Tensor, weights: str) -> Examined:
    """Such as `load_model` gives: it knows how to read its own outputs."""
    takes_text = isinstance(model, Competitor) and model.blueprint.kind == "text"
    if takes_text != bool(spec.is_text):
        raise InputError(f"The model was trained on {'texts' if takes_text else 'numbers'}, and these inputs are none.")
    if replace(spec, scores=None) != (ModelSpec(is_array=True, is_text=True) if takes_text else ModelSpec()):
        raise InputError("rsbench's own models know how to be fed and read. Leave out mean, std, output and the like.")
    if isinstance(model, Competitor) and model.structure() != model.restored_structure:
        model = copy.copy(model)
        model.trusted_gradients = False
    try:
        prediction = Classifier.predict(model, noise)
    except RuntimeError as error:
        raise InputError(f"The model fails on images of shape {tuple(noise.shape[1:])} ({summary(error)}).") from error
    loss = model.loss(prediction.raw, prediction.log_probs.argmin(1))
    found = {"outputs": "classes", "classes": model.n_classes, **spec.recorded(), "random": model.random}
    return Examined(
        model, weights, digest([prediction.log_probs, loss]), {"outputs": prediction.raw, "loss": loss}, found
    )


def _fed(module: nn.Module, spec: ModelSpec, batch: Tensor, n_classes: int) -> tuple[Wrapped, Tensor]:
    """(the model, its outputs). One that fails on grey images gets them as RGB."""
    shape = tuple(batch.shape[1:])
    model = Wrapped(module, InputAdapter(spec, shape).to(batch.device), spec.output_key)
    model.may_be_binary = n_classes == 2
    try:
        return model, _first_outputs(model, batch, n_classes)
    except Unfit as as_grey:
        if shape[0] != 1 or spec.is_array or model.adapter.to_rgb:
            raise
        calls, model.adapter = model.adapter.calls, InputAdapter(spec, shape, to_rgb=True).to(batch.device)
        model.adapter.calls = calls
        try:
            return model, _first_outputs(model, batch, n_classes)
        except Unfit:
            raise as_grey from as_grey.__cause__


class Unfit(InputError):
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
    alone = None
    try:
        refuse_carried_state(model.module, partial(_outputs, model, batch[:1], 0))
        alone = _outputs(model, batch[:1], 0)
        outputs = _outputs(model, batch, 0)
        if len(outputs) != len(batch) and len(alone) == 1 and alone.ndim == 2:
            raise ValueError(f"{len(batch)} images give outputs of shape {tuple(outputs.shape)}")
    except Ambiguous as error:
        fitting = [name for name, shape in error.shapes.items() if shape[1:] == (n_classes,)]
        if len(fitting) != 1:
            raise
        model.output_key = fitting[0]
        return _first_outputs(model, batch, n_classes)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        if alone is not None and not model.one_at_a_time:  # as if traced or exported on one image
            log.info("The model fails on a batch (%s), so it gets one sample at a time.", summary(error))
            model.one_at_a_time = True
            return _first_outputs(model, batch, n_classes)
        if model.adapter.is_text:
            raise Unfit(
                f"The model fails on a list of texts ({summary(error)}). Give a transformers pipeline, or a function "
                "that tokenises the texts and returns their class scores."
            ) from error
        if model.adapter.units.layout:
            raise Unfit(f"The model fails on the table's rows ({summary(error)}).") from error
        raise Unfit(
            f"The model fails on the data's inputs, of shape {tuple(model.adapter(batch).shape[1:])}, in a batch of "
            f"one ({summary(error)}). It must take batches of any size. If it wants images of another size, give "
            "--input-size, or for image files --resize and --crop. With --bounds, it gets an array as it was saved."
        ) from error
    if outputs.ndim != 2 or alone.shape != outputs[:1].shape:
        raise InputError(
            f"The model gives outputs of shape {tuple(outputs.shape)} for {len(batch)} images and {tuple(alone.shape)} "
            f"for one, but the data needs {(len(batch), n_classes)}. Return a score for each class, or one for two. "
            "If it keeps state between calls, reset that at the start of its forward."
        )
    return outputs


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


_WORKAROUNDS = (
    nullcontext,
    # Re-entrant checkpointing only saves memory, and refuses torch.autograd.grad.
    lambda: mock.patch.object(CheckpointFunction, "apply", lambda function, _, *inputs: function(*inputs)),
    # cuDNN has no backward pass for an RNN in eval mode.
    _without_cudnn,
)


def _probes(model: Wrapped, noise: Tensor) -> tuple[dict[str, Tensor], str]:
    """Also finds out whether the module can be differentiated, and gives PyTorch's message if not."""
    errors = []
    for model.workaround in _WORKAROUNDS:
        generator = make_generator("behaviour")
        draws, x = attack_draws(2, generator), noise.clone().requires_grad_()
        try:
            with torch.enable_grad():
                raw = model(x, draws)
                mixed = (raw * torch.randn(raw.shape, generator=generator).to(raw)).sum()
                gradient = torch.autograd.grad(mixed, x)[0]
                model.adapter.calls.backwards += len(x) * (len(draws) if model.random else 1)
                return {"outputs": raw.detach(), "gradient": gradient}, ""
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            errors.append(summary(error))
    model.differentiable, model.workaround = False, nullcontext
    with torch.no_grad():
        return {"outputs": model(noise, draws)}, errors[0]
