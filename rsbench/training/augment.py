"""Augmentation of a whole batch at once, on the device where it lies."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.choices import Augmentation


def default_augmentation(shape: tuple[int, ...]) -> Augmentation:
    """Shifts for colour images. Flips are never assumed: they would change the label of a house number."""
    return "shift" if shape[0] > 1 and min(shape[1:]) >= 16 else "none"


def augment(x: Tensor, kind: Augmentation, generator: torch.Generator) -> Tensor:
    """Shift each image of [B, C, H, W] by up to a twelfth of its side, repeating the edge, and maybe mirror it."""
    if kind == "none":
        return x
    count, _, height, width = x.shape
    reach = max(1, min(height, width) // 12)
    top, left = torch.randint(2 * reach + 1, (2, count), generator=generator).to(x.device)
    windows = F.pad(x, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    x = windows[torch.arange(count, device=x.device), :, top, left]
    if kind == "shift":
        return x
    mirrored = torch.rand(count, 1, 1, 1, generator=generator).to(x.device) < 0.5
    return torch.where(mirrored, x.flip(3), x)
