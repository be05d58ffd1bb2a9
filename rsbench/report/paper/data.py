"""All that a report is made from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from rsbench.report.layout import Picture
from rsbench.report.tables import joined_notes


class Example(NamedTuple):
    model: str
    attack: str
    eps: float
    label: str
    clean: Tensor
    """[C, H, W], as is ``attacked``."""
    attacked: Tensor
    changes: str = ""
    """Of a table's row, the cells that differ; of a text, the text with its changes marked."""
    answer: str = ""
    """The wrong one. The attacks on uncertainty and the proofs do not record theirs."""
    confidence: tuple[float, float] = (math.nan, math.nan)
    """The probabilities of the clean and of the wrong answer."""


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
    shows_examples: bool = True

    @property
    def norm(self) -> str:
        return next(stage["settings"]["norm"] for stage in self.stages.values() if "eps" in stage)


@dataclass(frozen=True)
class ReportData:
    """Of the folders of one norm."""

    sources: list[Source]
    names: Mapping[str, str] = field(default_factory=dict)
    """What each model is called."""
    baseline: str | None = None

    def called(self, model: str) -> str:
        return self.names.get(model, model)

    def table(self, name: str) -> pd.DataFrame:
        """Of all the folders, with the models' display names; empty if none has it."""
        parts = [source.tables[name] for source in self.sources if name in source.tables]
        return pd.concat([part.assign(model=part["model"].map(self.called)) for part in parts] or [pd.DataFrame()])

    def stage(self, name: str) -> dict[str, Any] | None:
        """The first record of it. The folders agree on its data and threat."""
        return next((source.stages[name] for source in self.sources if name in source.stages), None)

    def whose(self, name: str) -> str:
        return f"{name}: " if len(self.sources) > 1 else ""

    def notes(self, stage: str) -> list[str]:
        """Each sentence once, after the display names of the models that it is said of."""
        return [
            self.whose(source.name) + note
            for source in self.sources
            for note in joined_notes(source.stages.get(stage, {}).get("notes", ()), self.called)
        ]

    def pictures(self, captions: dict[str, str]) -> list[Picture]:
        """The folders' own figures of these names."""
        return [
            Picture(
                name + (f"_{place}" if len(self.sources) > 1 else ""),
                self.whose(source.name) + caption,
                source.figures[f"{name}.png"],
                source.figures.get(f"{name}.pdf"),
            )
            for name, caption in captions.items()
            for place, source in enumerate(self.sources, 1)
            if f"{name}.png" in source.figures
        ]
