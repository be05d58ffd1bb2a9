"""The attacks that seek a wrong answer for a text."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.losses import Outputs
from rsbench.attacks.text.queries import CLEAN, Changes, Queries, Search, Subject
from rsbench.attacks.text.search import schedule_for, search
from rsbench.threats.text import Change

_MARGIN, _CLASSES = 0, 1  # the columns of the values: the goal's margin, and then each class's lead over the true one
_OTHER_CLASSES = 3  # that are followed at a time


def adaptive(context: AttackContext) -> None:
    """It goes up in the number of changes, so the first success of each text is at its smallest ε."""
    queries, most = Queries(context, partial(_values, context)), int(context.grid.eps[-1])
    schedule, seed = schedule_for(context), int(torch.randint(2**62, (), generator=context.generator))
    searches = {
        row: search(
            subject, schedule, most, partial(_nearest_classes, subject, most), np.random.default_rng([seed, row])
        )
        for row, subject in enumerate(queries.subjects)
        if subject.choices
    }
    _run(queries, searches)
    for row, subject in enumerate(queries.subjects):
        if sum(len(one) == 1 for one in subject.known) < sum(map(len, subject.choices)):
            context.counter.flag("untried_changes", context.rows[[row]], context.judge.level[row] > 0)


def greedy(context: AttackContext) -> None:
    """TextFooler's search (Jin et al. 2020), on the model's probabilities."""
    queries, most = Queries(context, partial(_values, context)), int(context.grid.eps[-1])
    _run(queries, {row: _greedy(subject, most) for row, subject in enumerate(queries.subjects) if subject.choices})


def _greedy(subject: Subject, most: int) -> Search:
    """Words are ranked by what their deletion gains. In that order, each gets its best variant, if that gains."""
    deletions = [frozenset([Change(own[0].start, own[0].stop, "")]) for own in subject.choices]
    yield [CLEAN, *deletions]
    values, chosen = [subject.known.pop(one)[_MARGIN] for one in deletions], CLEAN
    for place in np.argsort(np.negative(values), kind="stable"):
        yield (trials := [chosen | {change} for change in subject.choices[place]])
        chosen = max([chosen, *trials], key=lambda one: subject.known[one][_MARGIN])
        if len(chosen) == most:
            return


def _values(context: AttackContext, outputs: Outputs) -> Tensor:
    scores, truth = outputs.class_scores(), outputs.labels[:, None]
    leads = (scores - scores.gather(1, truth)).scatter(1, truth, -torch.inf)
    return torch.cat([context.oracle.margin(outputs).to(leads)[:, None], leads], 1)


def _nearest_classes(subject: Subject, most: int) -> list[int]:
    """The columns of the classes that would lead by most, if the gains of the single changes added up."""
    clean = subject.known[CLEAN][_CLASSES:]
    if len(clean) <= _OTHER_CLASSES + 1:
        return [_CLASSES + k for k in np.flatnonzero(clean > -1e29).tolist()]
    gains: dict[int, np.ndarray] = {}
    for changes, values in subject.known.items():
        for change in changes if len(changes) == 1 else ():
            gains[change.start] = np.maximum(gains.get(change.start, 0), values[_CLASSES:] - clean)
    reach = clean + np.sort([*gains.values()], 0)[::-1].cumsum(0)[:most]
    return (_CLASSES + np.lexsort([-reach[-1], (reach < 0).sum(0)])[:_OTHER_CLASSES]).tolist()


def _run(queries: Queries, searches: dict[int, Search]) -> None:
    """A search ends when the judge accepts one of its texts."""
    context = queries.context

    def offer(chosen: dict[int, Changes]) -> None:
        rows, sizes = context.rows[[*chosen]], torch.tensor([*map(len, chosen.values())], dtype=torch.float64)
        margins = torch.tensor([queries.subjects[row].known[one][_MARGIN] for row, one in chosen.items()])
        levels = context.grid.levels_of(sizes).to(rows)
        context.offer(rows, queries.points(chosen.items()), levels, margins.float().to(rows.device))
        context.flush(final=True)
        for row in rows[context.judge.level[rows] <= levels].tolist():
            del searches[row]

    for asked in queries.rounds(searches):
        found = {}
        for row, wanted in asked.items():
            subject = queries.subjects[row]
            best = max(filter(subject.allows, wanted), key=lambda one: subject.known[one][_MARGIN], default=CLEAN)
            if subject.known[best][_MARGIN] >= 0:
                found[row] = best
        if found:
            offer(found)
    if context.oracle.model.random:  # the judge's draws are other ones, so a text that fails ours may yet hold
        for level, eps in enumerate(context.grid.eps):
            if rows := [row for row in searches if context.judge.level[row] > level]:
                points = queries.points((row, queries.subjects[row].best(_MARGIN, int(eps))) for row in rows)
                context.judge.submit(context.rows[rows], points, torch.full_like(context.rows[rows], level))
