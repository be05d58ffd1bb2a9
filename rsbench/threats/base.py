"""What an attacker may do to an input: a kind of change, its size ε, and the data's domain. Inputs are [B, ...]."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from rsbench.core import noise
from rsbench.core.choices import Kind
from rsbench.core.compute import as_float64, constants
from rsbench.core.domain import TOLERANCE, Domain
from rsbench.core.errors import InputError

_ROUNDING = 2e-5  # relative; of a length that is summed over many features in float32
_SWAP = 1e-300
_RANGE_IN_EPS = 32  # taken for the range of an unbounded feature; that of a pixel is as many times 8/255


@dataclass(frozen=True)
class Threat(ABC):
    """What is allowed for each input of a batch, at an ε of its own. A perturbation is given by its parameters z."""

    symbol: ClassVar[str]
    """Its name in tables and figures."""
    allows: ClassVar[str] = "make a change of size {}"
    """What an attacker may do at some ε, in words."""
    default_grid: ClassVar[str]
    default_eps: ClassVar[str]
    """Of the audit."""
    order: ClassVar[float | None] = None
    """The p of an Lp norm, as torchattacks and ART are told it."""
    is_count: ClassVar[bool] = False
    """Whether ε is a whole number, in any units of the data."""
    takes_text: ClassVar[bool] = False

    origin: Tensor
    radius: Tensor
    """[B, 1, ...]."""
    domain: Domain

    @classmethod
    def identity(cls, x: Tensor) -> Tensor:
        """The z that leaves each input as it is. By default z is the changed input itself."""
        return x

    @classmethod
    def apply(cls, x: Tensor, z: Tensor) -> Tensor:
        """The model's input."""
        return z

    @classmethod
    @abstractmethod
    def size(cls, z: Tensor, x: Tensor, domain: Domain) -> Tensor:
        """[B] float64: the least ε that allows each z. Infinite if none does, and with a NaN."""

    @abstractmethod
    def sample(self, generator: torch.Generator) -> Tensor:
        """A random z that is allowed, and likely to be strong."""

    def neighbour(self, z: Tensor, scale: float, generator: torch.Generator) -> Tensor:
        """An allowed z about ``scale`` times ε from this one. By default it is a fresh draw."""
        return self.sample(generator)

    @classmethod
    def why_too_large(cls, eps: float) -> str:
        """Why this ε makes no sense, if it does not."""
        return ""

    @classmethod
    def why_unsupported(cls, eps: float, shape: tuple[int, ...], kind: Kind, domain: Domain) -> str:
        """Why this ε, which is above 0, makes no sense for such samples."""
        return ""


