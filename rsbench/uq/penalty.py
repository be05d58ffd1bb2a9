"""The over-penalty diagnosis of an evidential model: does its vacuity u also reject the answers that are right?"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rsbench.uq import metrics

SEPARATES = 0.75  # an AUROC; halfway from chance to perfect
TOO_MANY = 0.1  # of the right answers
FEWEST_ERRORS = 5


class Diagnosis(NamedTuple):
    tau: float
    error_auroc: float
    right_rejected: float
    accepted: float
    ood_auroc: float
    joint_score: float
    verdict: str
    explanation: str


def diagnose(
    vacuity: np.ndarray,
    right: np.ndarray,
    ood_aurocs: Sequence[float],
    tau: float,
    target: float,
    weights: Sequence[float],
) -> Diagnosis:
    """The joint score is a·(1 − right rejected) + b·(mean OoD AUROC) − c·|accepted − target|."""
    separation = metrics.auroc(vacuity[right], vacuity[~right]).value
    rejected, accepted = metrics.share(vacuity[right] > tau).value, float((vacuity <= tau).mean())
    ood = float(np.mean(ood_aurocs)) if ood_aurocs else math.nan
    a, b, c = weights
    joint = a * (1 - rejected) + (b * ood if b else 0) - c * abs(accepted - target)
    verdict = _verdict(separation, rejected, right, tau)
    return Diagnosis(tau, separation, rejected, accepted, ood, joint, *verdict)


def _verdict(separation: float, rejected: float, right: np.ndarray, tau: float) -> tuple[str, str]:
    errors = int((~right).sum())
    if min(errors, right.sum()) < FEWEST_ERRORS:
        why = f"{errors} of {len(right)} answers are wrong: too few of one kind. Use more test samples."
        return "inconclusive", why
    ranks = f"Vacuity separates wrong from right answers with an AUROC of {separation:.2f}"
    rejects = f"{rejected:.1%} of the right answers have u > {tau:g}"
    if separation < SEPARATES:
        return "ranking-failed", f"{ranks}, so no threshold will serve; {rejects}. Try another fit or activation."
    if rejected > TOO_MANY:
        return "suppressed", (
            f"{ranks}, yet {rejects}: evidence is suppressed. Lower kl_weight, apply the KL only to wrong evidence, "
            "or train for longer."
        )
    return "sound", f"{ranks}, and {rejects}: no sign of over-penalty."
