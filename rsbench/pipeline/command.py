"""What is known of a command before its stages say what they need, and what they may need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rsbench.config.request import Request
from rsbench.config.settings import check_kind
from rsbench.core.errors import InputError, unknown
from rsbench.inputs.in_memory import InMemory
from rsbench.models.external.loaders import FORMS, is_users, row_name
from rsbench.runners.options import CompetitorOptions
from rsbench.training.registry import Registry, default_names, registry_with


@dataclass(frozen=True)
class Command:
    """Making one checks the names of its models and their options. It loads no data or weights."""

    name: str
    request: Request
    device: str | None = None
    cache: Path | None = None
    """These two stand in for those of the settings."""
    is_dry: bool = False
    """Whether nothing may be trained. A model that is not stored then has random weights and an empty key."""
    is_estimate: bool = False
    most_checked: int | None = None
    """The samples on which users' models are compared with the store's records, if not all."""
    known_keys: dict[str, str] = field(default_factory=dict)
    """The keys that were found for users' models, which workers are told."""
    given: InMemory | None = None
    refreshed: Mapping[str, Any] = field(default_factory=dict)
    """The record of an earlier stage, if only its tables are to be brought up to date."""

    def __post_init__(self) -> None:
        if self.request.is_study:
            lists = ", ".join(self.request.combinations[0].choice)
            raise InputError(f"This takes one value of each setting, but got a list for {lists}.")
        settings = self.request.settings
        settings.grid()
        check_kind(settings)
        options = CompetitorOptions(settings.option_tables, self.registry)
        known = [*self.registry, *(config.name or row_name(config.factory) for config in settings.models)]
        for name in (*(settings.model or ()), settings.surrogate):
            if name and name in self.registry:
                options.of(name)
            elif name and name not in known and not is_users(name):
                raise unknown("model", name, known, FORMS)

    @cached_property
    def registry(self) -> Registry:
        return registry_with(self.request.settings.competitor or ())

    @property
    def competitors(self) -> list[str]:
        settings = self.request.settings
        names = settings.model or (() if settings.models or self.given else default_names(self.registry))
        return [name for name in names if name in self.registry]


@dataclass(frozen=True)
class Needs:
    """Of one stage, or of all the stages of a command."""

    competitors: Sequence[str] | None = None
    """Those of the command's that it takes, if not all."""
    users_models: bool = True
    surrogate: bool = False
    focal_sets: bool = False
    """Whether it chooses them itself."""
    scores: bool = False
    """Whether it reads the models' uncertainty."""
    samples: float = 0
    """The most test samples that it uses."""
    skipped_errors: tuple[type[InputError], ...] = ()
    """A user's model that cannot be loaded for one of these is left out."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Values in place of the defaults."""

    @classmethod
    def joined(cls, each: Sequence["Needs"]) -> Self:
        return cls(
            next((one.competitors for one in each if one.competitors is not None), None),
            all(one.users_models for one in each),
            any(one.surrogate for one in each),
            any(one.focal_sets for one in each),
            any(one.scores for one in each),
            max(one.samples for one in each),
            tuple(error for one in each for error in one.skipped_errors),
            {name: value for one in each for name, value in one.settings.items()},
        )
