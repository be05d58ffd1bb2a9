"""The exact answer for ReLUs in a box, as a mixed-integer linear program (Tjeng et al. 2019)."""

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, OptimizeResult, milp
from torch import Tensor

from rsbench.certification.problem import Reduced

MOST_BINARIES = 300
_INFEASIBLE = 2
_SMALLEST_ENTRY = 1e-8  # HiGHS drops those up to 1e-9


def suits(reduced: Reduced) -> bool:
    problem, binaries = reduced.problem, int(((reduced.low < 0) & (reduced.high > 0)).sum())
    is_linear = all(layer.activation.is_piecewise_linear for layer in problem.layers)
    return problem.region.is_box and is_linear and bool(problem.layers) and binaries <= MOST_BINARIES


def solve(reduced: Reduced, objective: int, seconds: float) -> tuple[bool, Tensor | None]:
    """(whether the objective stays above 0, an offset at which it does not).

    The variables are v, then each unit's z, then its binary t: h ≥ 0, h ≥ z, h ≤ z − low·(1 − t) and h ≤ high·t.
    """
    problem, low, high = reduced.problem, reduced.low.numpy(), reduced.high.numpy()
    n, zeros, region = len(low), np.zeros(len(low)), reduced.problem.region
    matrix = sparse.vstack(
        [layer.matrix @ sparse.eye_array(layer.matrix.shape[1], problem.size) for layer in problem.layers]
    )
    bias = torch.cat([layer.bias[:, 0] for layer in problem.layers]).numpy()
    error = torch.cat([layer.error for layer in problem.layers]).numpy()
    weights = reduced.weights[:, objective].numpy()
    h, one = sparse.eye_array(n, problem.size, k=problem.inputs), sparse.eye_array(n)
    blocks = [
        [-matrix, one, None],
        [-h, one, None],
        [h, -one, sparse.diags_array(-low)],
        [h, None, sparse.diags_array(-high)],
        [sparse.csr_array(weights[None]), None, None],
    ]
    most = np.r_[bias + error, zeros, -low, zeros, -float(reduced.constants[objective])]
    least = np.r_[bias - error, np.full(3 * n + 1, -np.inf)]
    limits = np.array([np.r_[region.low, zeros, low, low > 0], np.r_[region.high, high.clip(0), high, high > 0]])
    # HiGHS has absolute tolerances, so variables and rows are scaled to a size of 1.
    sizes = _or_one(abs(limits).max(0))
    matrix = sparse.block_array(blocks) @ sparse.diags_array(sizes)
    rows = 1 / _or_one(abs(matrix).max(axis=1).toarray().ravel())
    matrix = (sparse.diags_array(rows) @ matrix).tocsr()
    # Each variable now lies within ±1, so a row without its tiny entries is off by at most their summed size.
    tiny = matrix.copy()
    tiny.data[abs(tiny.data) > _SMALLEST_ENTRY] = 0
    matrix, slack = matrix - tiny, abs(tiny).sum(axis=1)
    result = milp(
        matrix[[-1]].toarray()[0],
        constraints=LinearConstraint(matrix, rows * least - slack, rows * most + slack),
        bounds=Bounds(*limits / sizes),
        integrality=np.r_[np.zeros(problem.size + n), np.ones(n)],
        options={"time_limit": seconds},
    )
    return is_infeasible(result), None if result.x is None else torch.from_numpy((sizes * result.x)[: problem.inputs])


def is_infeasible(result: OptimizeResult) -> bool:
    """An error in the model has the same status."""
    return result.status == _INFEASIBLE and "infeasible" in result.message


def _or_one(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes > 0, sizes, 1)
