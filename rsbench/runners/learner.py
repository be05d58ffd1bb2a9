"""One competitor under one seed, trained afresh on each set of labels. Its answers are stored, not its weights."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.budgeting.confusion import Confusion
from rsbench.core.classifier import decide
from rsbench.core.focal_sets import FocalSets
from rsbench.core.seeds import derive_seed
from rsbench.data.dataset import Split
from rsbench.inputs.handles import probe_images
from rsbench.models.competitor import Competitor, Role
from rsbench.models.competitors.cnn import CNN
from rsbench.runners.checkpoints import CheckpointCache
from rsbench.runners.focal_sets import Budgeter
from rsbench.runners.workspace import Workspace
from rsbench.storage import keys
from rsbench.storage.store import Entry
from rsbench.uq.acquisition import read_pool

STEPS, LEAST_EPOCHS = 300, 10


class Learner:
    def __init__(self, workspace: Workspace, cache: CheckpointCache, name: str, seed: int, pool: Split) -> None:
        self.workspace, self.role, self.seed, self.pool = workspace, Role(name, name), seed, pool
        self.cache, self.settings, self.dataset = cache, workspace.settings, cache.dataset
        self.test = workspace.test_part(self.dataset, 0, self.settings.limit or len(self.dataset.test))

    @cached_property
    def first_labels(self) -> np.ndarray:
        """Places in the pool: ``initial`` of each class, the same for every model and strategy."""
        return np.flatnonzero(self.pool.rank_in_class(derive_seed(self.seed, "labels") % 2**32) < self.settings.initial)

    @cached_property
    def untrained(self) -> Competitor:
        """With any focal sets, so that it costs no training."""
        sets = FocalSets(self.dataset.n_classes, [(0, 1)])
        return self.cache.on(self.pool, 1, lambda: sets).untrained(self.role, self.seed).eval()

    def deployed(self, model: Competitor) -> DeployedModel:
        probe = probe_images(self.dataset, self.workspace.device)
        return DeployedModel(model, self.settings.draws, self.workspace.batcher, probe)

    def inputs(self, split: Split) -> Split:
        """The images, or a frozen backbone's stored features. Slice a pool afterwards, so that rounds share them."""
        return self.cache.inputs(self.untrained, split)

    def epochs(self, n: int) -> int:
        usual = max(LEAST_EPOCHS, math.ceil(STEPS / math.ceil(n / self.settings.train_batch_size)))
        return self.settings.epochs if "epochs" in self.settings.model_fields_set else usual

    def _trained_on(self, labelled: Split) -> CheckpointCache:
        return self.cache.on(labelled, self.epochs(len(labelled)), lambda: self._focal_sets)

    def key(self, labelled: Split, choice: Any) -> str:
        weights = self._trained_on(labelled).key(self.role, self.seed)
        return keys.active_round(weights, self.test.fingerprint, self.settings.draws, choice)

    def round(self, labelled: Split, choice: Any, then: Callable[[DeployedModel], dict[str, Tensor]]) -> Entry:
        """Its card has the test ``accuracy``, and its tensors are what ``then`` gives, which ``choice`` must decide."""

        def make() -> tuple[dict[str, float], dict[str, Tensor]]:
            deployed = self.deployed(self._trained_on(labelled).unstored(self.role, self.seed))
            answers = decide(deployed.model.log_probs(read_pool(deployed, self.inputs(self.test)))).cpu()
            return {"accuracy": int((answers == self.test.labels).sum()) / len(self.test)}, then(deployed)

        return self.workspace.store.get_or_put(keys.ROUNDS, self.key(labelled, choice), make)

    @cached_property
    def _focal_sets(self) -> FocalSets:
        """The pairs that a cnn of the first labels confuses most in the pool. Budgeting would read every label."""
        budgeter, cnn = (
            Budgeter(self.settings, self.cache),
            Learner(self.workspace, self.cache, CNN.name, self.seed, self.pool),
        )
        pool, n = cnn.inputs(self.pool), self.dataset.n_classes

        def most_confused(deployed: DeployedModel) -> dict[str, Tensor]:
            pairs = torch.triu_indices(n, n, offset=1)
            confusion = Confusion(read_pool(deployed, pool).softmax(1).cpu()).pair_bound()[pairs[0], pairs[1]]
            return {"pairs": pairs.T[confusion.argsort(descending=True, stable=True)[: budgeter.count]]}

        found = cnn.round(pool[self.first_labels], ["pairs", budgeter.count, self.pool.fingerprint], most_confused)
        return FocalSets(n, [*map(tuple, found.tensors["pairs"].tolist()), *budgeter.added])
