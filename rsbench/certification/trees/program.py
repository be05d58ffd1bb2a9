"""Whether any choice of cells puts another class ahead, as a mixed-integer program (Kantchelian et al. 2016).

There is a binary variable for each cell that a column may move to, and a real one for each leaf that may be reached.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from rsbench.certification.milp import is_infeasible
from rsbench.certification.trees.ensemble import Ensemble
from rsbench.core.deadline import Deadline, TimeUp

_ROUNDING = 2**-22  # of float32 sums, for each tree, as a share of the largest sum
_LEAST_MARGIN = 1e-5


class Options(NamedTuple):
    """The cells that one number or category of a row may move to."""

    splits: np.ndarray
    goes_left: np.ndarray
    """[options, splits] bool."""
    costs: np.ndarray
    """[options, 2]: the shares of the norm's budget and of the swaps that each takes."""


class Program:
    def __init__(self, ensemble: Ensemble, clean_left: np.ndarray, columns: Sequence[Options]) -> None:
        self.ensemble, self.columns, self._clean_left = ensemble, columns, clean_left
        may_left, may_right = clean_left.copy(), ~clean_left
        for one in columns:
            may_left[one.splits], may_right[one.splits] = one.goes_left.any(0), (~one.goes_left).any(0)
        self.leaves, self._is_open = ensemble.reachable(may_left, may_right), may_left & may_right
        self._firsts = np.flatnonzero(np.diff(ensemble.trees[self.leaves], prepend=-1))
        self._starts = np.cumsum([0, *(len(one.costs) for one in columns)])
        self._cuts: list[tuple[np.ndarray, int]] = []
        largest = np.maximum.reduceat(abs(ensemble.values[self.leaves]).max(1), self._firsts).sum()
        self.margin = _LEAST_MARGIN + _ROUNDING * len(self._firsts) * (largest + abs(ensemble.base).max())

    def highest_leads(self, label: int) -> np.ndarray:
        """[classes]: a bound on each one's lead, for which every tree chooses its own row."""
        values, base = self.ensemble.values[self.leaves], self.ensemble.base
        return np.maximum.reduceat(values - values[:, [label]], self._firsts).sum(0) + base - base[label]

    def _constraints(self) -> list[LinearConstraint]:
        ensemble, n, options = self.ensemble, len(self.leaves), self._starts[-1]
        trees = np.unique(ensemble.trees[self.leaves], return_inverse=True)[1]
        owners = np.repeat(np.arange(len(self.columns)), np.diff(self._starts))
        found = [LinearConstraint(sparse.block_diag([_membership(trees), _membership(owners)]), 1, 1)]
        splits = np.concatenate([one.splits[self._is_open[one.splits]] for one in self.columns])
        for below, is_left in ((ensemble.left, True), (ensemble.right, False)):
            ways = [sparse.csr_array(is_left == one.goes_left[:, self._is_open[one.splits]].T) for one in self.columns]
            leaves = below[splits][:, self.leaves]
            matrix = sparse.hstack([leaves, -sparse.block_diag(ways, dtype=float)]).tocsr()
            found.append(LinearConstraint(matrix[np.flatnonzero(leaves.sum(axis=1))], ub=0))
        costs = np.concatenate([one.costs for one in self.columns]).T
        found.append(LinearConstraint(np.c_[np.zeros((2, n)), costs], ub=1))
        for places, most in self._cuts:
            found.append(LinearConstraint(np.bincount(places, minlength=n + options), ub=most))
        return found

    def solve(self, label: int, other: int, deadline: Deadline) -> np.ndarray | None:
        """The option of each column at which ``other`` leads, or nearly does. None if it is proved that none is."""
        values, base, n = self.ensemble.values[self.leaves], self.ensemble.base, len(self.leaves)
        lead = np.r_[values[:, other] - values[:, label], np.zeros(self._starts[-1])]
        needed = LinearConstraint(lead, lb=base[label] - base[other] - self.margin)
        deadline.check()
        result = milp(
            -lead,
            constraints=[*self._constraints(), needed],
            bounds=Bounds(0, 1),
            integrality=np.arange(len(lead)) >= n,
            options={"time_limit": deadline.left, "mip_rel_gap": 0.5},
        )
        if is_infeasible(result):
            return None
        if result.x is None:
            raise TimeUp
        return np.array([part.argmax() for part in np.split(result.x[n:], self._starts[1:-1])])

    def is_over_budget(self, chosen: np.ndarray) -> bool:
        """HiGHS allows a little too much."""
        return bool((sum(one.costs[k] for one, k in zip(self.columns, chosen, strict=True)) > 1).any())  # type: ignore[union-attr]

    def rule_out_options(self, chosen: np.ndarray) -> None:
        self._cuts.append((len(self.leaves) + self._starts[:-1] + chosen, len(chosen) - 1))

    def rule_out_leaves(self, chosen: np.ndarray) -> None:
        """Those that the ``chosen`` options lead to. The model's answer is the same for all rows that end there."""
        left = self._clean_left.copy()
        for one, option in zip(self.columns, chosen, strict=True):
            left[one.splits] = one.goes_left[option]
        reached = np.searchsorted(self.leaves, self.ensemble.reachable(left, ~left))
        self._cuts.append((reached, len(reached) - 1))


def _membership(owners: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
