"""Any ``nn.Module`` as a `Classifier`, and how to leave it as it was found."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from rsbench.core.classifier import Classifier, SampledClassifier, deployed_draws, margin_against
from rsbench.core.compute import full_precision
from rsbench.core.draws import depends_on_neighbours, noise_of, over_draws
from rsbench.core.errors import InputError, unknown
from rsbench.core.seeds import forked_globals, seed_globals
from rsbench.core.texts import decoded
from rsbench.models.external.adapters import FromFunction
from rsbench.models.external.spec import InputAdapter, Loss

_LEAST_LEAD = 0.01


class Wrapped(Classifier):
    """Raw outputs are the module's own, [B, W], in at least float32. `examine` finds out how to read them."""

    readout: Classifier
    one_at_a_time = False
    """Whether the module takes only batches of one."""
    may_be_binary = False
    may_be_no_logits = False
    """Whether it is read as logits by default, though its first outputs were never negative."""
    n_outputs: int
    decides = False
    """Whether its answer is that of its own ``predict``, which is then a column of the raw outputs."""
    reset: Callable[[], object] | None = None
    """Puts back the buffers of a module that changes them."""
    workaround: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Without which PyTorch cannot give its gradient."""
    check_outputs: Callable[[Tensor], object]
    own_scores: Mapping[str, Callable[[Any], Any]] = {}
    """How each is read from what the module returns. They are then the last columns of the raw outputs."""

    def __init__(self, module: nn.Module, adapter: InputAdapter, output_key: str | None) -> None:
        super().__init__()
        self.module, self.adapter, self.output_key = module, adapter, output_key
        floats = (t.dtype for t in chain(module.parameters(), module.buffers()) if t.is_floating_point())
        takes_given = isinstance(module, FromFunction) and adapter.units.given
        self.input_dtype = next(floats, torch.float64 if takes_given else torch.float32)

    def read_with(self, readout: Classifier, loss: Loss | None) -> None:
        """``loss`` gives a value for each sample, in place of the readout's own."""
        self.readout, self.n_classes, self._loss = readout, readout.n_classes, loss
        self.gives_probabilities, self.is_evidential = readout.gives_probabilities, readout.is_evidential
        self.is_softmax = readout.is_softmax and not self.random

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()), self.workaround():
            outputs = torch.cat([*map(self._call, x.split(1))]) if self.one_at_a_time else self._call(x)
        return outputs.to(x.device, torch.promote_types(outputs.dtype, torch.float32))

    def fed(self, x: Tensor) -> Any:
        """What the module is given for one call, which is counted.

        It is a copy, since some modules normalise in place. Only the copy is rounded for a half-precision model.
        """
        self.adapter.calls.add(len(x))
        if self.adapter.is_text:
            return decoded(x)
        return self.adapter(x, self.input_dtype).to(self.input_dtype, copy=True)

    def _call(self, x: Tensor) -> Tensor:
        if self.reset:
            self.reset()
        retries = self.module.most_retries if isinstance(self.module, FromFunction) else 0
        self.adapter.calls.budget.spend(len(x) * (self.decides + retries))  # calls that are no further passes
        given = self.module(fed := self.fed(x))
        outputs = _pick(given, self.output_key, len(x), self.may_be_binary)
        outputs = outputs.reshape(len(x), -1) if outputs.ndim < 2 and not outputs.numel() % len(x) else outputs
        if self.decides:
            outputs = torch.cat([outputs, cast(Any, self.module).decisions(fed).to(outputs)[:, None]], dim=1)
        for name, read in self.own_scores.items():
            score = torch.as_tensor(read(given)).to(outputs.device)
            if score.numel() != len(x):
                raise InputError(f"{name} must give one value for each of {len(x)} samples, not {(*score.shape,)}.")
            outputs = torch.cat([outputs, score.reshape(-1, 1)], dim=1)
        return outputs

    def main(self, raw: Tensor) -> Tensor:
        """Without the columns of its own decision and scores."""
        return raw[..., :-added] if (added := self.decides + len(self.own_scores)) else raw

    def stated_log_probs(self, raw: Tensor) -> Tensor:
        return self.readout.log_probs(self.main(raw)) if self.decides else self.log_probs(raw)

    def log_probs(self, raw: Tensor) -> Tensor:
        found = self.readout.log_probs(self.main(raw))
        return _led_by(found, raw[:, self.n_outputs]).log_softmax(1) if self.decides else found

    def class_scores(self, raw: Tensor) -> Tensor:
        found = self.readout.class_scores(self.main(raw))
        return _led_by(found, raw[:, self.n_outputs]) if self.decides else found

    def nonconformity(self, raw: Tensor) -> dict[str, Tensor]:
        return self.readout.nonconformity(self.main(raw))

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        own = {name: raw[:, k - len(self.own_scores)] for k, name in enumerate(self.own_scores)}
        return own | self.readout.uncertainty(self.main(raw))

    def check_clean(self, x: Tensor, raw: Tensor) -> None:
        """What was guessed from a few images must hold for all."""
        if (layout := self.adapter.units.layout) and layout.expands:
            has_gap = self.adapter.units(x, torch.float32).isnan().any(1)
            if (has_gap & raw.flatten(1).isnan().any(1).to(x.device)).any():
                raise InputError(
                    "The model gives NaN for rows with empty cells. Fill those in, or let the model do so."
                )
        self.check_outputs(self.main(raw).flatten(0, -2))
        by_brightness = x.flatten(1).mean(1).argsort()[torch.linspace(0, len(x) - 1, min(len(x), 4)).long()]
        if not self.depends_on_batch and len(x) > 1 and depends_on_batch(self, x[by_brightness]):
            raise InputError(
                "The model's outputs for some samples depend on the rest of their batch, though those for the first "
                "few do not. Give --batch-size 1, so that each is judged alone."
            )

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return (self._loss or self.readout.loss)(self.main(raw), labels)


