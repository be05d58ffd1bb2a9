"""Where runners work: the store, the device, and the limits of one command."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from rsbench.config.settings import Settings
from rsbench.core.compute import Batcher
from rsbench.core.deadline import Deadline
from rsbench.data.dataset import Dataset, Split
from rsbench.inputs.scores import Functions
from rsbench.storage.store import Store


@dataclass(frozen=True, eq=False, kw_only=True)
class Workspace:
    settings: Settings
    store: Store
    cache: Path | None
    device: torch.device
    batcher: Batcher
    deadline: Deadline
    keeps_examples: bool
    """Whether each sample's best adversarial example is stored, even without ``save_adversarial``."""
    own_scores: Functions
    """The user's, by their names."""
    _parts: dict[tuple[Dataset, int, int], Split] = field(default_factory=dict)

    def test_part(self, dataset: Dataset, start: int, stop: int) -> Split:
        """The same object each time, so that its images are hashed once."""
        return self._parts.setdefault((dataset, start, stop), dataset.test[start:stop])
