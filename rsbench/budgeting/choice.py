"""Choosing the K compound sets, grown by size from the best smaller ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy
import torch
from torch import Tensor

from rsbench.budgeting.confusion import Confusion
from rsbench.budgeting.geometry import ClassGaussians, embed
from rsbench.core.focal_sets import FocalSets

Members = tuple[int, ...]
_SHORTLIST = 5_000  # pairs that each ranking puts forward beyond 3K; all of them up to 100 classes


@dataclass(frozen=True)
class ScoredSet:
    members: Members
    overlap: float
    distance: float
    confusion: float
    added: bool = False


@dataclass(frozen=True)
class Budget:
    """The chosen sets, best first and then those added by hand, with the embedding that they came from."""

    n_classes: int
    sets: tuple[ScoredSet, ...]
    points: Tensor
    labels: Tensor

    @property
    def focal_sets(self) -> FocalSets:
        return FocalSets(self.n_classes, [scored.members for scored in self.sets])


def embedding_of(method: str) -> str:
    """``confusion`` alone needs an embedding only for its picture, so it takes the cheapest."""
    return "pca" if method == "confusion" else method.partition("+")[0]


def set_count(requested: int | None, n_classes: int) -> int:
    """K: 2N by default, and never more than the compound sets that exist."""
    return min(2 * n_classes if requested is None else requested, 2**n_classes - n_classes - 1)


def choose_sets(
    features: Tensor,
    labels: Tensor,
    probs: Tensor,
    method: str = "umap+confusion",
    count: int | None = None,
    added: Sequence[Members] = (),
) -> Budget:
    """Budget from ``features`` [n, D] with their ``labels``, and held-out class probabilities ``probs`` [m, N]."""
    n_classes = probs.shape[1]
    count = set_count(count, n_classes)
    points = embed(features, embedding_of(method))
    gaussians, confusion = ClassGaussians(points, labels, n_classes), Confusion(probs)

    # No score rises when a class joins a set, so a set can be among the best only if its subsets are.
    scored: list[ScoredSet] = []
    best: list[ScoredSet] = []
    candidates = _promising_pairs(gaussians, confusion, _SHORTLIST + 3 * count) if count else []
    while candidates:
        scored += _score(candidates, gaussians, confusion)
        best = _ranked(scored, method)[:count]
        candidates = _grown([s.members for s in best if len(s.members) == len(candidates[0])])

    extra = [m for m in FocalSets(n_classes, added).compound if m not in {s.members for s in best}]
    by_hand = [scored for members in extra for scored in _score([members], gaussians, confusion, added=True)]
    return Budget(n_classes, (*best, *by_hand), points, labels)


def _promising_pairs(gaussians: ClassGaussians, confusion: Confusion, keep: int) -> list[Members]:
    pairs = torch.triu_indices(len(gaussians.means), len(gaussians.means), offset=1)
    nearest = gaussians.distances[pairs[0], pairs[1]].argsort(stable=True)[:keep]
    most_confused = confusion.pair_bound()[pairs[0], pairs[1]].argsort(descending=True, stable=True)[:keep]
    return [tuple(pair) for pair in pairs.T[torch.cat([nearest, most_confused]).unique()].tolist()]


def _grown(sets: list[Members]) -> list[Members]:
    """The sets with one more class whose subsets of the present size are all in ``sets``."""
    endings, known = defaultdict(list), set(sets)
    for members in sorted(sets):
        endings[members[:-1]].append(members[-1])
    joined = (stem + pair for stem, last in endings.items() for pair in combinations(last, 2))
    return [members for members in joined if known.issuperset(combinations(members, len(members) - 1))]


def _score(
    candidates: list[Members], gaussians: ClassGaussians, confusion: Confusion, added: bool = False
) -> list[ScoredSet]:
    sets = torch.tensor(candidates)
    scores = torch.stack([gaussians.overlap(sets), gaussians.distance(sets), confusion.score(sets)], dim=1)
    return [
        ScoredSet(members, overlap, distance, confused, added)
        for members, (overlap, distance, confused) in zip(candidates, scores.tolist(), strict=True)
    ]


def _ranked(scored: list[ScoredSet], method: str) -> list[ScoredSet]:
    """By the sum of the method's ranks. Smaller sets come first in ``scored``, and so win ties."""
    total = np.zeros(len(scored))
    if method != "confusion":
        # Well-separated classes all overlap by 0, and then the nearer come first.
        total += scipy.stats.rankdata([-s.overlap if s.overlap > 0 else max(s.distance, 0) for s in scored])
    if method.endswith("confusion"):
        total += scipy.stats.rankdata([-s.confusion for s in scored])
    return [scored[k] for k in np.argsort(total, kind="stable")]
