"""Rotations and shifts (Engstrom et al. 2019): up to ε degrees about the centre, and ε/320 of each side.

The parameters are [B, 3]: the angle, and the shifts across and down in the same units.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core import noise
from rsbench.core.choices import Kind
from rsbench.core.compute import as_float64
from rsbench.core.domain import Domain
from rsbench.threats.base import Threat, per_sample

_SIDE = 320  # so that ε = 30 is the usual ±30° and ±3 pixels of 32
_STRETCH = 1.5  # a third of the draws of each parameter are at its limits, where most examples lie


class Spatial(Threat):
    symbol, default_grid, default_eps = "spatial", "0:30", "30"
    allows = "turn the image by up to {} degrees and shift it"

    @classmethod
    def why_unsupported(cls, eps: float, shape: tuple[int, ...], kind: Kind, domain: Domain) -> str:
        if kind != "image" or domain.fixed:
            return "Rotations and shifts need images with pixels in [0, 1], and no --bounds or --fixed"
        return f"ε = {eps:g} is more than 180. Under spatial it is the largest rotation in degrees" if eps > 180 else ""

    @classmethod
    def identity(cls, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 3)

    @classmethod
    def apply(cls, x: Tensor, z: Tensor) -> Tensor:
        """Sampling is bilinear, and the fill is 0. A positive angle turns anticlockwise, and the shift comes after."""
        if not len(x):
            return x
        aspect, angle = x.shape[2] / x.shape[3], z[:, 0].deg2rad()
        inverse = torch.stack([angle.cos(), -angle.sin() * aspect, angle.sin() / aspect, angle.cos()], 1).view(-1, 2, 2)
        shift = z[:, 1:, None] * (2 / _SIDE)
        places = F.affine_grid(torch.cat([inverse, -inverse @ shift], 2), [*x.shape], align_corners=False)
        moved = F.grid_sample(x, places, align_corners=False).clamp(0, 1)
        return moved.where(per_sample(z.any(1), x), x)

    @classmethod
    def size(cls, z: Tensor, x: Tensor, domain: Domain) -> Tensor:
        return as_float64(z).abs().amax(1).nan_to_num(torch.inf, torch.inf)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.neighbour(self.identity(self.origin), _STRETCH, generator)

    def neighbour(self, z: Tensor, scale: float, generator: torch.Generator) -> Tensor:
        radius = self.radius.view(-1, 1)
        return (z + scale * radius * (2 * noise.uniform(z.shape, generator, z.device) - 1)).clamp(-radius, radius)