class RandomWrapped(Wrapped, SampledClassifier):
    """Raw outputs are [B, S, W]. A draw seeds the global generators, so its noise may depend on a sample's place."""

    random = True
    depends_on_batch = True

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with forked_globals(x.device):
            return over_draws(self._draw, x, draws, self.draws_as_copies)

    def _draw(self, x: Tensor, seed: int) -> Tensor:
        seed_globals(seed, x.device)
        return super().forward(x)

    def batch_draws(self, batch: Tensor) -> None:
        """Finds the fastest way to its answers in which no sample's depends on another sample."""
        with torch.no_grad(), forked_globals(batch.device):
            noise = "entangled" if self.one_at_a_time else noise_of(self._draw, batch)
        self.depends_on_batch, self.draws_as_copies = noise != "shared", noise == "independent"

    def log_probs(self, raw: Tensor) -> Tensor:
        each = super().log_probs(raw.flatten(0, 1)).unflatten(0, raw.shape[:2])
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


@torch.no_grad()
def depends_on_batch(model: Wrapped, batch: Tensor) -> bool:
    with full_precision(batch.device):
        draws = deployed_draws(2) if model.random else []
        return depends_on_neighbours(lambda x: model(x, draws), batch)


def _led_by(scores: Tensor, classes: Tensor) -> Tensor:
    """With ``classes`` just ahead where they are not. That lead falls as their true one does, to guide a search."""
    classes = classes.long().to(scores.device)
    lead = -margin_against(scores, classes)
    lift = torch.where(lead < _LEAST_LEAD, _LEAST_LEAD / (1 + _LEAST_LEAD - lead) - lead, 0)
    return scores.scatter_add(1, classes[:, None], lift[:, None])


def _mean(values: Tensor, raw: Tensor) -> Tensor:
    """Over the draws of ``raw``, of ``values`` [B·S, ...]."""
    return values.unflatten(0, raw.shape[:2]).mean(1)


def named_tensors(output: Any) -> dict[str, Tensor]:
    """Among whatever the module returns, if that is more than a tensor."""
    if isinstance(output, Mapping):
        parts = {str(name): value for name, value in output.items()}
    elif isinstance(output, tuple | list):
        names = getattr(output, "_fields", map(str, range(len(output))))
        parts = dict(zip(names, output, strict=True))
    else:
        names = *getattr(output, "__dict__", ()), "logits"
        parts = {name: getattr(output, name) for name in names if hasattr(output, name)}
    return {name: value for name, value in parts.items() if isinstance(value, Tensor)}


def _pick(output: Any, key: str | None, count: int, may_be_binary: bool) -> Tensor:
    """The class scores."""
    if isinstance(output, Tensor):
        return output
    if not (tensors := named_tensors(output)):
        raise InputError(f"The model returns a {type(output).__name__} with no tensor in it. Return the logits.")
    if key is not None:
        if key not in tensors:
            raise unknown("--output-key", key, tensors)
        return tensors[key]
    if "logits" in tensors:
        return tensors["logits"]
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    wide = [
        tensor
        for tensor in floats
        if tensor.shape[:-1] in ((count,), () if count == 1 else None) and tensor.numel() > count
    ]
    single = may_be_binary and any(tensor.numel() == count for tensor in floats)  # then a wide one may be features
    if len(wide) == 1 and not (single and wide[0].shape[-1] > 2):
        return wide[0]
    raise Ambiguous({name: tuple(tensor.shape) for name, tensor in tensors.items()})


class Ambiguous(InputError):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        super().__init__(f"The model returns several outputs: {listed}. Name the class scores with --output-key.")
        self.shapes = shapes
