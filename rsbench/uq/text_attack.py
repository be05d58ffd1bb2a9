"""The attack on the uncertainty scores of texts. One search serves all scores, and every ε."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from rsbench.attacks.context import AttackContext
from rsbench.attacks.text.queries import Queries, Subject
from rsbench.attacks.text.search import schedule_for, search
from rsbench.uq.attack import ScoreAttack


@dataclass
class TextScoreAttack(ScoreAttack):
    def __call__(self, context: AttackContext) -> None:
        self._begin(context)
        goal, most = self.goal, int(context.grid.eps[-1])
        oracle = replace(context.oracle, features_of=goal.scores.layer_for(goal.names))
        queries, limits = Queries(replace(context, oracle=oracle), goal.margins), self._stops.amax(0).cpu().numpy()

        def open_columns(subject: Subject) -> list[int]:
            return np.flatnonzero(np.max([*subject.known.values()], 0) <= limits).tolist()

        seed = int(torch.randint(2**62, (), generator=context.generator))
        searches = {
            row: search(
                one, schedule_for(context), most, partial(open_columns, one), np.random.default_rng([seed, row])
            )
            for row, one in enumerate(queries.subjects)
            if one.choices
        }
        for _ in queries.rounds(searches):
            pass
        for self._level, eps in enumerate(context.grid.eps):
            for column in range(len(goal.names)):
                best = {row: queries.subjects[row].best(column, int(eps)) for row in searches}
                smaller = context.grid.eps[self._level - 1] if self._level else 0
                if news := {row: changes for row, changes in best.items() if len(changes) > smaller}:
                    rows = context.rows[[*news]]
                    context.judge.submit(
                        rows, queries.points(news.items()), torch.full_like(rows, self._level), [column]
                    )
            self._keep_witnesses()
