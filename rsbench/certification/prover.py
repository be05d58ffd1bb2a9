"""The proof of one sample: CROWN, tuned slopes, branch and bound, and MILP, each on what the last has left."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.certification import milp
from rsbench.certification.branch import Search
from rsbench.certification.crown import Crown
from rsbench.certification.decisions import decision_of, traceable
from rsbench.certification.problem import MOST_WEIGHTS, TooLarge, reduce
from rsbench.certification.region import Region
from rsbench.certification.rounding import Overflow
from rsbench.certification.trace import NotCertifiable, trace
from rsbench.core.classifier import Classifier
from rsbench.core.compute import full_precision
from rsbench.core.deadline import Deadline, TimeUp
from rsbench.core.seeds import make_generator
from rsbench.threats import ThreatGrid

METHODS = ("", "crown", "tuned-slopes", "branch-and-bound", "milp", "trees", "enumeration")
"""The store has their places, so a new one goes at the end."""
_CHECKED_POINTS, _CLASSES = 3, 64  # the latter are bounded at a time
_LEAST_MARGIN, _ROUNDING_FACTOR, _MOST_DIFFERENCE = 1e-5, 10, 1e-3  # the first and last as shares of the scores
_RANGE = 60  # of log-probabilities that float32 holds in full precision
_TIGHTENING_SHARE, _BRANCHING_SHARE = 1 / 3, 1 / 4  # of the time that is left; the latter if MILP follows
Refutes = Callable[[Tensor, int], bool]
"""Submits a point [1, ...] at a level, and says whether the judge accepted it."""


@dataclass
class Proof:
    level: int = -1
    """The highest that is proved."""
    method: str = ""


class Prover:
    """Making one traces the model at ``x`` [1, ...], and refuses what cannot be bounded."""

    def __init__(self, model: Classifier, x: Tensor) -> None:
        self.scores = decision_of(model)
        self.graph = trace(decision_of(traceable(model)), x)
        self.key = self.graph.key

    @torch.no_grad()
    def margin(self, x: Tensor, grid: ThreatGrid, level: int) -> float:
        """By how much the true class must lead, so that no softmax ties it. Also checks the graph against the model."""
        threat = grid.around(x.repeat_interleave(_CHECKED_POINTS, 0), level)
        points = torch.cat([x, threat.random_corner(make_generator("margin"))])
        with full_precision(x.device):
            theirs = self.scores(points).cpu().double()
        ours = torch.stack([self.graph(point) for point in points.cpu().double()])
        scale = max(1.0, float(ours.abs().max()))
        if self.graph.lacks_softmax:
            theirs, ours = theirs.log().clamp_min(-_RANGE), ours.log_softmax(1).clamp_min(-_RANGE)
        difference = float(((theirs - ours).amax(1) - (theirs - ours).amin(1)).max())
        if not difference <= _MOST_DIFFERENCE * scale:
            raise NotCertifiable(f"its class scores differ by {difference:.2g} from those of its traced graph")
        return _LEAST_MARGIN * scale + _ROUNDING_FACTOR * difference

    @torch.no_grad()
    def prove(self, x: Tensor, label: int, grid: ThreatGrid, levels: range, seconds: float, refutes: Refutes) -> Proof:
        """CROWN halves the ``levels``. The costlier methods then go up from the first that it has left."""
        margin, deadline, proof = self.margin(x, grid, levels[-1]), Deadline(seconds), Proof(levels[0] - 1)
        failed = levels.stop

        def bounded(level: int) -> tuple[Crown, Tensor]:
            crown = Crown(self.graph, Region.around(x, grid, level), deadline)
            return crown, _open_classes(crown, label, margin)

        with contextlib.suppress(TimeUp, TooLarge, Overflow):
            while failed - proof.level > 1:
                crown, left = bounded(level := (proof.level + failed) // 2)
                if len(left):
                    failed, first = level, (crown, left)
                else:
                    proof = Proof(level, "crown")
            for level in range(failed, levels.stop):
                crown, left = first if level == failed else bounded(level)
                submit = partial(_submit, refutes, crown.region, level)
                if not (method := _solved(crown, _leads(crown, label, left), margin, submit) if len(left) else "crown"):
                    break
                proof = Proof(level, method)
        return proof


def _leads(crown: Crown, label: int, others: Tensor) -> Tensor:
    """[others, N]: the weights of the class scores that give the true class's lead over each of the ``others``."""
    if len(others) * (count := crown.graph.nodes[-1].size) > MOST_WEIGHTS:
        raise TooLarge
    return (F.one_hot(torch.tensor(label), count) - F.one_hot(others, count)).double()


def _open_classes(crown: Crown, label: int, margin: float) -> Tensor:
    """Those that the true class is not shown to lead by the margin."""
    crown.deadline.check()
    low, high = (bound.flatten() for bound in crown.bounds[crown.graph.nodes[-1]])
    others = (~(low[label] - high > margin) & (torch.arange(len(high)) != label)).nonzero()[:, 0]
    if not len(others):
        return others
    return torch.cat([some[~(crown.lowest(_leads(crown, label, some)) > margin)] for some in others.split(_CLASSES)])


def _submit(refutes: Refutes, region: Region, level: int, offset: Tensor) -> bool:
    return refutes(region.point(offset), level)


def _solved(crown: Crown, leads: Tensor, margin: float, refutes: Callable[[Tensor], bool]) -> str:
    """The method that proves these ``leads`` to stay above the margin, if any does."""
    reduced, deadline = reduce(crown, leads), crown.deadline
    reduced.constants.sub_(margin)
    search, method = Search(reduced, refutes), "tuned-slopes"
    search.tune(deadline)
    if not search.is_over:
        with contextlib.suppress(TimeUp):
            search.tighten(deadline.share(_TIGHTENING_SHARE))
        search.tune(deadline)
    has_milp = milp.suits(search.reduced)
    if not search.is_over:
        method = "branch-and-bound"
        with contextlib.suppress(TimeUp):
            search.branch(deadline.share(_BRANCHING_SHARE if has_milp else 1))
    if search.is_over or not has_milp:
        return method * (not len(search.constants) and not search.is_refuted)
    for objective in range(len(search.constants)):
        deadline.check()
        is_proved, offset = milp.solve(search.reduced, objective, deadline.left)
        if offset is not None:
            refutes(offset)
        if not is_proved:
            return ""
    return "milp"