@dataclass(frozen=True)
class Ball(Threat):
    """The points within ε of the input in some norm. Here z is the point itself, and gradients can be followed."""

    training_eps: ClassVar[dict[str, float]] = {}
    """The default of adversarial training, for ``grey``, ``colour`` and ``table`` data."""

    @staticmethod
    @abstractmethod
    def distance(offsets: Tensor) -> Tensor:
        """[B]: the size of each perturbation."""

    @abstractmethod
    def project(self, points: Tensor) -> Tensor:
        """The allowed points nearest to ``points``."""

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The step of length 1, in this norm, that raises a linear function most from ``points``."""

    @abstractmethod
    def random_point(self, generator: torch.Generator) -> Tensor:
        """A random draw from the ball, moved into the domain."""

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.random_corner(generator)

    @classmethod
    def box(cls, domain: Domain, x: Tensor) -> tuple[Any, Any]:
        """The (low, high) of each feature, which broadcast against the batch ``x``."""
        return domain.limits(x)

    @classmethod
    def size(cls, z: Tensor, x: Tensor, domain: Domain) -> Tensor:
        """Swaps of categories add nothing, but need an ε above 0."""
        numbers = domain.with_categories_of(x, z)
        distance = cls.distance(as_float64(numbers) - as_float64(x))
        is_valid = (numbers.clamp(*cls.box(domain, x)) == numbers).flatten(1).all(1)
        if domain.constraints:
            is_valid &= domain.holds(x, z)
            distance = distance.maximum(_SWAP * (numbers != z).flatten(1).any(1).to(distance))
        return distance.masked_fill(~is_valid.to(distance.device), torch.inf)

    def shrunk(self, moved: Tensor, weights: Tensor, offsets: Tensor, is_l1: bool) -> Tensor:
        """The proximal step of that search, after a gradient step from ``offsets`` to ``moved``.

        By default, and while ``is_l1``, it penalises the L1 norm, whose examples are often small in other norms too.
        """
        return moved.sign() * (moved.abs() - weights).relu()

    def places(self, most: int) -> Tensor | None:
        """[P, 2] spread evenly, for a threat that is a union of boxes, which ``adaptive`` then searches one by one."""
        return None

    def within(self, places: Tensor) -> Self:
        """Only the box at each sample's place, or at the nearest one that exists."""
        raise NotImplementedError

    @staticmethod
    def as_images(x: Tensor) -> Tensor:
        return as_images(x)

    def square_start(self, generator: torch.Generator) -> Tensor:
        """The first point of Square Attack, which sees all inputs `as_images`."""
        return self.random_corner(generator)

    def square_step(self, points: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """``points`` with one square of the perturbation drawn again."""
        window, trial = random_window(points, side, generator), points.clone()
        trial[window] = self.random_corner(generator)[window]
        return self.project(trial)

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        return self.box(self.domain, self.origin)

    @cached_property
    def span(self) -> Tensor:
        """The width of each feature's range, or that of the ball if it is less. Never 0."""
        width = self.origin.new_zeros(()) + (self.limits[1] - self.limits[0])
        width = width.masked_fill(width == 0, 1)
        return width if self.is_count else width.minimum(2 * self.radius)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        parts = {one.name: getattr(self, one.name) for one in fields(self)}
        taken: dict[str, Any] = {name: part[rows] for name, part in parts.items() if isinstance(part, Tensor)}
        return replace(self, **taken)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """One projected step uphill, of ``size`` times the radius."""
        return self.project(torch.addcmul(points, self.radius, self.steepest(gradient, points), value=size))

    def advance(self, points: Tensor, gradient: Tensor, size: float) -> tuple[Self, Tensor]:
        """One `step` of a run. A threat whose best step depends on the earlier ones keeps them in the copy it gives."""
        return self, self.step(points, gradient, size)

    def random_start(self, generator: torch.Generator) -> Tensor:
        """A random point between the input and a corner. Unlike `random_point`, it is made on the device."""
        shares = noise.uniform(self.origin.shape, generator, self.origin.device).to(self.origin)
        return self.origin.lerp(self.random_corner(generator), shares)

    def random_corner(self, generator: torch.Generator) -> Tensor:
        """A random extreme point of the ball, moved into the domain."""
        return self.step(self.origin, noise.signs(self.origin.shape, generator, self.origin.device), 1.0)


@dataclass(frozen=True)
class ThreatGrid:
    """One norm at several exact ε, which ascend. A *level* is a place among them."""

    norm: type[Threat]
    eps: tuple[Fraction, ...]
    domain: Domain = field(default_factory=Domain)

    def __len__(self) -> int:
        return len(self.eps)

    def at(self, *eps: Fraction) -> Self:
        return replace(self, eps=tuple(sorted(set(eps))))

    def check(self, shape: tuple[int, ...], kind: Kind, domain: Domain) -> None:
        if any(self.eps) and self.norm.takes_text != (kind == "text"):
            data = "are texts, so --norm may be words or typos" if kind == "text" else "are no texts"
            raise InputError(f"{self.norm.symbol} does not apply: these samples {data}.")
        for eps in self.eps[::-1]:
            if eps and (why := self.norm.why_unsupported(float(eps), shape, kind, domain)):
                raise InputError(f"{why}.")

    def widest(self, shape: tuple[int, ...]) -> float:
        """The ε at which a ball holds the whole domain."""
        unbounded = _RANGE_IN_EPS * float(self.eps[-1]) if self.domain.own_units else 1.0
        return float(self.ball.distance(self.domain.span(shape, unbounded)[None]))

    @property
    def is_ball(self) -> bool:
        return issubclass(self.norm, Ball)

    @property
    def ball(self) -> type[Ball]:
        assert issubclass(self.norm, Ball)
        return self.norm

    def threat(self, x: Tensor, levels: Tensor | int = -1) -> Threat:
        radii = constants((*map(float, self.eps),), x.dtype, x.device)[levels].expand(len(x))
        return self.norm(x, per_sample(radii, x), self.domain)

    def around(self, x: Tensor, levels: Tensor | int = -1) -> Ball:
        """The `threat`, for those who need a ball."""
        ball = self.threat(x, levels)
        assert isinstance(ball, Ball)
        return ball

    def rounded_inward(self, points: Tensor, x: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """(the points as possible rows, which are inside). One that is outside only by rounding moves towards ``x``."""
        points = self.domain.project(x, points) if self.is_ball else points
        inside, given = self.contains(points, x, levels), points
        for share in (1.0, 1 - _ROUNDING):
            if not self.is_ball or (inside.is_cpu and inside.all()):  # elsewhere, asking takes longer than the work
                break
            nearer = self.domain.project(x, torch.nextafter(torch.lerp(x, given, share), x))
            mended = ~inside & self.contains(nearer, x, levels)
            points, inside = torch.where(per_sample(mended, x), nearer, points), inside | mended
        return points, inside

    def contains(self, points: Tensor, x: Tensor, levels: Tensor | int = -1) -> Tensor:
        """[B] bool, measured in float64. A point with a NaN is never inside."""
        sizes = self.norm.size(points, x, self.domain)
        levels = levels if isinstance(levels, int) else levels.to(sizes.device)
        return (sizes <= constants((*self.reaches,), sizes.dtype, sizes.device)[levels]).to(x.device)

    def levels_of(self, sizes: Tensor) -> Tensor:
        """[B]: the first level whose ball holds a point of each size, or the number of levels."""
        return torch.searchsorted(constants((*self.reaches,), sizes.dtype, sizes.device), sizes.contiguous())

    @property
    def reaches(self) -> list[float]:
        """Each ε, with the tolerance for rounding."""
        return [eps and eps + TOLERANCE * (eps if self.domain.own_units else 1) for eps in map(float, self.eps)]


def as_images(x: Tensor) -> Tensor:
    """[B, C, H, W]. A row or a signal is an image of one line, and a clip's frames are further channels."""
    return x.flatten(1, -3) if x.ndim >= 4 else x.reshape(len(x), math.prod(x.shape[1:-1]), 1, x.shape[-1])


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """[B] as [B, 1, ...], to broadcast against the batch ``like``."""
    return values.view(-1, *[1] * (like.ndim - 1))


def squared_length(batch: Tensor) -> Tensor:
    return batch.square().sum(tuple(range(1, batch.ndim)), keepdim=True)


def unit_peak(batch: Tensor) -> Tensor:
    """Each sample scaled to a largest magnitude of 1. Zero stays zero."""
    largest = batch.abs().amax(tuple(range(1, batch.ndim)), keepdim=True)
    return batch / largest.masked_fill(largest == 0, 1)


def unit_length(batch: Tensor) -> Tensor:
    """Each sample scaled to an L2 length of 1, however tiny or huge it is. Zero stays zero."""
    batch = unit_peak(batch)
    return batch / squared_length(batch).sqrt().clamp_min(1)


def random_signs(images: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """[B, C, 1, width] of ±1."""
    return noise.signs((*images.shape[:2], 1, width), generator, images.device)


def random_window(images: Tensor, side: int, generator: torch.Generator) -> tuple[slice, ...]:
    """One square for the whole batch, so that changing it is a few operations on slices."""
    top, left = (int(torch.randint(size - side + 1, (), generator=generator)) for size in images.shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)
