"""A user's module in eval mode, and left as it was found."""

import contextlib
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


def _is_training(part: nn.Module) -> bool:
    return getattr(part, "training", False)  # frozen TorchScript has no mode


def to_eval(module: nn.Module) -> list[str]:
    """Gives the names of the parts that were in training mode below one in eval mode.

    Someone has switched those on, as for MC dropout, so they stay on, unless they keep running statistics.
    """
    parts = dict(module.named_modules())
    off = [name for name, part in parts.items() if not _is_training(part)]
    chosen = [
        name
        for name, part in parts.items()
        if _is_training(part) and any(f".{name}".startswith(f".{up}.") or not up for up in off)
    ]
    try:  # a train() of another signature is a training loop, and that of an exported program raises
        is_usual = all("mode" in inspect.signature(part.train).parameters for part in parts.values())
        switched = is_usual and module.eval() is not NotImplemented
    except NotImplementedError:
        switched = False
    for name, part in parts.items():
        if name in chosen or not switched:
            part.training = name in chosen and not hasattr(part, "running_mean")
    return chosen


def buffer_restorer(module: nn.Module) -> Callable[[], list[str]]:
    """A function that puts the buffers back as they are now, and names those that had changed."""
    saved = [
        (f"{path}.{name}".lstrip("."), part, name, buffer, buffer.detach().clone())
        for path, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]

    @torch.no_grad()
    def restore() -> list[str]:
        changed = []
        for path, part, name, buffer, values in saved:
            if getattr(part, name) is not buffer or not _equal(buffer, values):
                changed.append(path)
                buffer.set_(values.clone())
                setattr(part, name, buffer)
        return changed

    return restore


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and (torch.equal(first, second) or bool((first != first).any()))


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Afterwards every submodule's mode and buffers are as before, also after an exception."""
    modes, restore = [(part, _is_training(part)) for part in module.modules()], buffer_restorer(module)
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
        restore()
