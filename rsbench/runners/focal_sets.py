"""Focal sets from the store if they are there, else chosen and stored."""

import logging
from dataclasses import asdict

from torch import Tensor

from rsbench.budgeting import features
from rsbench.budgeting.choice import Budget, Members, ScoredSet, choose_sets, embedding_of, set_count
from rsbench.config.settings import Settings
from rsbench.core.digest import digest
from rsbench.core.errors import InputError, unknown
from rsbench.core.focal_sets import MAX_SETS, FocalSets
from rsbench.data.dataset import Split
from rsbench.models.backbones import timm_with
from rsbench.models.competitor import Role
from rsbench.models.competitors.cnn import CNN
from rsbench.runners.checkpoints import CheckpointCache
from rsbench.storage import keys
from rsbench.storage.store import Entry

log = logging.getLogger(__name__)
# One family serves every seed of a run, and must not change with the list of seeds.
EXTRACTOR = Role(CNN.name, CNN.name), 0


class Budgeter:
    """Making one checks the settings; `budget` does the work."""

    def __init__(self, settings: Settings, cache: CheckpointCache) -> None:
        self.cache, self.method, self.extractor = cache, settings.method, settings.extractor
        self.stored = cache.features if self.extractor == CNN.name else None
        """A frozen backbone's features, which take the place of the cnn's."""
        self.needs_cnn, dataset = self.extractor == CNN.name and not self.stored, cache.dataset
        features.check_size(cache.train, dataset.n_classes)
        if self.extractor.startswith("timm:"):
            timm_with(self.extractor.removeprefix("timm:"))
        elif self.extractor != CNN.name:
            raise unknown("extractor", self.extractor, [CNN.name], "timm:NAME")
        self.count = set_count(settings.sets, dataset.n_classes)
        if settings.sets is not None and self.count < settings.sets:
            log.warning("%d classes have only %d compound sets, so that is K.", dataset.n_classes, self.count)
        self.added = [_members(names, dataset.class_names) for names in settings.add_set]
        if dataset.n_classes + self.count + len(self.added) > MAX_SETS:
            raise InputError(f"Classes and compound sets together are limited to {MAX_SETS}. Lower --sets.")

    def _description(self) -> dict[str, object]:
        cache, n = self.cache, self.cache.dataset.n_classes
        extractor = self.stored.key if self.stored else cache.key(*EXTRACTOR) if self.needs_cnn else self.extractor
        data = [cache.train.fingerprint, cache.validation.fingerprint, n]
        return keys.budget(self.method, self.count, FocalSets(n, self.added).compound, extractor, data)

    @property
    def key(self) -> str:
        return digest(self._description())

    def is_stored(self) -> bool:
        return bool(self.cache.store.list_keys(keys.BUDGETS) and self.cache.store.get(keys.BUDGETS, self.key))

    def budget(self) -> Budget:
        def choose() -> tuple[dict[str, object], dict[str, Tensor]]:
            chosen = self._choose()
            card = self._description() | {"sets": [_storable(scored) for scored in chosen.sets]}
            return card, {"points": chosen.points, "labels": chosen.labels}

        return _restored(self.cache.store.get_or_put(keys.BUDGETS, self.key, choose), self.cache.dataset.n_classes)

    def timm_extractor(self) -> features.TimmExtractor | None:
        name, cache = self.extractor.removeprefix("timm:"), self.cache
        return None if name == CNN.name else features.TimmExtractor(name, cache.dataset.shape).to(cache.device)

    def samples(self) -> tuple[Split, Split]:
        cache = self.cache
        return features.samples(cache.train, cache.validation, cache.dataset.n_classes, embedding_of(self.method))

    def _choose(self) -> Budget:
        log.info(
            "Choosing %d focal sets by %s, on the features of %s.",
            self.count,
            self.method,
            self.cache.plan.backbone if self.stored else self.extractor,
        )
        seen, held_out = self.samples()
        if self.cache.dataset.target_shape:
            cnn = self.cache.model(*EXTRACTOR)[0]
            assert isinstance(cnn, CNN)
            embedded, labels = features.of_elements(cnn.backbone, seen, self.cache.device)
            probs = features.of_elements(cnn, held_out, self.cache.device)[0].softmax(1)
            return choose_sets(embedded, labels, probs, self.method, self.count, self.added)
        embedded, probs = self._features_and_probabilities(seen, held_out)
        return choose_sets(embedded, seen.labels, probs, self.method, self.count, self.added)

    def _features_and_probabilities(self, seen: Split, held_out: Split) -> tuple[Tensor, Tensor]:
        cache = self.cache
        if self.stored:
            pairs = (seen, cache.train), (held_out, cache.validation)
            fitted, tested = (self.stored.of(whole).read(part.index).flatten(1) for part, whole in pairs)
        elif network := self.timm_extractor():
            fitted, tested = (features.extract(network, one, cache.device, cache.batcher) for one in (seen, held_out))
        else:
            cnn = cache.model(*EXTRACTOR)[0]
            assert isinstance(cnn, CNN)
            logits = features.extract(cnn, held_out, cache.device, cache.batcher)
            return features.extract(cnn.backbone, seen, cache.device, cache.batcher), logits.softmax(1)
        return fitted, features.probe_probabilities(fitted, seen.labels, tested, cache.dataset.n_classes)


def _members(names: tuple[str, ...], class_names: tuple[str, ...]) -> Members:
    """Classes by name or, failing that, by number."""
    numbers = {str(k): k for k in range(len(class_names))} | {name: k for k, name in enumerate(class_names)}
    for name in names:
        if name not in numbers:
            raise unknown("class in --add-set", name, class_names)
    members = tuple(sorted({numbers[name] for name in names}))
    if len(members) < 2:
        raise InputError(f"--add-set {','.join(names)} needs two or more different classes, as in cat,dog.")
    return members


def _storable(scored: ScoredSet) -> dict[str, object]:
    return asdict(scored) | {"distance": str(scored.distance)}  # JSON has no infinity


def _restored(entry: Entry, n_classes: int) -> Budget:
    sets = [
        ScoredSet(tuple(s["members"]), s["overlap"], float(s["distance"]), s["confusion"], s["added"])
        for s in entry.card["sets"]
    ]
    return Budget(n_classes, tuple(sets), entry.tensors["points"], entry.tensors["labels"])
