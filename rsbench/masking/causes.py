"""The mechanisms of masking, and which of them shows on the images that PGD missed."""

from typing import NamedTuple

import numpy as np

from rsbench.attacks.roughness import ROUGH
from rsbench.masking.control import CONTROL
from rsbench.masking.evidence import Evidence

_SHOWS = 1 / 3  # of the missed images
_ACCOUNTS = 3 / 4  # of them


class Cause(NamedTuple):
    name: str
    evidence: str
    remedy: str


def causes_of(evidence: Evidence, is_rough: bool) -> list[Cause]:
    """The mechanisms seen on single images come first, the commonest leading.

    A jump shows on an image only if its one probing step crosses it. So where nothing else explains the gap, it is
    enough that the model as a whole ``is_rough``.
    """
    attacked, symptoms = evidence.attacked, evidence.symptoms
    missed, attack, plateau = attacked.missed, attacked.attack, attacked.plateau

    # Any confident network rounds its probabilities to 1. That is to blame only if an exact loss closes the gap.
    cured = symptoms.rounded & ~symptoms.stepped & ~attacked.survivors(CONTROL.name)
    saturated = symptoms.saturated
    if saturated[missed].mean() < _SHOWS and cured[missed].mean() >= _ACCOUNTS:
        saturated = saturated | (symptoms.rounded & ~symptoms.stepped)

    def seen(name: str, where: np.ndarray, what: str, remedy: str, more: str = "") -> tuple[float, Cause]:
        share = where[missed].mean()
        words = f"{what} for {where.mean():.1%} of the samples, and {share:.0%} of those that {attack} missed{more}"
        return share, Cause(name, words, remedy)

    rough = seen(
        "a rough loss surface",
        (symptoms.slope_error > ROUGH) & ~saturated & ~symptoms.stepped,
        "the gradient disagrees with finite differences",
        "go round the part that misleads the gradient, or average gradients over nearby points",
    )
    measured = [
        seen(
            "a non-differentiable step",
            symptoms.stepped,
            "the gradient is cut off",
            "pass gradients straight through that step",
        ),
        seen(
            "saturated outputs",
            saturated,
            "they are flat",
            "attack the margin of the scores before they are scaled or squashed",
            f"; as ε grows {attack} levels off at {plateau:.1%}" if plateau else "",
        ),
        rough,
    ]
    causes = [cause for share, cause in sorted(measured, key=lambda pair: -pair[0]) if share >= _SHOWS]
    if evidence.gives_probabilities and not all(symptoms.stepped[missed]):
        words = "the model returns probabilities, on which the usual cross-entropy takes a second softmax"
        causes.append(Cause("probabilities taken for logits", words, "give the attack logits"))
    if evidence.random:
        words = "each pass gives another gradient"
        causes.append(Cause("randomness", words, "average gradients over many draws (EOT)"))
    if evidence.depends_on_batch:
        words = "a sample's outputs depend on its neighbours, so an example may not hold alone"
        causes.append(Cause("dependence on the batch", words, "check each example alone, or freeze batch statistics"))
    return causes or [rough[1]] * is_rough
