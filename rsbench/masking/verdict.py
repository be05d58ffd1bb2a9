"""From the evidence to one of four verdicts, and the sentences that give it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal

import numpy as np

from rsbench.attacks.ledger import Record
from rsbench.masking.ablation import Ablation
from rsbench.masking.causes import causes_of
from rsbench.masking.checks import CHECKS, Check, skipped
from rsbench.masking.control import CONTROL
from rsbench.masking.evidence import Evidence

Word = Literal["masked", "weak-attack", "no-evidence", "inconclusive"]
TOO_HIGH = 0.02
FEWEST_IMAGES = 50
_NO_PROOF = " This is not a proof of robustness."


@dataclass(frozen=True)
class Verdict:
    word: Word
    cause: str
    why: str
    remedy: str
    reported: float = np.nan
    corrected: float = np.nan
    checks: dict[str, Check] = field(
        default_factory=lambda: dict.fromkeys(CHECKS, skipped("the model was not audited"))
    )
    proved: float = np.nan
    """The share of the samples that ``rsbench certify`` has proved at this ε."""


def is_significant(missed: int, tests: int) -> bool:
    """By McNemar's exact two-sided test at 5%, with Bonferroni's correction for the number of ε.

    The corrected survivors are among the reported ones, so all k discordant pairs lean one way, and p = 2^(1 − k).
    """
    return 2 ** (1 - missed) * tests < 0.05


def inconclusive(cause: str, why: str, remedy: str) -> Verdict:
    return Verdict("inconclusive", cause, why, remedy)


def verdict_on(evidence: Evidence, ablation: Callable[[], Ablation]) -> Verdict:
    """``ablation`` is called only if there is a gap to explain."""
    attacked = evidence.attacked
    checks = {name: check(evidence) for name, check in CHECKS.items()}
    judged = _judged(evidence, ablation, is_rough=checks["7-finite-differences"].status == "fail")
    return Verdict(*judged, float(attacked.reported.mean()), float(attacked.unbroken.mean()), checks)


def _judged(evidence: Evidence, ablation: Callable[[], Ablation], is_rough: bool) -> tuple[Word, str, str, str]:
    attacked, record = evidence.attacked, evidence.attacked.record
    missed, n = int(attacked.missed.sum()), len(attacked.missed)
    too_high = missed / n > TOO_HIGH
    tests = record.attacks[attacked.attack].broken.shape[1] - 1
    if too_high and is_significant(missed, tests):
        if causes := causes_of(evidence, ablation(), is_rough):
            why = " ".join(f"{cause.name.capitalize()}: {cause.evidence}." for cause in causes)
            why += f" The same PGD on the repaired model gives {attacked.survivors(CONTROL.name).mean():.1%}."
            remedy = f"Report the corrected figure. In your own attacks, {causes[0].remedy}."
            return "masked", "; ".join(cause.name for cause in causes), why, remedy
        why = f"Stronger attacks broke {missed} samples that {attacked.attack} missed, and no masking explains that."
        return "weak-attack", "", why, "Report the corrected figure. Give PGD more steps, targets and restarts."
    if nans := max(record.nan_outputs, *(found.flags.get("nan_output", 0) for found in record.attacks.values())):
        why = f"The outputs are NaN for {nans} samples, clean or attacked, which count as wrong."
        return "inconclusive", "NaN outputs", why, "Mend the model, and audit it again."
    if record.attacks["adaptive"].flags.get("no_gradient") and attacked.unbroken.mean() > TOO_HIGH:
        why = "Most samples have no gradient, and no repair gave them one. Black-box attacks alone prove little."
        return "inconclusive", "no usable gradient", why, "Hand in an uncompiled module that returns logits."
    if too_high or n < FEWEST_IMAGES:
        why = f"{n} samples are too few to tell: {attacked.attack} missed {missed} that other attacks broke."
        return "inconclusive", "too few samples", why, "Audit more samples; 500 is the default."
    why = f"No attack lowered the figure by more than {100 * TOO_HIGH:g} points.{_NO_PROOF}"
    figure = "the corrected figure" if missed else "PGD's figure, which no attack lowered"
    return "no-evidence", "", why, f"Report {figure}, with the attacks that were run."


def with_proofs(verdict: Verdict, proved: float) -> Verdict:
    whole = " Every sample that is left is proved robust."
    why = verdict.why.removesuffix(_NO_PROOF) + whole if 0 < proved == verdict.corrected else verdict.why
    return replace(verdict, why=why, proved=proved)


def failure(message: str) -> Verdict:
    return inconclusive("the model fails", f"{message.rstrip('.')}.", "Mend that, and audit it again.")


def cut_short(record: Record, eps: Fraction) -> Verdict:
    left = float((~record.ledger.broken([eps])).mean())
    why = f"The audit is unfinished. So far, the true accuracy at the largest ε is at most {left:.1%}."
    return replace(inconclusive("the time limit", why, "Repeat the command to go on."), corrected=left)


def collapsed(clean: Record) -> Verdict:
    if clean.nan_outputs:
        why = f"Its outputs are NaN for {clean.nan_outputs} of the {len(clean.labels)} clean samples."
        return inconclusive("NaN outputs", why, "Mend the model, and audit it again.")
    why = f"Its clean accuracy of {1 - clean.wrong.mean():.1%} is no better than chance or one constant answer."
    return inconclusive("a collapsed model", why, "Check its training, its normalisation and the order of its classes.")
