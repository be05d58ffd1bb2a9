"""The one place where a sample becomes broken."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rsbench.attacks.tally import Tally
from rsbench.core.classifier import Classifier, decide
from rsbench.core.compute import Batcher
from rsbench.core.threat import Threat

JUDGE_VERSION = 1
CHANCES = 3  # for each sample and ε of a random model, so that luck does not add up


def deployed_log_probs(model: Classifier, x: Tensor, draws: int, batcher: Batcher) -> Tensor:
    """[B, N] float64: what the model answers in use. Clean accuracy, the judge and `verify` all ask this."""
    return batcher.map(lambda part: (model.log_probs(model.deployed_outputs(part, draws)),), x)[0]


class Judge:
    """Accepts a point only if it lies inside the threat and the deployed model gets it wrong.

    A *row* is a sample of ``x``, and a *level* is a place in ``grid``, whose ε ascend. No call names a row twice.
    """

    def __init__(
        self,
        model: Classifier,
        x: Tensor,
        labels: Tensor,
        grid: Sequence[Threat],
        draws: int,
        batcher: Batcher,
        tally: Tally,
    ) -> None:
        self._model, self._x, self._labels, self._grid = model, x, labels, grid
        self._draws, self._batcher, self._tally = draws if model.random else 1, batcher, tally
        self._submitted = labels.new_zeros(len(x), len(grid))
        self.accepted = torch.zeros_like(self._submitted, dtype=torch.bool)
        """[n, E]: where a point was accepted."""
        self.level = torch.full_like(labels, len(grid))
        """[n]: the lowest level at which each sample is broken, or E."""
        self.witnesses = x.clone()
        """The point accepted at that level."""
        self.found_at = torch.zeros_like(labels)
        """[n]: the passes spent on the whole shard when each sample first broke."""

    def chances(self, rows: Tensor, levels: Tensor) -> Tensor:
        """How many more points will be heard. A deterministic model never runs out."""
        return CHANCES - self._submitted[rows, levels] * self._model.random

    def submit(self, rows: Tensor, points: Tensor, levels: Tensor) -> Tensor:
        """[B] bool: which points are accepted."""
        points = points.detach().to(self._x)
        verdict = self.chances(rows, levels) > 0
        for level in levels.unique().tolist():
            at = levels == level
            verdict[at] &= self._grid[level].contains(points[at], self._x[rows[at]])
        heard = verdict.nonzero()[:, 0]
        if len(heard):
            self._submitted[rows[heard], levels[heard]] += 1
            verdict[heard] = self._wrong(rows[heard], points[heard])
            self._record(rows[verdict], points[verdict], levels[verdict])
        return verdict

    def _wrong(self, rows: Tensor, points: Tensor) -> Tensor:
        log_probs = deployed_log_probs(self._model, points, self._draws, self._batcher)
        self._tally.count(forwards=len(rows) * self._draws)
        self._tally.flag("nan_output", rows, log_probs.isnan().any(1).to(rows.device))
        return decide(log_probs).to(rows.device) != self._labels[rows]

    def _record(self, rows: Tensor, points: Tensor, levels: Tensor) -> None:
        self.accepted[rows, levels] = True
        self.found_at[rows[self.level[rows] == len(self._grid)]] = self._tally.passes
        lower = levels < self.level[rows]
        self.witnesses[rows[lower]] = points[lower]
        self.level[rows[lower]] = levels[lower]
