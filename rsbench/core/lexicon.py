"""The words of a text that an attacker may change, and the candidates that may replace each."""

import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self

from rsbench.core.digest import digest

WORDNET = "wordnet"


@cache
def _word() -> str:
    """Letters, digits and their accents, with apostrophes inside."""
    marks = "".join(chr(code) for code in range(sys.maxunicode // 8) if unicodedata.category(chr(code))[0] == "M")
    run = rf"\w[\w{marks}]*"
    return rf"{run}(?:['’]{run})*"


def plain_form(word: str) -> str:
    return word.lower().replace("’", "'")


@dataclass(frozen=True)
class Lexicon:
    source: str = WORDNET
    """That, or the hash of a user's table."""
    keep: tuple[str, ...] = ()
    look_up: Callable[[str], Sequence[str] | None] = field(default=lambda _: (), compare=False)
    """Is given the `plain_form` of a word."""
    table: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)

    @classmethod
    def of_table(cls, table: Mapping[str, Sequence[str]], keep: tuple[str, ...]) -> Self:
        return cls(digest(sorted(table.items())), keep, table.get, table)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """An entry such as "sci-fi" or "a lot" counts as one word."""
        word = re.compile(_word())
        phrases = sorted((one for one in (*self.table, *self.keep) if not word.fullmatch(one)), key=len, reverse=True)
        forms = [rf"(?<!\w){re.escape(one)}(?!\w)".replace("'", "['’]") for one in phrases]
        return re.compile("|".join([*forms, word.pattern]), re.IGNORECASE)

    def words_of(self, text: str) -> list[re.Match[str]]:
        """Without those that are kept."""
        return [found for found in self._pattern.finditer(text) if plain_form(found[0]) not in self.keep]

    def synonyms(self, word: str) -> list[str]:
        """In the word's own case."""
        found = self.look_up(plain_form(word)) or ()
        if word.isupper() and len(word) > 1:
            return [one.upper() for one in found]
        return [one[0].upper() + one[1:] for one in found] if word[0].isupper() else [*found]

    def recorded(self) -> dict[str, Any]:
        return {"source": self.source, "keep": [*self.keep]}
