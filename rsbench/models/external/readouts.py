"""``--output``: what a user's module returns, and so which of our heads reads it. A readout has no forward pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.classifier import Classifier, safe_log
from rsbench.core.errors import InputError
from rsbench.core.focal_sets import FocalSets
from rsbench.core.seeds import seeded
from rsbench.models.competitors.edl import EvidentialOptions, EvidentialReader
from rsbench.models.random_sets import CLIP, BeliefHead, MassHead, RandomSetReader

Sets = Sequence[Sequence[int]]
_SUM_TOLERANCE = 0.02  # bfloat16 probabilities sum to 1 no better
_RANGES = {"probs": (0, 1), "log-probs": (-math.inf, 0), "alpha": (0, math.inf), "evidence": (0, math.inf)}
_RANGES |= {"belief": (0, 1), "mass": (0, 1)}
_ROUNDING = 1e-3


class Logits(Classifier):
    is_softmax = True

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy of the outputs as given, even if they are probabilities: that is what people run."""
        return F.cross_entropy(raw, labels, reduction="none")

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.class_scores(raw).log_softmax(1)


class Probabilities(Logits):
    gives_probabilities = True

    def class_scores(self, raw: Tensor) -> Tensor:
        return safe_log(raw)


class OneOutput(Classifier):
    """Class 1's logit or probability. The odds are scaled so that ``threshold`` falls at a half."""

    is_softmax = True

    def __init__(self, is_probability: bool, threshold: float) -> None:
        super().__init__()
        self.is_probability, self.shift = is_probability, math.log(threshold / (1 - threshold))

    def class_scores(self, raw: Tensor) -> Tensor:
        logit = safe_log(raw) - safe_log(1 - raw) if self.is_probability else raw
        return torch.cat([self.shift - logit, logit - self.shift], dim=1) / 2

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.class_scores(raw).log_softmax(1)


class PreEvidence(EvidentialReader):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.options = EvidentialOptions.model_validate({"activation": activation})


class Concentrations(PreEvidence):
    """α is the outputs plus ``prior``."""

    def __init__(self, prior: float) -> None:
        super().__init__("relu")
        self.prior = prior

    def concentration(self, raw: Tensor) -> Tensor:
        return (raw + self.prior).clamp_min(torch.finfo(torch.float32).tiny)

    def class_scores(self, raw: Tensor) -> Tensor:
        return self.concentration(raw).log()


class _GivenBeliefs(BeliefHead):
    order: list[int]

    def beliefs(self, z: Tensor) -> Tensor:
        return z[:, self.order]

    def class_scores(self, z: Tensor) -> Tensor:
        singletons = super().class_scores(self.beliefs(z))
        return safe_log(singletons) - (1 - singletons).clamp_min(CLIP / 2).log()


class _GivenMasses(MassHead):
    order: list[int]

    def masses(self, z: Tensor) -> Tensor:
        return self._with_full_set(z[:, self.order] / z.sum(1, keepdim=True))

    def class_scores(self, z: Tensor) -> Tensor:
        return safe_log(super().class_scores(z[:, self.order]))


class RandomSets(RandomSetReader):
    """``sets`` has the classes of each output."""

    def __init__(self, kind: str, sets: Sets) -> None:
        super().__init__()
        given = [tuple(sorted(members)) for members in sets]
        self.n_classes = sum(len(members) == 1 for members in given)
        family = FocalSets(self.n_classes, [members for members in given if len(members) > 1])
        if sorted(given) != sorted(family.sets):
            raise InputError("--focal-sets must list a singleton for every class, and no set twice.")
        with seeded(0):
            self.head = _GivenBeliefs(1, family) if kind == "belief" else _GivenMasses(1, family, activation="softmax")
        places = {members: place for place, members in enumerate(given)}
        self.head.order = [places[members] for members in family.sets]


