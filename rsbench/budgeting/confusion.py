"""How much probability the classes of a set receive together."""

import torch
from torch import Tensor

_CHUNK_VALUES = 2**23


class Confusion:
    """From class probabilities [n, N] on samples that the network did not train on."""

    def __init__(self, probs: Tensor) -> None:
        self._by_class = probs.T.float().contiguous()

    def score(self, sets: Tensor) -> Tensor:
        """For sets [sets, size]: the mean over samples of the probability that every member reaches."""
        rows = max(1, _CHUNK_VALUES // (sets.shape[1] * self._by_class.shape[1]))
        return torch.cat([self._by_class[chunk].amin(1).mean(1) for chunk in sets.split(rows)]).double()

    def pair_bound(self) -> Tensor:
        """[N, N]: an upper bound on every pair's `score` in one matrix product, as min(p, q) ≤ √(pq)."""
        roots = self._by_class.sqrt()
        return roots @ roots.T / roots.shape[1]
