"""A gradient round the whole of a model's preprocessing, whatever it does (BPDA, Athalye et al. 2018).

The backward pass takes the preprocessing for the resizing and mixing of channels that fits it best. So it
needs no torch inside: a JPEG codec, NumPy or a median filter will do.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_layer, with_gradient_of
from rsbench.attacks.repair.skips import INNER_GRADIENTS

_EXPLAINED = 0.25  # of an entry's variance; below this it is no version of the image
_RIDGE = 1e-6  # a grey image stored as RGB has channels that are all the same


@dataclass(frozen=True, eq=False)
class Bypass:
    mixes: tuple[Tensor | None, ...]
    """[C', C + 1] for each entry in turn, with the offset last, or None for one that is left alone."""


class Entries(CallInterceptor):
    """An *entry* is the first input of a layer that may be an image, and any later one of its shape, as in an ensemble.

    The ``bypass`` gives each its gradient, and with ``skips`` its values too.
    """

    def __init__(self, x: Tensor, bypass: Bypass | None = None, skips: bool = False) -> None:
        super().__init__()
        self._x, self._mixes, self._skips = x, bypass.mixes if bypass else (), skips
        self._shape: torch.Size | None = None
        self.seen: list[Tensor] = []
        self.in_loop = 0
        """How many of them came before the last gradient that the model took itself, which needs them as they are."""

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.in_loop = len(self.seen) if func in INNER_GRADIENTS else self.in_loop
        if is_layer(name, args) and isinstance(args[0], Tensor) and self._shape in (None, args[0].shape):
            image = self._as_image(args[0])
            if image is not None:
                self._shape = args[0].shape
                mix = self._mixes[len(self.seen)] if len(self.seen) < len(self._mixes) else None
                self.seen.append(image)
                if mix is not None and len(mix) == image.shape[1]:
                    with torch.inference_mode(False), torch.enable_grad():
                        fitted = torch.einsum("oc,bchw->bohw", mix[:, :-1], _resized(self._x, image))
                        fitted = (fitted + mix[:, -1:, None]).to(image).reshape(self._shape)
                        args = (fitted if self._skips else with_gradient_of(fitted, args[0]), *args[1:])
        return func(*args, **kwargs)

    def _as_image(self, entry: Tensor) -> Tensor | None:
        if entry.ndim == 4 and len(entry) == len(self._x):
            return entry
        return entry.reshape(self._x.shape) if entry.numel() == self._x.numel() else None


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[2:] == like.shape[2:] else F.interpolate(x, like.shape[2:], mode="bilinear")


def fit_bypass(x: Tensor, entries: Entries) -> Bypass | None:
    last = entries.seen[entries.in_loop :]
    mixes = (None,) * entries.in_loop + tuple(_fit(x.detach(), entry.detach()) for entry in last)
    return Bypass(mixes) if any(mix is not None for mix in mixes) else None


def _fit(x: Tensor, entry: Tensor) -> Tensor | None:
    given, made = (part.transpose(0, 1).flatten(1).cpu().double() for part in (_resized(x, entry), entry))
    centres = given.mean(1, keepdim=True), made.mean(1, keepdim=True)
    given, made = given - centres[0], made - centres[1]
    mix = made @ given.T @ torch.linalg.pinv(given @ given.T, rtol=_RIDGE, hermitian=True)
    fits = (mix @ given).square().sum() > _EXPLAINED * made.square().sum()
    return torch.cat([mix, centres[1] - mix @ centres[0]], dim=1).to(x) if fits else None
