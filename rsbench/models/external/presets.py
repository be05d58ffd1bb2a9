"""Whether the user has forgotten a normalisation, or added one that the model does itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rsbench.core.classifier import decide
from rsbench.core.compute import Batcher
from rsbench.core.intervals import LEAST_GAIN, is_clearly_better
from rsbench.data.dataset import Split, as_pixels
from rsbench.models.backbones import Standardise
from rsbench.models.external.wrapper import Wrapped

Preset = tuple[tuple[float, ...], tuple[float, ...]]
NONE: Preset = ((0,), (1,))
_ANY: tuple[Preset, ...] = (((0.5,), (0.5,)), ((0,), (0.003922,)))  # the last gives grey levels up to 255
_GREY: tuple[Preset, ...] = (((0.1307,), (0.3081,)), ((0.286,), (0.353,)))  # MNIST, Fashion-MNIST
_COLOUR: tuple[Preset, ...] = (
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10, as many repositories have it
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
)
_FIRST, _SECOND = 64, 256  # images for all presets, then for the leaders if one looks better
_FEW, _FAR_WORSE = 16, 4  # a preset that gets so many fewer of these images right is dropped at once
_LEADERS = 3
_LARGE_GAIN, _ABOVE_CHANCE = 0.1, 0.2


def better_normalisation(model: Wrapped, test: Split, device: torch.device, batcher: Batcher) -> str:
    """A sentence with the flags to use, if a usual preset is clearly better in a paired test; else nothing."""

    def right(preset: Preset | None, stop: int, start: int = 0) -> Tensor:
        with _standardised(model, preset, device):
            log_probs = test[start:stop].map(lambda x: model.predict(x, 1).log_probs, device, batcher)
        return decide(log_probs).cpu() == test[start:stop].labels

    def misfit(preset: Preset | None) -> float | None:
        with _standardised(model, preset, device):
            return _batch_norm_misfit(model, as_pixels(test[: min(_FIRST, batcher.size)].images(), device))

    as_given = right(None, _FIRST)
    is_testable = len(test) > _FIRST or is_clearly_better(np.ones(len(test), bool), as_given.numpy())
    if as_given.float().mean() > 1 - LEAST_GAIN or not is_testable:
        return ""
    channels = 3 if model.adapter.to_rgb else test[:1].images().shape[1]
    presets = [NONE] if isinstance(model.adapter.standardise, Standardise) else []
    presets += [*{1: _GREY, 3: _COLOUR}.get(channels, ()), *_ANY]
    starts = {preset: int(right(preset, _FEW).sum()) for preset in presets}
    presets = [preset for preset in presets if starts[preset] > as_given[:_FEW].sum() - _FAR_WORSE]
    counts = [starts[one] + (int(right(one, _FIRST, _FEW).sum()) if len(test) > _FEW else 0) for one in presets]
    if max(counts, default=0) <= as_given.sum() + 1:
        return ""
    leaders = sorted(range(len(presets)), key=lambda k: (presets[k] != NONE, -counts[k]))[:_LEADERS]
    tried = {presets[k]: right(presets[k], _SECOND) for k in sorted(leaders)}
    most = max(found.float().mean() for found in tried.values())
    best, after = next(pair for pair in tried.items() if pair[1].float().mean() >= most - LEAST_GAIN)  # the likeliest
    before = right(None, _SECOND)
    if not is_clearly_better(after.numpy(), before.numpy()):
        return ""
    # More contrast alone also helps a model that adds noise or has poor biases, so more evidence is needed.
    if (as_given_misfit := misfit(None)) is not None:
        is_confirmed = (misfit(best) or 0) < as_given_misfit
    else:
        chance = int(test[:_SECOND].labels.bincount().max()) / len(after)
        errors = 1 - float(before.float().mean())
        least = max(1 - errors + min(_LARGE_GAIN, errors / 2), chance + _ABOVE_CHANCE)
        is_confirmed = not model.random and bool(after.float().mean() >= least)
    if not is_confirmed:
        return ""
    none = ", which is none" if best == NONE else ""
    flags = " ".join(
        f"--{name} {','.join(map(str, values))}" for name, values in zip(("mean", "std"), best, strict=True)
    )
    return (
        f"its normalisation looks wrong. On {len(after)} images it is {before.float().mean():.1%} right as given, but "
        f"{after.float().mean():.1%} with {flags}{none}. Use that, or better, the values "
        "that it was trained with."
    )


@contextmanager
def _standardised(model: Wrapped, preset: Preset | None, device: torch.device) -> Iterator[None]:
    given = model.adapter.standardise
    model.adapter.standardise = given if preset is None else Standardise(*preset).to(device)
    try:
        yield
    finally:
        model.adapter.standardise = given


def _batch_norm_misfit(model: Wrapped, x: Tensor) -> float | None:
    """How far the inputs of its first batch norm are from those of its training, as a divergence of Gaussians."""
    seen: list[tuple[Tensor, Tensor, Tensor]] = []

    def note(layer: nn.BatchNorm2d, inputs: tuple[Tensor, ...]) -> None:
        if inputs and not seen and layer.running_mean is not None and layer.running_var is not None:
            seen.append((inputs[0].float().clone(), layer.running_mean, layer.running_var + layer.eps))

    layers = [one for one in model.modules() if isinstance(one, nn.BatchNorm2d) and one.num_batches_tracked != 0]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    try:
        model.deployed_outputs(x, 1)
    finally:
        for hook in hooks:
            hook.remove()
    if not seen:
        return None
    values, mean, variance = seen[0]
    own_variance, own_mean = torch.var_mean(values, (0, 2, 3))
    ratio = own_variance / variance + 1e-6
    return float((ratio - ratio.log() + (own_mean - mean).square() / variance).median())
