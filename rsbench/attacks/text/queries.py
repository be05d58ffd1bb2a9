"""The searches of many texts side by side: their strings share batches, and none is asked about twice."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.losses import Outputs
from rsbench.core.texts import decoded, encoded
from rsbench.data.tokens import Tokeniser
from rsbench.threats.text import Change, TextThreat, changed

Changes = frozenset[Change]
Search = Generator[list[Changes], None, None]
"""Yields what it wants to know, and then finds the answers in its `Subject`."""
CLEAN: Changes = frozenset()
_BATCH_TOKENS = 2048  # on a CPU, larger batches fall out of the cache


@dataclass
class Subject:
    """One text under attack."""

    text: str
    choices: list[list[Change]]
    """Of each word that may change, and that the model reads."""
    known: dict[Changes, np.ndarray] = field(default_factory=dict)
    """The values of each set of changes that was asked about. Higher is better for the attacker."""

    def allows(self, changes: Changes) -> bool:
        """A search may also ask about texts outside the threat."""
        return changes <= self._every

    @cached_property
    def _every(self) -> set[Change]:
        return {change for own in self.choices for change in own}

    def best(self, column: int, most: int) -> Changes:
        """Among those of at most so many changes."""
        return max((one for one in self.known if len(one) <= most), key=lambda one: self.known[one][column])


class Queries:
    """``read`` gives the values [B, C] of a pass. A random model keeps its draws, or noise would swamp the search."""

    def __init__(self, context: AttackContext, read: Callable[[Outputs], Tensor]) -> None:
        assert issubclass(context.grid.norm, TextThreat)
        self.context, self._read, self._draws = context, read, context.oracle.fresh_draws()
        found = (getattr(part, "tokeniser", None) for part in context.oracle.model.modules())
        self._tokeniser = next((one for one in found if isinstance(one, Tokeniser)), None)
        self.subjects, self._answers = list[Subject](), dict[tuple[int, str], np.ndarray]()
        for row, text in enumerate(decoded(context.x)):
            first, last = self._tokeniser.read_part(text) if self._tokeniser else (0, len(text))
            every = context.grid.norm.choices(text, context.grid.domain)
            choices = [own for own in every if first < own[0].stop and own[0].start < last]
            context.counter.flag("past_length_limit", context.rows[[row]], len(choices) < len(every))
            context.counter.flag("no_candidates", context.rows[[row]], not choices)
            self.subjects.append(Subject(text, choices))

    def rounds(self, searches: dict[int, Search]) -> Iterator[Mapping[int, list[Changes]]]:
        """Gives what each row's search has just asked about. The caller ends one by removing it from ``searches``."""
        while asked := {row: wanted for row, search in searches.items() if (wanted := next(search, None)) is not None}:
            texts = {
                (row, changes): (row, changed(self.subjects[row].text, changes))
                for row, wanted in asked.items()
                for changes in wanted
            }
            self._ask([one for one in dict.fromkeys(texts.values()) if one not in self._answers])
            for (row, changes), one in texts.items():
                self.subjects[row].known[changes] = self._answers[one]
            yield asked

    def points(self, chosen: Iterable[tuple[int, Changes]]) -> Tensor:
        texts = [changed(self.subjects[row].text, changes) for row, changes in chosen]
        return encoded(texts, self.context.x.shape[-1]).to(self.context.x)

    def _ask(self, wanted: list[tuple[int, str]]) -> None:
        """In order of length, so that a batch holds little padding."""
        context, texts, oracle = self.context, [text for _, text in wanted], self.context.oracle
        lengths = np.array(self._tokeniser.lengths(texts) if self._tokeniser and texts else [*map(len, texts)])
        order = lengths.argsort(kind="stable")[::-1]
        while len(order):
            size = oracle.batcher.size
            if self._tokeniser and context.x.is_cpu:
                size = min(size, max(1, _BATCH_TOKENS // max(1, lengths[order[0]])))
            batch, order = [wanted[k] for k in order[:size]], order[size:]
            x, rows = encoded([text for _, text in batch]).to(context.x), context.rows[[row for row, _ in batch]]
            values = oracle.values(x, rows, self._read, self._draws).cpu().double().nan_to_num(-1e30, 1e30, -1e30)
            self._answers.update(zip(batch, values.numpy(), strict=True))
