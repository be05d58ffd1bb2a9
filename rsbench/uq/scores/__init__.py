"""The scores by name. No other file compares their names."""

from collections.abc import Iterable, Mapping

from rsbench.uq.scores.ash import Shaped
from rsbench.uq.scores.base import Score
from rsbench.uq.scores.knn import NearestNeighbours
from rsbench.uq.scores.mahalanobis import Mahalanobis
from rsbench.uq.scores.maxlogit import MaxLogit
from rsbench.uq.scores.react import Rectified
from rsbench.uq.scores.rmds import RelativeMahalanobis
from rsbench.uq.scores.softmax import Energy, MaxProbability, Odin
from rsbench.uq.scores.vim import VirtualLogit

SCORES: dict[str, Score] = {
    "msp": MaxProbability(),
    "energy": Energy(),
    "odin": Odin(),
    "mahalanobis": Mahalanobis(),
    "maxlogit": MaxLogit(),
    "knn": NearestNeighbours(),
    "vim": VirtualLogit(),
    "react": Rectified(),
    "ash": Shaped(),
    "rmds": RelativeMahalanobis(),
}
EVERY_SCORE, USUAL_HEADLINE = "all", "entropy"
GENERIC = tuple(dict.fromkeys(["msp", "entropy", *SCORES]))
_OF_MODELS = ("credal_width", "top_two", "expected_entropy", "mutual_information", "vacuity", "differential_entropy")
KNOWN = (*GENERIC, *_OF_MODELS)
SIGNED = (*(name for name, score in SCORES.items() if score.is_signed), "differential_entropy")


def needing(need: str, names: Iterable[str], scores: Mapping[str, Score] = SCORES) -> list[str]:
    return [name for name in names if name in scores and need in scores[name].needs]
