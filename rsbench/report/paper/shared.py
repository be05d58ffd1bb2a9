"""What several sections of the report do alike."""

import pandas as pd

from rsbench.report.paper.data import ReportData
from rsbench.report.paper.layout import Cell, Picture
from rsbench.report.tables import with_spread


def eps_title(eps: float) -> str:
    return f"ε = {eps:.4g}" if eps else "Clean"


def over_seeds(rows: pd.DataFrame, keys: list[str], values: str, scale: float = 100, digits: int = 1) -> pd.Series:
    """Text such as ``91.2 ± 0.4``."""
    found = scale * rows.dropna(subset=values).groupby(keys)[values].agg(["mean", "std"])
    texts = [with_spread(mean, std, digits, " ± ") for mean, std in found.to_numpy()]
    return pd.Series(texts, found.index, dtype=object)


def by_eps(rows: pd.DataFrame, keys: list[str], values: str) -> pd.DataFrame:
    return over_seeds(rows, [*keys, "eps"], values).unstack("eps").fillna("")


def cells(table: pd.DataFrame) -> list[list[Cell]]:
    """With the index as the first columns."""
    return [[Cell(str(value)) for value in row] for row in table.reset_index().to_numpy()]


def whose(data: ReportData, name: str) -> str:
    return f"{name}: " * (len(data.sources) > 1)


def notes_of(data: ReportData, stage: str) -> list[str]:
    return [
        whose(data, source.name) + note
        for source in data.sources
        for note in source.stages.get(stage, {}).get("notes", ())
    ]


def pictures_of(data: ReportData, captions: dict[str, str]) -> list[Picture]:
    """The folders' own figures of these names."""
    return [
        Picture(
            name + f"_{place}" * (len(data.sources) > 1),
            whose(data, source.name) + caption,
            source.figures[f"{name}.png"],
            source.figures.get(f"{name}.pdf"),
        )
        for name, caption in captions.items()
        for place, source in enumerate(data.sources, 1)
        if f"{name}.png" in source.figures
    ]
