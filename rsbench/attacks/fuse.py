"""A faster copy of a model for attacks to query. It only proposes: the judge always asks the original.

The choice follows rules and checks, never a stopwatch, so that a run gives the same bytes twice.
"""

import copy
import logging
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from rsbench.core.classifier import Classifier

log = logging.getLogger(__name__)
_DRAWS = (1,)
_AGREEMENT = 1e-3  # relative; rounding stays far below this, and a wrong fold far above


def fused(model: Classifier, probe: Tensor) -> Classifier:
    """A frozen copy with batch norm folded and channels-last weights, as far as it agrees on ``probe``."""
    if (
        (model.random and not model.trusted_gradients)
        or getattr(model, "reset", None)
        or not any(isinstance(module, nn.Conv2d) for module in model.modules())
    ):
        return model
    expected = _response(model, probe)
    for fold, channels_last in ((True, True), (True, False), (False, True)):
        try:
            candidate = copy.deepcopy(model).requires_grad_(False)
            if fold:
                _fold_batch_norm(candidate, probe)
            if channels_last:
                candidate.to(memory_format=torch.channels_last)
            if all(map(_agrees, _response(candidate, probe), expected)):
                return candidate
        except Exception as error:  # users' code may hold what cannot be copied, or call view() on activations
            log.debug("No copy with fold=%s, channels_last=%s: %r", fold, channels_last, error)
    return model


def _response(model: Classifier, probe: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = probe.clone().requires_grad_()
        raw = model(x, _DRAWS[: model.random])
        value = model.class_scores(raw)[:, 0].sum()
        if not value.requires_grad:
            return raw, torch.zeros_like(x)
        return raw.detach(), torch.autograd.grad(value, x, allow_unused=True, materialize_grads=True)[0]


def _agrees(found: Tensor, expected: Tensor) -> bool:
    """By the median sample, since rounding may tip a ReLU or a pooling tie in a few."""
    found, expected = found.nan_to_num(0.0).flatten(1), expected.nan_to_num(0.0).flatten(1)
    return bool(((found - expected).norm(dim=1) - _AGREEMENT * expected.norm(dim=1)).median() <= 0)


def _fold_batch_norm(model: Classifier, probe: Tensor) -> None:
    """Merge each batch norm into the convolution whose very output it receives. Needs no tracing."""
    made: list[tuple[Tensor, int, nn.Conv2d]] = []
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
    calls: Counter[nn.Module] = Counter()

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            made.append((output, output._version, module))
        elif isinstance(module, nn.BatchNorm2d) and inputs:
            # An in-place activation between the two keeps the tensor, but raises its version.
            pairs.extend((conv, module) for out, version, conv in made if out is inputs[0] and out._version == version)

    kinds = (nn.Conv2d, nn.BatchNorm2d)  # not their subclasses, which may compute something else
    hooks = [module.register_forward_hook(note) for module in model.modules() if type(module) in kinds]
    with torch.no_grad():
        model(probe[:2], _DRAWS[: model.random])
    for hook in hooks:
        hook.remove()
    folded = set()
    for conv, norm in pairs:
        if calls[conv] == calls[norm] == 1 and norm.running_mean is not None and norm.running_var is not None:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            folded.add(norm)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in folded:
                setattr(parent, name, nn.Identity())
