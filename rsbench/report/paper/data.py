"""All that a report is made from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor


class Example(NamedTuple):
    model: str
    attack: str
    eps: float
    label: str
    clean: Tensor
    """[C, H, W], as is ``attacked``."""
    attacked: Tensor


@dataclass
class Source:
    """One run folder."""

    name: str
    stages: dict[str, dict[str, Any]]
    """The manifest's records."""
    tables: dict[str, pd.DataFrame]
    """By the CSV file's name, without its suffix."""
    figures: dict[str, bytes]
    """By file name."""
    focal_sets: dict[str, Any] | None = None
    examples: list[Example] = field(default_factory=list)


@dataclass(frozen=True)
class ReportData:
    sources: list[Source]

    def table(self, name: str) -> pd.DataFrame:
        """Of all the folders; empty if none has it."""
        return pd.concat([source.tables[name] for source in self.sources if name in source.tables] or [pd.DataFrame()])

    def stage(self, name: str) -> dict[str, Any] | None:
        """The first record of it. The folders agree on its data and threat."""
        return next((source.stages[name] for source in self.sources if name in source.stages), None)
