"""A small U-Net (Ronneberger et al. 2015), which gives features for each pixel."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _layer(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.SiLU())


class UNet(nn.Module):
    """[B, C, H, W] to [B·H·W, features]. It works at half the resolution and below, where most of a CPU's time goes."""

    def __init__(self, channels: int, widths: tuple[int, ...] = (16, 32, 48, 64)) -> None:
        super().__init__()
        pairs = zip((channels, *widths), widths, strict=False)
        self.down = nn.ModuleList(
            nn.Sequential(_layer(before, after, 2), _layer(after, after)) for before, after in pairs
        )
        self.up = nn.ModuleList(_layer(fine + coarse, fine) for fine, coarse in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for stage in self.down:
            maps.append(stage(maps[-1]))
        features = maps.pop()
        for stage in reversed(self.up):
            skipped = maps.pop()
            features = stage(torch.cat([skipped, F.interpolate(features, skipped.shape[2:])], 1))
        return F.interpolate(features, x.shape[2:], mode="bilinear").movedim(1, -1).flatten(0, 2)
