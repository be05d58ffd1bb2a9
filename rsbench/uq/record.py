"""What is known of one model's scores, sample by sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rsbench.uq import metrics

SAMPLE_COLUMNS = ("model", "seed", "data", "index", "label", "prediction", "eps", "aim")
_ARRAYS = ("labels", "predictions", "log_probs", "scores", "nonconformity", "ranking", "hidden", "uncovered")


@dataclass
class Cost:
    forwards: int = 0
    backwards: int = 0
    seconds: float = 0.0
    probed: int = 0
    probe_wins: int = 0

    def add(self, card: Mapping[str, Any]) -> None:
        for name in ("forwards", "backwards", "seconds", "probed", "probe_wins"):
            setattr(self, name, getattr(self, name) + card.get(name, 0))


@dataclass(frozen=True)
class Thresholds:
    """Fixed on the validation split."""

    scores: np.ndarray
    """[S]: an input is accepted up to this score."""
    nonconformity: np.ndarray
    """[K]: a class is in the conformal set up to this nonconformity."""
    samples: int


@dataclass
class ScoreRecord:
    """n counts test images, S the ``names``, K the ``kinds`` of nonconformity, and G the grid, which starts at 0."""

    model: str
    seed: int
    names: list[str]
    kinds: list[str]
    skipped: dict[str, str]
    """Why each score that is not among ``names`` is not."""
    is_evidential: bool
    labels: np.ndarray
    predictions: np.ndarray
    log_probs: np.ndarray
    scores: np.ndarray
    """[n, S]."""
    nonconformity: np.ndarray
    """[n, K, N]."""
    thresholds: Thresholds | None = None
    ood: dict[str, np.ndarray] = field(default_factory=dict)
    """[images, G, S] for each OoD set."""
    ranking: np.ndarray = field(init=False)
    """[n, G, S], with every answer as it was."""
    hidden: np.ndarray = field(init=False)
    """[n, G, S] at a wrong answer, or +inf."""
    uncovered: np.ndarray = field(init=False)
    """[n, G, K]: of the true class."""
    costs: dict[str, Cost] = field(default_factory=dict)
    corruptions: list[dict[str, Any]] = field(default_factory=list)
    """Its rows of that table."""
    headline: str = ""
    samples: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """The (index, clean prediction) of the samples of each OoD set, and of the test samples under the empty name."""

    def packed(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """(what JSON can hold, the arrays): enough to make its rows of the tables again."""
        arrays = {name: vars(self)[name] for name in _ARRAYS if name in vars(self)}
        arrays |= {f"ood/{name}": values for name, values in self.ood.items()}
        arrays |= {"accept": self.thresholds.scores, "cover": self.thresholds.nonconformity} if self.thresholds else {}
        return {"names": self.names, "kinds": self.kinds}, arrays

    @classmethod
    def unpacked(
        cls, model: str, seed: int, card: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> "ScoreRecord":
        thresholds = Thresholds(arrays["accept"], arrays["cover"], 0) if "accept" in arrays else None
        ood = {name.removeprefix("ood/"): values for name, values in arrays.items() if name.startswith("ood/")}
        clean: list[Any] = [*(arrays[name] for name in _ARRAYS[:5]), thresholds, ood]
        record = cls(model, seed, card["names"], card["kinds"], {}, False, *clean)
        vars(record).update({name: arrays[name] for name in _ARRAYS[5:] if name in arrays})
        return record

    @property
    def right(self) -> np.ndarray:
        return self.predictions == self.labels

    @cached_property
    def probs(self) -> np.ndarray:
        return probabilities(self.log_probs)


def probabilities(log_probs: np.ndarray) -> np.ndarray:
    """[n, N]. Outputs with a NaN say nothing, so they are uniform."""
    return np.nan_to_num(np.exp(log_probs), nan=1 / log_probs.shape[1]).clip(0, 1)


def fit_thresholds(scores: np.ndarray, nonconformity: np.ndarray, accept: float, coverage: float) -> Thresholds:
    """From the validation split's scores [m, S] and its true classes' nonconformity [m, K]."""
    return Thresholds(
        np.array([metrics.threshold(column, accept) for column in scores.T]),
        np.array([metrics.conformal_limit(column, coverage) for column in nonconformity.T]),
        len(scores),
    )
