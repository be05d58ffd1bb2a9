"""The parts of a report, in no particular format. All text is plain; each format escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Cell(NamedTuple):
    text: str
    mark: str = ""
    """A superscript."""
    bold: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    labels: int = 1
    """The first columns, which hold words; the others hold numbers."""
    folded: bool = False
    """Whether HTML shows it only on request."""

    @property
    def has_marks(self) -> bool:
        """They get columns of their own, so that the numbers stay aligned."""
        return any(cell.mark for row in self.rows for cell in row)


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes | None = None
    folded: bool = False


class Callout(NamedTuple):
    title: str
    word: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    findings: Sequence[Callout] = ()
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    notes: Sequence[str] = ()
