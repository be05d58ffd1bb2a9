"""The search of one text for the highest values: single changes first, and then ever larger sets of them.

A set's value is predicted as that of a smaller set plus the gain of one change alone. That is exact for a bag of words.
For other models it is the order in which the sets are tried.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from rsbench.attacks.context import AttackContext
from rsbench.attacks.text.queries import CLEAN, Changes, Search, Subject
from rsbench.core.choices import Effort
from rsbench.threats.text import Words

Open = Callable[[], list[int]]
"""The columns of the values that are still worth raising."""
_FIRST_ROUND, _ROUND = 8, 4  # single changes; larger sets


class TextSchedule(NamedTuple):
    singles: int
    """The most single changes, beyond one for each word."""
    parents: int
    """The best smaller sets that are extended."""
    patience: int
    """The rounds of one size that may fail to find a better set."""


SCHEDULES: dict[Effort, TextSchedule] = {
    "quick": TextSchedule(64, 2, 1),
    "standard": TextSchedule(1024, 8, 10),
    "thorough": TextSchedule(2**20, 32, 50),
}


def schedule_for(context: AttackContext) -> TextSchedule:
    """A word has few synonyms, and all are tried unless the effort is quick. Its typos are hundreds."""
    schedule = SCHEDULES[context.config.effort]
    is_exhaustive = context.grid.norm is Words and context.config.effort != "quick"
    return schedule._replace(singles=SCHEDULES["thorough"].singles) if is_exhaustive else schedule


def search(
    subject: Subject, schedule: TextSchedule, most: int, open_columns: Open, order: np.random.Generator
) -> Search:
    yield from _singles(subject, schedule.singles, open_columns, order)
    for size in range(2, min(most, len(subject.choices)) + 1):
        yield from _sets(subject, schedule, size, open_columns)


def _singles(subject: Subject, most: int, open_columns: Open, order: np.random.Generator) -> Search:
    """One change of each word; then more of those words whose changes have gained most."""
    left = [[own[k] for k in order.permutation(len(own))] for own in subject.choices]
    tried = [[frozenset([own.pop()])] for own in left]
    yield [CLEAN, *(own[0] for own in tried)]
    count = _FIRST_ROUND
    while most > 0 and any(left) and (columns := open_columns()):
        highest = np.array([np.max([subject.known[one][columns] for one in own], 0) for own in tried])
        ranks = 1 + (-highest).argsort(0, kind="stable").argsort(0).min(1)
        # The word of rank r gets 1/r² of the tries of the best.
        turns = [
            ((len(tried[k]) + j) * ranks[k] ** 2, k) for k, own in enumerate(left) for j in range(min(len(own), count))
        ]
        wanted = []
        for _, k in sorted(turns)[: min(count, most)]:
            wanted.append(frozenset([left[k].pop()]))
            tried[k].append(wanted[-1])
        yield wanted
        most, count = most - count, 2 * count


def _sets(subject: Subject, schedule: TextSchedule, size: int, open_columns: Open) -> Search:
    orders = {column: _promising(subject, column, size, schedule.parents) for column in open_columns()}
    failures, best = dict.fromkeys(orders, 0), dict.fromkeys(orders, -np.inf)
    while columns := [one for one in open_columns() if failures.get(one, np.inf) < schedule.patience]:
        wanted = {column: [*islice(orders[column], _ROUND)] for column in columns}
        yield [one for own in wanted.values() for one in own]
        for column, own in wanted.items():
            highest = max((subject.known[one][column] for one in own), default=-np.inf)
            failures[column] += highest <= best[column]
            best[column] = max(best[column], highest)


def _promising(subject: Subject, column: int, size: int, most_parents: int) -> Iterator[Changes]:
    """Untried sets of this size, the best predicted first."""
    known = {changes: values[column] for changes, values in subject.known.items()}
    gains = {next(iter(one)): value - known[CLEAN] for one, value in known.items() if len(one) == 1}
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    parents = sorted((one for one in known if len(one) == size - 1), key=known.__getitem__, reverse=True)
    predicted: dict[Changes, float] = {}
    for parent in parents[:most_parents]:
        taken = {change.start for change in parent}
        for change in (one for one in ranked if one.start not in taken):
            value = known[parent] + gains[change]
            predicted[parent | {change}] = max(value, predicted.get(parent | {change}, value))
    yield from sorted(predicted, key=predicted.__getitem__, reverse=True)
