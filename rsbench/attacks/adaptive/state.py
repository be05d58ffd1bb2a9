"""What ``adaptive`` knows of each sample at the largest ε that has not broken it."""

import torch
from torch import Tensor

from rsbench.attacks.best import Best
from rsbench.attacks.context import AttackContext
from rsbench.attacks.oracle import Response

MAX_TARGETS = 9
_VALUES_AT_ONCE = 2**23


class SearchState:
    """Every table has an entry for each row of the context. A *margin* is a target's class score less the truth's."""

    def __init__(self, context: AttackContext) -> None:
        self.context = context
        self.most_runs = max(len(context.x), _VALUES_AT_ONCE // context.x[0].numel())
        """Side by side. So memory stays in proportion to the shard."""
        self.level = torch.full_like(context.labels, len(context.grid) - 1)
        self._best = Best(context.x)
        (self.point,) = self._best.tables
        """Where the best margin was seen."""
        self.margins = context.x.new_full((len(context.x), context.oracle.model.n_classes), -torch.inf)
        """[n, N]: the best seen for each target."""
        self.has_many_classes = self.margins.shape[1] > MAX_TARGETS + 1 and context.goal.target_classes is None
        self.followed = context.labels.clone()
        """The target that the untargeted run ended on."""
        self.masked = torch.zeros_like(context.labels, dtype=torch.bool)
        """Where a gradient was zero, or a few random queries did better, so that a wide gap means little."""

    def move(self, rows: Tensor, levels: Tensor) -> None:
        """Go to other levels, at which nothing is known."""
        self.level[rows] = levels
        self.margins[rows] = self._best.values[rows] = -torch.inf

    def record(self, rows: Tensor, points: Tensor, response: Response) -> None:
        """A row may come several times."""
        margins = self.margins_of(response, rows)
        self._best.update(rows, margins.amax(1), points)
        self.margins.scatter_reduce_(0, rows[:, None].expand_as(margins), margins, "amax")

    def margins_of(self, response: Response, rows: Tensor) -> Tensor:
        """[B, N], with −inf for the true class and for a NaN."""
        truth = self.context.labels[rows, None]
        margins = (response.scores - response.scores.gather(1, truth)).to(self.margins).scatter(1, truth, -torch.inf)
        return margins.masked_fill(margins.isnan(), -torch.inf)

    def gap(self, rows: Tensor, targets: Tensor | None = None) -> Tensor:
        """How far the best margin is from 0: that of any target, or of each sample's one of ``targets`` [n]."""
        return -(self.margins[rows].amax(1) if targets is None else self.margins[rows, targets[rows]])

    def masked_gap(self, rows: Tensor) -> Tensor:
        return self.gap(rows).where(self.masked[rows], torch.inf)

    def promising_targets(self) -> Tensor:
        """[at most 9, n]: each sample's targets, by the best margin seen for them. A target is the only one."""
        if (targets := self.context.goal.target_classes) is not None:
            return targets[None]
        return self.margins.topk(min(MAX_TARGETS, self.margins.shape[1] - 1)).indices.T

    def is_unbroken(self, rows: Tensor) -> Tensor:
        """[B] bool: not yet broken at its level."""
        return self.context.judge.level[rows] > self.level[rows]

    def unbroken(self, rows: Tensor) -> Tensor:
        """Those of the rows that are unbroken, the nearest to breaking first."""
        rows = rows[self.is_unbroken(rows)]
        return rows[self.gap(rows).argsort(stable=True)]
