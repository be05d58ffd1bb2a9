"""The last phase for a model that may abstain: an answer must be wrong and accepted, and the two pull apart.

Steps that follow whichever is unmet zigzag. This one climbs a blend of both, with a weight for each sample that
moves towards the unmet one, as a Lagrange multiplier does.
"""

import torch
from torch import Tensor

from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.ascent import cosine
from rsbench.attacks.losses import Loss, Outputs

_FIRST_CHANGE, _DECAY = 1.0, 0.9  # of the weight's logit, in each step


def seek_acceptance(state: SearchState, targets: int, steps: int) -> None:
    """Down the grid, each sample at the largest ε that has not broken it."""
    context = state.context
    for level in reversed(range(len(context.grid))):
        for target in state.promising_targets()[:targets]:
            rows = (context.judge.level == level + 1).nonzero()[:, 0]
            if len(rows):
                context.ascend(rows, torch.full_like(rows, level), context.x[rows], cosine(_blend(target), steps))


def _blend(targets: Tensor) -> Loss:
    logits, changes = (torch.full_like(targets, start, dtype=torch.float32) for start in (0.0, _FIRST_CHANGE))

    def loss(outputs: Outputs) -> Tensor:
        model, raw, labels, rows, _, rule, _ = outputs
        assert rule
        scores = model.class_scores(raw)
        lead = (scores.gather(1, targets[rows, None]) - scores.gather(1, labels[:, None]))[:, 0]
        excess = rule.excess(model, raw, scores, targets[rows])
        logits[rows] += changes[rows] * ((lead < 0).float() - (excess > 0).float())
        changes[rows] *= _DECAY
        return logits[rows].sigmoid() * lead - (-logits[rows]).sigmoid() * excess

    return loss
