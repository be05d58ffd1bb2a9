"""Changes of a text. Up to ε of its words each become one of their variants; all else stays as it is.

The parameters are the changed text itself, so the judge measures the very string that the model is given.
"""

import math
import string
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.core.choices import Kind
from rsbench.core.domain import Domain
from rsbench.core.lexicon import Lexicon
from rsbench.core.texts import decoded, encoded
from rsbench.threats.base import Threat

_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_AROUND = ((0, -1), (0, 1), (-1, 0), (-1, 1), (1, -1), (1, 0))  # each row lies half a key right of the one above
_KEYS = {(row, column): key for row, keys in enumerate(_KEYBOARD) for column, key in enumerate(keys)}
NEIGHBOURS = {
    key: "".join(_KEYS.get((row + down, column + across), "") for down, across in _AROUND)
    for (row, column), key in _KEYS.items()
}


class Change(NamedTuple):
    start: int
    stop: int
    word: str
    """What takes the place of those characters."""


def changed(text: str, changes: Iterable[Change]) -> str:
    """No two ``changes`` are of the same word."""
    parts, end = [], 0
    for start, stop, word in sorted(changes):
        parts += [text[end:start], word]
        end = stop
    return "".join([*parts, text[end:]])


def count_of(choices: list[list[Change]], size: int) -> int:
    """How many ways there are to change exactly so many words."""
    counts = [1] + [0] * size
    for own in choices:
        for k in range(size, 0, -1):
            counts[k] += len(own) * counts[k - 1]
    return counts[size]


def every_way(choices: list[list[Change]], size: int) -> Iterator[tuple[Change, ...]]:
    for words in combinations(choices, size):
        yield from product(*words)


class TextThreat(Threat):
    takes_text = is_count = True
    default_grid, default_eps = "0:3", "3"

    @staticmethod
    @abstractmethod
    def variants(word: str, lexicon: Lexicon) -> Iterable[str]:
        """What the word may become."""

    @classmethod
    def choices(cls, text: str, domain: Domain) -> list[list[Change]]:
        """The changes of each word that has any, from left to right."""
        assert domain.lexicon
        found = (
            [
                Change(*word.span(), one)
                for one in dict.fromkeys(cls.variants(word[0], domain.lexicon))
                if one != word[0]
            ]
            for word in domain.lexicon.words_of(text)
        )
        return [*filter(None, found)]

    @classmethod
    def why_unsupported(cls, eps: float, shape: tuple[int, ...], kind: Kind, domain: Domain) -> str:
        return (
            f"ε = {eps:g} is no whole number. For texts it counts the changed words, as in --eps 0:3" if eps % 1 else ""
        )

    @classmethod
    def size(cls, z: Tensor, x: Tensor, domain: Domain) -> Tensor:
        sizes = [cls._fewest_changes(*pair, domain) for pair in zip(decoded(x), decoded(z), strict=True)]
        return torch.tensor(sizes, dtype=torch.float64)

    @classmethod
    def _fewest_changes(cls, text: str, other: str, domain: Domain) -> float:
        """Word by word, it keeps the fewest changes that lead to each beginning of ``other``."""
        fewest, end = {0: 0}, 0
        for own in cls.choices(text, domain) if text != other else ():
            (start, stop, _), further = own[0], dict[int, int]()
            for (place, count), (word, cost) in product(
                fewest.items(), [(text[start:stop], 0), *((change.word, 1) for change in own)]
            ):
                if other.startswith(part := text[end:start] + word, place):
                    further[place + len(part)] = min(count + cost, further.get(place + len(part), count + cost))
            fewest, end = further, stop
        return min((count for place, count in fewest.items() if other[place:] == text[end:]), default=math.inf)

    def sample(self, generator: torch.Generator) -> Tensor:
        texts = []
        for text, count in zip(decoded(self.origin), self.radius.flatten().tolist(), strict=True):
            choices = self.choices(text, self.domain)
            words = [choices[k] for k in torch.randperm(len(choices), generator=generator)[: int(count)]]
            texts.append(changed(text, [own[torch.randint(len(own), (), generator=generator)] for own in words]))
        return encoded(texts, self.origin.shape[-1]).to(self.origin)


class Words(TextThreat):
    symbol = "words"
    allows = "replace up to {} words by synonyms"

    @staticmethod
    def variants(word: str, lexicon: Lexicon) -> Iterable[str]:
        return lexicon.synonyms(word)


class Typos(TextThreat):
    """A letter is swapped with the next, dropped, inserted, or replaced by a neighbouring key (Pruthi et al. 2019)."""

    symbol = "typos"
    allows = "make up to {} typos"

    @staticmethod
    def variants(word: str, lexicon: Lexicon) -> Iterable[str]:
        return _typos(word)


@lru_cache(maxsize=2**14)
def _typos(word: str) -> tuple[str, ...]:
    """Digits are left alone. What is inserted is a letter from a to z, or a letter of the word twice."""
    found, letters = [], string.ascii_uppercase if word.isupper() and len(word) > 1 else string.ascii_lowercase
    for k, letter in enumerate(word):
        if letter.isalpha():
            before, after, keys = word[:k], word[k + 1 :], NEIGHBOURS.get(letter.lower(), "")
            found += [before + key + after for key in ("", 2 * letter, *(keys.upper() if letter.isupper() else keys))]
            if after[:1].isalpha():
                found.append(before + after[0] + letter + after[1:])
            if keys:
                found += [word[:place] + key + word[place:] for place in (k, k + 1) for key in letters]
    return tuple(dict.fromkeys(found))
