"""The scores by name. No other file compares their names."""

from collections.abc import Iterable

from rsbench.uq.scores.base import Score
from rsbench.uq.scores.mahalanobis import Mahalanobis
from rsbench.uq.scores.softmax import Energy, MaxProbability, Odin

SCORES: dict[str, Score] = {
    "msp": MaxProbability(),
    "energy": Energy(),
    "odin": Odin(),
    "mahalanobis": Mahalanobis(),
}
GENERIC = tuple(dict.fromkeys(["msp", "entropy", *SCORES]))
_OF_MODELS = ("credal_width", "top_two", "expected_entropy", "mutual_information", "vacuity", "differential_entropy")
KNOWN = (*GENERIC, *_OF_MODELS)
SIGNED = (*(name for name, score in SCORES.items() if score.is_signed), "differential_entropy")


def needing(need: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in SCORES and need in SCORES[name].needs]
