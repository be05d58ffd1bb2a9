"""The mechanisms of masking. One is named only if undoing it breaks a good part of the samples that PGD missed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rsbench.attacks.roughness import ROUGH
from rsbench.masking.ablation import Ablation
from rsbench.masking.evidence import Evidence

_SHOWS = 1 / 3  # of the missed samples
_CLOSES = 1 / 4
_CLOSES_IF_CONFIDENT = 3 / 4
_SURVIVES_UNBOUNDED = 3 / 4


class Cause(NamedTuple):
    name: str
    evidence: str
    remedy: str


def causes_of(evidence: Evidence, ablation: Ablation, is_rough: bool) -> list[Cause]:
    """The one that accounts for most of the gap comes first.

    A jump shows on a sample only if its one probing step crosses it, so it is enough that the model ``is_rough``.
    """
    found = [(share, cause) for share, cause in _specific(evidence, ablation) if share >= _CLOSES]
    found = found or [(share, cause) for share, cause in _misleading(evidence, ablation, is_rough) if share >= _CLOSES]
    if not found:
        return [*_unknown(evidence)]
    return [
        cause._replace(evidence=f"{cause.evidence}. That accounts for {share:.0%} of the gap")
        for share, cause in sorted(found, key=lambda pair: -pair[0])
    ]


def _unknown(evidence: Evidence) -> Iterator[Cause]:
    """An attack that is merely weak still succeeds once ε is no limit (Athalye et al. 2018)."""
    attacked = evidence.attacked
    if (share := attacked.unbounded[attacked.attack][attacked.missed].mean()) >= _SURVIVES_UNBOUNDED:
        words = f"{share:.0%} of the samples that {attacked.attack} missed also survive it with no bound on ε"
        yield Cause("an unknown cause", words, "check every step for a success, and add a black-box search")


def _seen(evidence: Evidence, where: np.ndarray) -> str:
    attacked = evidence.attacked
    among = f"{where[attacked.missed].mean():.0%} of those that {attacked.attack} missed"
    return f"for {where.mean():.1%} of the samples, and {among}"


def _needs_exact_loss(ablation: Ablation) -> bool:
    return ablation.closes("loss") >= _CLOSES_IF_CONFIDENT * ablation.missed_again()


def _specific(evidence: Evidence, ablation: Ablation) -> Iterator[tuple[float, Cause]]:
    """Where the gradient is dead PGD cannot move, so whatever broke such a sample has undone the cause."""
    attacked, symptoms = evidence.attacked, evidence.symptoms
    missed, stepped = attacked.missed, float(symptoms.stepped[attacked.missed].mean())
    if evidence.optimises and (share := max(stepped, ablation.closes("skips", "gradient", "scores"))) >= _CLOSES:
        words = "the model takes gradient steps of its own, which the attack's gradient leaves out"
        yield share, Cause("an optimisation inside the model", words, "also attack the model without those steps")
    elif stepped >= _SHOWS:
        words = f"the gradient is cut off {_seen(evidence, symptoms.stepped)}"
        yield stepped, Cause("a non-differentiable step", words, "follow a differentiable stand-in for that step")

    saturated, rounded = symptoms.saturated, symptoms.rounded & ~symptoms.stepped
    share = float((saturated & symptoms.dead)[missed].mean())
    if share < _SHOWS <= saturated[missed].mean():
        share = ablation.closes("loss", "scores")
    # Any confident network rounds its probabilities to 1. That is to blame only if an exact loss closes the gap.
    elif share < _SHOWS <= rounded[missed].mean() and _needs_exact_loss(ablation):
        saturated, share = saturated | rounded, ablation.closes("loss")
    plateau = f"; as ε grows {attacked.attack} levels off at {attacked.plateau:.1%}" if attacked.plateau else ""
    words = f"they are flat {_seen(evidence, saturated)}{plateau}"
    yield share, Cause("saturated outputs", words, "attack the margin of the scores before they are scaled or squashed")

    if evidence.gives_probabilities and attacked.attack == "pgd-own" and not symptoms.dead[missed].all():
        words = "the model returns probabilities, on which the usual cross-entropy takes a second softmax"
        yield ablation.closes("loss"), Cause("probabilities taken for logits", words, "give the attack logits")
    if evidence.random and not symptoms.dead[missed].all():
        share = max(ablation.closed_by_averaging(), ablation.closes("skips") if ablation.repair.changes_values else 0)
        yield share, Cause("randomness", "each pass gives another gradient", "average gradients over many draws (EOT)")
    if evidence.depends_on_batch:
        words = "a sample's outputs depend on its neighbours, so an example may not hold alone"
        remedy = "attack each sample alone, or freeze batch statistics"
        yield ablation.closes("alone"), Cause("dependence on the batch", words, remedy)


def _misleading(evidence: Evidence, ablation: Ablation, is_rough: bool) -> Iterator[tuple[float, Cause]]:
    """The causes of a gradient that exists and points the wrong way. At most one is given."""
    rough = evidence.symptoms.slope_error > ROUGH
    if evidence.votes and (share := ablation.closes("loss", "scores")) >= _CLOSES:
        words = "members that lose the vote leave the gradient"
        yield share, Cause("a vote among members", words, "attack the mean of all members' logits")
    elif is_rough or rough[evidence.attacked.missed].mean() >= _SHOWS:
        repaired = ablation.closes("loss", "scores", "gradient")
        share = repaired if repaired >= _CLOSES else max(ablation.closes("smoothing"), ablation.closes("search"))
        words = f"the gradient disagrees with finite differences {_seen(evidence, rough)}"
        remedy = "go round the part that misleads the gradient, average over nearby points, or search without it"
        yield share, Cause("a rough loss surface", words, remedy)
    elif evidence.attacked.record.attacks["adaptive"].flags.keys() & {"bypassed_input", "straight_through"}:
        words = "one that goes round the preprocessing, or straight through its steps, does better"
        yield ablation.closes("gradient"), Cause("a misleading gradient", words, "use BPDA")
