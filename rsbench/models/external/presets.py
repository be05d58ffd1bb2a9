"""Whether the user has forgotten a normalisation, or added one that the model does itself."""

import math

import scipy
import torch
from torch import Tensor

from rsbench.core.classifier import decide
from rsbench.core.compute import Batcher
from rsbench.data.dataset import Split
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
_LEADERS = 3
_GAIN, _CHANCE = 0.03, 0.002


def better_normalisation(model: Wrapped, test: Split, device: torch.device, batcher: Batcher) -> str:
    """A warning with the flags to use, if a usual preset is clearly better in a paired test; else nothing."""

    def right(preset: Preset | None, count: int) -> Tensor:
        given, split = model.adapter.standardise, test[:count]
        model.adapter.standardise = given if preset is None else Standardise(*preset).to(device)
        try:
            log_probs = split.map(lambda x: model.predict(x, 1).log_probs, device, batcher)
        finally:
            model.adapter.standardise = given
        return decide(log_probs).cpu() == split.labels

    as_given = right(None, _FIRST)
    if as_given.float().mean() > 1 - _GAIN:
        return ""
    channels = 3 if model.adapter.to_rgb else test[:1].images().shape[1]
    presets = [NONE] * isinstance(model.adapter.standardise, Standardise)
    presets += [*{1: _GREY, 3: _COLOUR}.get(channels, ()), *_ANY]
    counts = [int(right(preset, _FIRST).sum()) for preset in presets]
    if max(counts) <= as_given.sum() + 1:
        return ""
    leaders = sorted(range(len(presets)), key=lambda k: (presets[k] != NONE, -counts[k]))[:_LEADERS]
    tried = {presets[k]: right(presets[k], _SECOND) for k in sorted(leaders)}
    most = max(found.float().mean() for found in tried.values())
    best, after = next(pair for pair in tried.items() if pair[1].float().mean() >= most - _GAIN)  # the likeliest
    before = right(None, _SECOND)
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    if gained - lost < math.ceil(_GAIN * len(after)) or scipy.stats.binom.cdf(lost, gained + lost, 0.5) > _CHANCE:
        return ""
    flags = " ".join(
        f"--{name} {','.join(map(str, values))}" for name, values in zip(("mean", "std"), best, strict=True)
    )
    return (
        f"its normalisation looks wrong. On {len(after)} images it is {before.float().mean():.1%} right as given, but "
        f"{after.float().mean():.1%} with {flags}{', which is none' * (best == NONE)}. Use that, or better, the values "
        "that it was trained with."
    )