def readout_for(
    outputs: Tensor, kind: str | None, sets: Sets | None, threshold: float | None
) -> tuple[Classifier, str]:
    """(the reader, what it takes the outputs for), given ``outputs`` [B, W]."""
    width, finite = outputs.shape[1], outputs[outputs.isfinite().all(1)]
    if (kind in ("belief", "mass")) != (sets is not None):
        raise InputError("--output belief and --output mass need --focal-sets, which serves nothing else.")
    if threshold is not None and width != 1:
        raise InputError(f"--threshold serves a model with one output, and this has {width}. Leave it out.")
    if kind:
        _check_range(kind, outputs, finite)
    if sets is not None and kind:
        return _random_sets(kind, sets, outputs), f"classes from the {kind} of {width} sets"
    reader, words = _one_output(kind, finite, threshold or 0.5) if width == 1 else _for_each_class(kind, finite)
    reader.n_classes = max(width, 2)
    return reader, words


def check_reading(reader: Classifier, kind: str | None, outputs: Tensor) -> None:
    """Refuses outputs that are not of the stated ``kind``, or not the probabilities that the first ones looked like."""
    finite = outputs[outputs.isfinite().all(1)]
    if kind:
        return _check_range(kind, outputs, finite)
    in_range = _sum_to_one(finite) if outputs.shape[1] > 1 else ((finite >= 0) & (finite <= 1)).all()
    if len(finite) and not in_range and (reader.gives_probabilities or getattr(reader, "is_probability", False)):
        raise InputError(
            "The model's outputs look like probabilities for the first images, but not for all: they reach from "
            f"{finite.min():.4g} to {finite.max():.4g}. Say what they are, such as --output logits."
        )


def _check_range(kind: str, outputs: Tensor, finite: Tensor) -> None:
    if not len(finite):
        return
    (low, high), (least, most) = _RANGES.get(kind, (-math.inf, math.inf)), map(float, finite.aminmax())
    if least < low - _ROUNDING or most > high + _ROUNDING:
        raise InputError(
            f"With --output {kind} the outputs must lie in [{low:g}, {high:g}], but they reach from {least:.4g} to "
            f"{most:.4g}. Apply the missing activation in the factory; for evidence, use --output pre-evidence:ACT."
        )
    probs = finite.exp() if kind == "log-probs" else finite
    if kind in ("probs", "log-probs") and outputs.shape[1] > 1 and not _sum_to_one(probs):
        raise InputError(
            f"With --output {kind} an image's probabilities must sum to 1, but they sum to {probs[0].sum():.4g}. "
            "For several labels a sample, give targets [n, labels]; for beliefs use --output belief."
        )


def _sum_to_one(probs: Tensor) -> bool:
    return bool(len(probs) and (probs >= 0).all() and ((probs.sum(1) - 1).abs() < _SUM_TOLERANCE).all())


def _one_output(kind: str | None, finite: Tensor, threshold: float) -> tuple[Classifier, str]:
    if kind not in (None, "logits", "probs"):
        raise InputError(f"A model with one output gives a logit or a probability, not {kind}. Change --output.")
    is_probability = kind == "probs" if kind else bool(((finite >= 0) & (finite <= 1)).all())
    words = f"classes from one {'probability' if is_probability else 'logit'}, class 1 above probability {threshold:g}"
    return OneOutput(is_probability, threshold), words


def _for_each_class(kind: str | None, finite: Tensor) -> tuple[Classifier, str]:
    if kind == "probs" or (kind is None and _sum_to_one(finite)):
        return Probabilities(), "probabilities"
    if kind in ("alpha", "evidence"):
        return Concentrations(prior=float(kind == "evidence")), f"values of {kind}"
    if kind and kind.startswith("pre-evidence:"):
        activation = kind.partition(":")[2]
        return PreEvidence(activation), f"values whose {activation} is the evidence"
    return Logits(), "log-probabilities" if kind == "log-probs" else "logits"


def _random_sets(kind: str, sets: Sets, outputs: Tensor) -> Classifier:
    everything = sorted({member for members in sets for member in members})
    if outputs.shape[1] == len(sets) + 1 and everything not in [sorted(members) for members in sets]:
        sets = [*sets, everything]  # as our own masses have it
    if outputs.shape[1] != len(sets):
        raise InputError(f"The model has {outputs.shape[1]} outputs, but --focal-sets gives {len(sets)} sets.")
    return RandomSets(kind, sets).to(outputs.device)
