"""Where the results of one model on one shard of the test split are filed, and the clean result itself."""

from dataclasses import dataclass
from typing import Any

import torch

from rsbench.attacks.judge import JUDGE_VERSION, deployed_log_probs
from rsbench.core.classifier import Classifier, decide
from rsbench.core.compute import Batcher
from rsbench.core.digest import digest
from rsbench.data.dataset import Split, as_pixels
from rsbench.runs.contenders import Contender
from rsbench.runs.store import Entry, Store

CLEAN = "clean"


@dataclass(frozen=True)
class Shard:
    """Consecutive test samples: the unit of attack work."""

    number: int
    rows: slice
    split: Split


def shards_of(test: Split, size: int) -> list[Shard]:
    spans = [slice(start, start + size) for start in range(0, len(test), size)]
    return [Shard(number, rows, test[rows]) for number, rows in enumerate(spans)]


@dataclass(frozen=True)
class Subject:
    """A model and a shard. Whatever any attack has found for the two stays true, whatever its settings were."""

    contender: Contender
    shard: Shard
    draws: int

    @property
    def key(self) -> str:
        draws = self.draws if self.contender.random else None
        return digest([JUDGE_VERSION, self.contender.key, self.shard.split.fingerprint, draws])

    def shelf(self, kind: str, norm: str) -> str:
        """``kind`` is ``attacks`` or ``witnesses``."""
        return f"{kind}/{self.key}/{norm}-{self.contender.seed}"

    def clean(self, store: Store) -> Entry | None:
        return store.get(f"attacks/{self.key}", CLEAN)

    def predict(self, store: Store, model: Classifier, device: torch.device, batcher: Batcher) -> Entry:
        log_probs = deployed_log_probs(model, as_pixels(self.shard.split.images(), device), self.draws, batcher)
        card: dict[str, Any] = {"nan_outputs": int(log_probs.isnan().any(1).sum())}
        return store.put(f"attacks/{self.key}", CLEAN, card, {"predictions": decide(log_probs)})
