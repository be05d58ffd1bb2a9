"""How a user's module is to be fed and read, and the layer that feeds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.code_digest import code_digest
from rsbench.core.deadline import QueryBudget
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.data.given_values import GivenValues
from rsbench.data.layout import Layout
from rsbench.data.units import OwnUnits, Scale
from rsbench.models.backbones import Standardise

Loss = Callable[[Tensor, Tensor], Tensor]
_ALWAYS_RECORDED = ("mean", "std", "output_key")


@dataclass(frozen=True)
class ModelSpec:
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    output_key: str | None = None
    output: str | None = None
    focal_sets: tuple[tuple[int, ...], ...] | None = None
    """The classes of each output."""
    threshold: float | None = None
    input_size: tuple[int, ...] | None = None
    loss: Loss | None = None
    is_array: bool | None = None
    """Whether its inputs are no images, and are handed on as they are."""
    scale: Scale | None = None
    """Of a table that it takes in the file's own units."""
    reject_class: int | None = None
    reject_above: float | None = None
    reject_by: str | None = None
    scores: Mapping[str, Callable[[Any], Any]] | None = None
    """The user's uncertainties, each [B], from whatever the module returns."""
    channels_last: bool | None = None
    """Whether it takes images as [B, H, W, C]."""
    given: GivenValues | None = None
    layout: Layout | None = None
    is_text: bool | None = None
    max_tokens: int | None = None
    budget: QueryBudget | None = field(default=None, compare=False)

    def recorded(self) -> dict[str, Any]:
        """For the manifest, and for the key of stored results, which a field that is not set must not change."""
        values = vars(self) | {"loss": getattr(self.loss, "__name__", type(self.loss).__name__) if self.loss else None}
        if self.scores:
            values |= {"score": ",".join(map(code_digest, self.scores.values())), "score_name": ",".join(self.scores)}
        values |= {"scores": None, "given": None, "budget": None}
        values["layout"] = digest(self.layout.recorded()) if self.layout and not self.layout.is_plain else None
        return {name: value for name, value in values.items() if value is not None or name in _ALWAYS_RECORDED}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Without the functions, the given values and the layout."""
        left_out = ("loss", "scores", "layout")
        return cls(**{one.name: record.get(one.name) for one in fields(cls) if one.name not in left_out})


@dataclass
class Calls:
    """The samples that have gone through a model and its copies."""

    forwards: int = 0
    backwards: int = 0
    budget: QueryBudget = field(default_factory=QueryBudget)

    def add(self, forwards: int) -> None:
        self.budget.spend(forwards)
        self.forwards += forwards

    def __deepcopy__(self, _: object) -> Self:
        return self


class InputAdapter(nn.Module):
    """Resizing, grey to RGB and standardising. They act inside the model, so ε bounds the data's own pixels."""

    def __init__(self, spec: ModelSpec, shape: tuple[int, ...], to_rgb: bool = False) -> None:
        super().__init__()
        self.units, self.channels_last = OwnUnits(spec.scale, spec.given, spec.layout), spec.channels_last
        self.calls = Calls(budget=spec.budget or QueryBudget())
        self.is_text = spec.is_text
        if spec.is_text and (spec.mean or spec.std):
            raise InputError("--mean and --std standardise numbers, and these inputs are texts. Leave them out.")
        channels, *others = (len(spec.layout.columns),) if spec.layout else shape
        if spec.is_array and spec.input_size:
            raise InputError("--input-size resizes images, and these inputs are none. Leave it out.")
        self.to_rgb = (
            not spec.is_array and channels == 1 and (to_rgb or 3 in (len(spec.mean or ()), len(spec.std or ())))
        )
        self.size = spec.input_size and (spec.input_size[0], spec.input_size[-1])
        channels = 3 if self.to_rgb else channels
        for flag, values in (("--mean", spec.mean), ("--std", spec.std)):
            if values and len(values) not in (1, channels):
                raise InputError(
                    f"{flag} has {len(values)} values for inputs with {channels} channels. Give 1 or {channels}. The "
                    "channels are the first axis of a sample; if yours come last, move them there."
                )
            if values and max(values) > 2 and not spec.is_array:
                raise InputError(
                    f"{flag} {max(values):g} looks like grey levels, but pixels are in [0, 1]. Divide it by 255."
                )
        self.standardises = scaled = bool(spec.mean or spec.std)
        self.standardise = Standardise(spec.mean or [0.0], spec.std or [1.0], len(others)) if scaled else nn.Identity()

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        x = self.units(x, dtype)
        if self.size and self.size != x.shape[2:]:
            x = F.interpolate(x, self.size, mode="bilinear", antialias=x.shape[2] > self.size[0])
        x = self.standardise(x.repeat(1, 3, 1, 1) if self.to_rgb else x)
        return x.movedim(1, -1).contiguous() if self.channels_last else x
