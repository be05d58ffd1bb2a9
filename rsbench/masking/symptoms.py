"""Why each image's gradient fails, found by switching the parts of a repair on and off."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rsbench.attacks import objectives
from rsbench.attacks.slopes import SMALL_STEP, slope_error
from rsbench.attacks.target import Look, Objective, Target
from rsbench.attacks.trials import unless_it_fails
from rsbench.core.classifier import lead
from rsbench.core.threat import Balls
from rsbench.repair.repaired import Repair

_ROUNDS_TO_ONE = -16.6  # log 2^-24: a lead below this leaves a float32 probability of exactly 1
_STILL = 1e-6  # a few float32 roundings of a value near 1
_AMPLIFIED = 2.0
_BENT = 0.01


def symptoms_of(target: Target, repair: Repair, balls: Balls, attack: str) -> dict[str, Tensor]:
    """The fields of `Symptoms` for all the target's rows, under ``pgd`` or ``pgd-own``."""
    labels, draws, own = target.labels, target.fresh_draws(1), attack == "pgd-own"
    rows = torch.arange(len(labels), device=labels.device)
    x = balls.origin if own else balls.random_point(target.generator)
    loss, margin = (objectives.own_loss if own else objectives.cross_entropy)(labels), objectives.margin(labels)
    whole = replace(repair, jitter=0.0)

    def look(applied: Repair, objective: Objective | None, at: Tensor = x) -> Look:
        return target.repaired(applied).look(at, rows, objective, draws)

    def moves(seen: Look) -> Tensor:
        return seen.gradient.flatten(1).any(1)

    plain = look(Repair(), loss)
    nan = target.tally.flags["nan_gradient"].clone()
    repaired = look(whole, margin)
    dead = nan | ~moves(plain)
    # The scores have no gradient either, or the loss gets one back with no change of scores.
    blocked = ~moves(look(Repair(scores=repair.scores), margin))
    if target.model.foreign and dead.any():
        for opened in (replace(whole, scores=None), Repair(passages=("steps",))):
            if through := unless_it_fails(partial(look, opened, loss)):
                blocked |= moves(through)
    stepped = dead & (nan | blocked)

    rounded = plain.lead < _ROUNDS_TO_ONE
    flattened = dead
    if repair.scores:
        further = look(Repair(), None, balls.step(x, repaired.gradient, SMALL_STEP))
        pinned = (further.scores - plain.scores).gather(1, labels[:, None])[:, 0].abs() <= _STILL
        gain = lead(plain.scores, labels) / lead(repaired.scores, labels)
        typical = gain.nanmedian()
        # Log-probabilities are pinned at 0 too, but their rivals keep the whole margin.
        logarithms = not target.model.gives_probabilities and plain.scores.logsumexp(1).abs().median() < _BENT
        bent = not logarithms and bool((gain / typical - 1).abs().nanmedian() > _BENT)
        flattened = dead | (pinned & bent) | (rounded & (typical > _AMPLIFIED))
    return {
        "gradient_norm": plain.gradient.flatten(1).cpu().double().norm(dim=1),
        "dead": dead,
        "stepped": stepped,
        "saturated": flattened & ~stepped & moves(repaired),
        "rounded": rounded,
        "slope_error": slope_error(target, balls, rows),
    }
