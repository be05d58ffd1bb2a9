"""All that a report is made from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from rsbench.report.paper.layout import Picture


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

    def whose(self, name: str) -> str:
        return f"{name}: " * (len(self.sources) > 1)

    def notes(self, stage: str) -> list[str]:
        return [
            self.whose(source.name) + note
            for source in self.sources
            for note in source.stages.get(stage, {}).get("notes", ())
        ]

    def pictures(self, captions: dict[str, str]) -> list[Picture]:
        """The folders' own figures of these names."""
        return [
            Picture(
                name + f"_{place}" * (len(self.sources) > 1),
                self.whose(source.name) + caption,
                source.figures[f"{name}.png"],
                source.figures.get(f"{name}.pdf"),
            )
            for name, caption in captions.items()
            for place, source in enumerate(self.sources, 1)
            if f"{name}.png" in source.figures
        ]
