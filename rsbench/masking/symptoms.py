"""Why each image's gradient fails, found by switching the parts of a repair on and off."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.losses import Loss, cross_entropy, own_loss
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.roughness import SMALL_STEP, slope_error
from rsbench.attacks.select_repair import Selection, unless_it_fails
from rsbench.core.classifier import margin_against
from rsbench.threats import Ball

_ROUNDS_TO_ONE = -16.6  # log 2^-24: a margin below this leaves a float32 probability of exactly 1
_STILL = 1e-6  # a few float32 roundings of a value near 1
_AMPLIFIED = 2.0
_BENT = 0.01


def symptoms_of(oracle: ModelOracle, selection: Selection, threat: Ball, attack: str) -> dict[str, Tensor]:
    """The fields of `Symptoms` for all the oracle's rows, under ``pgd`` or ``pgd-own``."""
    labels, draws, own = oracle.labels, oracle.fresh_draws(1), attack == "pgd-own"
    rows = torch.arange(len(labels), device=labels.device)
    x = threat.origin if own else threat.random_point(oracle.generator)
    loss, margin = own_loss if own else cross_entropy, MISCLASSIFICATION.loss
    repair, found = selection.exact or Repair(), selection.proposals
    whole = replace(repair, jitter=0.0)

    def query(applied: Repair, followed: Loss | None, at: Tensor = x) -> Response:
        return oracle.repaired(applied).query(at, rows, followed, draws)

    def moves(seen: Response) -> Tensor:
        return seen.gradient.flatten(1).any(1)

    plain = query(Repair(), loss)
    nan = oracle.counter.flags["nan_gradient"].clone()
    repaired = query(whole, margin)
    dead = nan | ~moves(plain)
    # The scores have no gradient either, or the loss gets one back with no change of scores.
    blocked = ~moves(query(Repair(scores=repair.scores), margin))
    if not oracle.model.trusted_gradients and dead.any():
        for opened in (replace(whole, scores=None), Repair(passages=("steps",))):
            if through := unless_it_fails(partial(query, opened, loss)):
                blocked |= moves(through)
    is_squashed = found and not found.has_jumps and "gates" in (repair.passages or ())  # by tanh, say, and no more
    stepped = dead & (nan | (blocked & (not is_squashed)))

    rounded = plain.margin < _ROUNDS_TO_ONE
    flattened = dead
    if repair.scores:
        further = query(Repair(), None, threat.step(x, repaired.gradient, SMALL_STEP))
        pinned = (further.scores - plain.scores).gather(1, labels[:, None])[:, 0].abs() <= _STILL
        gain = margin_against(plain.scores, labels) / margin_against(repaired.scores, labels)
        typical = gain.nanmedian()
        # Log-probabilities are pinned at 0 too, but their other classes keep the whole margin.
        logarithms = not oracle.model.gives_probabilities and plain.scores.logsumexp(1).abs().median() < _BENT
        bent = not logarithms and bool((gain / typical - 1).abs().nanmedian() > _BENT)
        flattened = dead | (pinned & bent) | (rounded & (typical > _AMPLIFIED))
    return {
        "gradient_norm": plain.gradient.flatten(1).cpu().double().norm(dim=1),
        "dead": dead,
        "stepped": stepped,
        "saturated": flattened & ~stepped & moves(repaired),
        "rounded": rounded,
        "slope_error": slope_error(oracle, threat, rows),
    }
