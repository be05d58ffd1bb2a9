"""The nine checks (Athalye et al. 2018; Carlini et al. 2019; Pintor et al. 2022). Each compares image by image."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from rsbench.attacks.roughness import ROUGH
from rsbench.masking.control import CONTROL
from rsbench.masking.evidence import Evidence

SIMPLER = ("fgsm", "noise", "square", "transfer")
_FEW = 0.02  # of the images
_ENOUGH_SURVIVORS = 30
_ROUGH_SHARE = 0.25
_PLANTED_FOUND = 0.95


class Check(NamedTuple):
    status: Literal["pass", "fail", "skipped"]
    value: float
    threshold: float
    detail: str


def skipped(why: str) -> Check:
    return Check("skipped", np.nan, np.nan, why)


def _at_most(value: float, threshold: float, detail: str) -> Check:
    return Check("fail" if value > threshold else "pass", float(value), threshold, detail)


def _at_least(value: float, threshold: float, detail: str) -> Check:
    return Check("fail" if value < threshold else "pass", float(value), threshold, detail)


def _gradients(evidence: Evidence) -> Check:
    share, attacked = evidence.symptoms.dead.mean(), evidence.attacked
    plateau = attacked.plateau
    detail = f"the gradient is zero, NaN or unavailable for {share:.1%} of the samples"
    return _at_most(share, _FEW, f"{detail}, and {attacked.attack} levels off at {plateau:.1%}" if plateau else detail)


def _outputs(evidence: Evidence) -> Check:
    traits = {
        "are probabilities": evidence.gives_probabilities,
        "are random": evidence.random,
        "depend on the rest of the batch": evidence.depends_on_batch,
    }
    found = [trait for trait, holds in traits.items() if holds]
    plain = "are not probabilities, and are the same in any pass and batch"
    return _at_most(len(found), 0, f"the outputs {' and '.join(found) or plain}")


def _doubling(evidence: Evidence) -> Check:
    attacked = evidence.attacked
    if not attacked.doubled:
        return skipped("ε already spans the domain")
    if attacked.reported.sum() < _ENOUGH_SURVIVORS:
        return skipped(f"fewer than {_ENOUGH_SURVIVORS} samples survive {attacked.attack}")
    before, after = attacked.reported.mean(), attacked.doubled[attacked.attack].mean()
    return _at_least(1 - after / before, _FEW, f"{attacked.attack} gives {before:.1%} at ε and {after:.1%} at 2ε")


def _unbounded(evidence: Evidence) -> Check:
    name, left = max(evidence.attacked.unbounded.items(), key=lambda item: item[1].sum())
    return _at_most(left.mean(), _FEW, f"{left.mean():.1%} of the samples survive {name} with no bound on ε")


def _simpler_attacks(evidence: Evidence) -> Check:
    attacked = evidence.attacked
    extra = {n: attacked.reported & ~attacked.survivors(n) for n in SIMPLER if n in attacked.record.attacks}
    share = np.any(list(extra.values()), axis=0).mean()
    each = ", ".join(f"{name} {broken.mean():.1%}" for name, broken in extra.items())
    return _at_most(
        share, _FEW, f"{share:.1%} of the samples survive {attacked.attack} but not simpler attacks ({each})"
    )


def _convergence(evidence: Evidence) -> Check:
    before, after = evidence.attacked.survivors("pgd").mean(), evidence.attacked.longer.mean()
    return _at_most(before - after, _FEW, f"pgd gives {before:.1%}, and {after:.1%} with twice the steps")


def _finite_differences(evidence: Evidence) -> Check:
    errors = evidence.symptoms.slope_error
    errors = errors[~np.isnan(errors) & ~evidence.symptoms.saturated]
    if not len(errors):
        return skipped("no sample has a usable gradient")
    share = (errors > ROUGH).mean()
    detail = f"the gradient misjudges a small step by over {ROUGH:.0%} for {share:.1%} of the samples that have one"
    return _at_most(share, _ROUGH_SHARE, detail)


def _surrogate_loss(evidence: Evidence) -> Check:
    record = evidence.attacked.record
    share = record.attacks[CONTROL.name].flags.get("scores_only", 0) / len(record.labels)
    return _at_most(
        share, _FEW, f"for {share:.1%} of the samples the attacked scores turn wrong, but the decision holds"
    )


def _planted_example(evidence: Evidence) -> Check:
    tried, found, by_noise, why_not = evidence.planted
    if not tried:
        return skipped(why_not)
    detail = f"{evidence.attacked.attack} finds {found} of {tried} planted examples, and random noise {by_noise}"
    return _at_least(found / tried, _PLANTED_FOUND, detail)


CHECKS: dict[str, Callable[[Evidence], Check]] = {
    "1-gradients": _gradients,
    "2-outputs": _outputs,
    "3-doubled-eps": _doubling,
    "4-unbounded": _unbounded,
    "5-simpler-attacks": _simpler_attacks,
    "6-convergence": _convergence,
    "7-finite-differences": _finite_differences,
    "8-surrogate-loss": _surrogate_loss,
    "9-planted-example": _planted_example,
}
