"""Trained competitors on demand: from the store if they are there, else trained and stored."""

import copy
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from rsbench.config.settings import Settings
from rsbench.core.compute import Batcher
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.core.focal_sets import FocalSets
from rsbench.core.seeds import derive_seed, seeded
from rsbench.data.dataset import Dataset, Split, as_pixels
from rsbench.data.noise import with_label_noise
from rsbench.data.overlap import copied_share
from rsbench.data.protocols import with_long_tail
from rsbench.data.unlabelled import load_ood
from rsbench.inputs.handles import ModelHandle
from rsbench.models.backbones import TEXT_TOKENS, check_fits, default_backbone
from rsbench.models.competitor import Blueprint, Competitor, Options, Role
from rsbench.models.contract import check_contract
from rsbench.runners.options import CompetitorOptions
from rsbench.runners.stored_features import StoredFeatures
from rsbench.storage import keys, migrations
from rsbench.storage.store import Entry, Store
from rsbench.training.augment import default_augmentation
from rsbench.training.loop import Recipe, Trainer
from rsbench.training.registry import COMPETITORS, Registry, registry_with

log = logging.getLogger(__name__)
SAVE_EVERY_SECONDS = 30.0
_PROBED = 64
Notes = list[tuple[int, str, float]]


def _kind_of(card: dict[str, Any], file: str | None) -> type[Competitor]:
    if "file" not in card:
        return COMPETITORS[card["competitor"]]
    kind = registry_with([file := file or card["file"]]).get(card["competitor"])
    if kind is None or card["version"][1] not in (kind.version, migrations.earlier_version_of(file)):
        raise InputError(f"{file} has changed since {card['competitor']} was trained. Train it again.")
    return kind


def restore(
    entry: Entry, device: torch.device, kind: type[Competitor] | None = None, file: str | None = None
) -> Competitor:
    """A frozen competitor from its checkpoint alone. A user's also needs its ``file``, by default where it was."""
    kind, plan = kind or _kind_of(entry.card, file), entry.card["blueprint"]
    focal_sets = plan["focal_sets"] and FocalSets(**plan["focal_sets"])
    blueprint = Blueprint(**plan | {"shape": tuple(plan["shape"]), "focal_sets": focal_sets, "pretrained": False})
    with seeded(0):
        model = kind(blueprint, kind.options_type(**entry.card["options"]))
    model.load_state_dict(entry.tensors)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.restored_structure = model.structure()
    return model.eval().requires_grad_(False)


def title(role: Role) -> str:
    return role.name if role.name in (role.competitor, "surrogate") else f"{role.name} member {role.member + 1}"


class CheckpointCache:
    """Making one tries the backbone, so that bad input shows before long work."""

    _given: Split | None = None

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        store: Store,
        device: torch.device,
        batcher: Batcher,
        focal_sets: Callable[[], FocalSets],
        registry: Registry,
    ) -> None:
        self.dataset, self.store, self.device, self.batcher = dataset, store, device, batcher
        self.focal_sets, self.registry = focal_sets, registry
        self.options = CompetitorOptions(settings.option_tables, registry)
        train, self.validation = dataset.for_training(settings.train_limit)
        if settings.imbalance:
            train, self.validation = with_long_tail(train, self.validation, dataset.class_names, settings.imbalance)
        self.train = with_label_noise(
            train, dataset.n_classes, settings.label_noise, settings.noise_kind, settings.split
        )
        self.outliers = None
        if settings.outliers:
            self.outliers = load_ood(settings.outliers, Path(settings.data_root), dataset, None, True).split
            self.outliers = replace(self.outliers, hashed_as=train.hashed_as)
            if shared := copied_share(self.outliers, dataset.test, settings.limit):
                raise InputError(
                    f"{shared:.0%} of --outliers or of the test samples are in both. Give data of none of the classes."
                )
        backbone = settings.backbone or default_backbone(dataset.shape, dataset.kind)
        check_fits(backbone, dataset.kind)
        if settings.train_noise and (settings.freeze_backbone or dataset.kind == "text"):
            raise InputError("Noise cannot be added to texts or to stored features. Give --train-noise 0.")
        pretrained = settings.pretrained or dataset.kind == "text"
        shape = (1, 1, settings.max_tokens or TEXT_TOKENS) if dataset.kind == "text" else dataset.shape
        self.plan = Blueprint(
            backbone, shape, dataset.n_classes, None, settings.backbone_size, pretrained, dataset.kind
        )
        self.plan = replace(self.plan, frozen=settings.freeze_backbone, dense=settings.dense)
        if len(dataset.target_shape) == 1:
            self.plan = replace(self.plan, labels=dataset.target_shape[0])
        if (backbone == "unet") != (len(dataset.target_shape) == 2) or (backbone == "unet" and settings.backbone_size):
            raise InputError("Masks need --backbone unet, at their own size, and that backbone serves nothing else.")
        with seeded(0):
            start = self.plan.build_backbone()
        # An encoder may be a folder, whose weights can change under the same name.
        self._start = {"encoder": digest([*start.state_dict().values()])} if dataset.kind == "text" else {}
        self.features = StoredFeatures(start, backbone, store, device, batcher) if self.plan.frozen else None
        if self.features:
            self.features.check_size(self.train)
            self._start = {"features": self.features.key}
        self.recipe = Recipe(
            settings.epochs,
            settings.train_batch_size,
            settings.learning_rate,
            settings.cooldown,
            settings.weight_decay,
            settings.augment or ("none" if self.features else default_augmentation(dataset.shape)),
            settings.optimiser,
            # Off CUDA, False is the default, and must have the default's key.
            settings.bfloat16 if device.type == "cuda" else settings.bfloat16 or None,
            settings.train_noise or 0.0,
        )

    def _options(self, role: Role) -> Options:
        return self.options.of(role.competitor, dict(role.options))

    def _why_unsupported(self, role: Role) -> str:
        kind, options = self.registry[role.competitor], self._options(role)
        if self.dataset.target_shape and not (kind.classifies_elements or kind.file):
            return "it takes one class a sample. Choose cnn, mc-dropout, ensemble, edl or rsnn, and pgd, fast or trades"
        if why := kind.why_unsupported(self.dataset.kind, options):
            return why
        if parts := self.parts(role):
            return self._why_unsupported(parts[0])
        if not kind.methods:
            return ""
        sets = FocalSets(self.plan.n_classes, []) if kind.uses_focal_sets else None  # the real ones take training
        with seeded(0):
            return kind(replace(self.plan, focal_sets=sets, pretrained=False), options).why_untrainable()

    def check(self, name: str) -> None:
        kind = self.registry[name]
        if why := self._why_unsupported(Role(name, name)):
            raise InputError(f"{name} cannot be trained on {self.dataset.name}: {why}.")
        if kind.uses_outliers and not self.outliers:
            raise InputError(
                f"{name} needs outliers to train on. Name some with --outliers: data that is of none of the classes, "
                "and is not an --ood set."
            )

    def key(self, role: Role, seed: int) -> str:
        return migrations.checkpoint_key(self._description(role, seed), self.store.list_keys(keys.CHECKPOINTS))

    def epochs_done(self, role: Role, seed: int) -> int | None:
        """Of a training that was cut off or has not begun; None if the checkpoint is stored."""
        if not any((self.store.root / kind).exists() for kind in (keys.CHECKPOINTS, keys.UNFINISHED)):
            return 0  # which spares decoding every training image for the key
        key = self.key(role, seed)
        if key in self.store.list_keys(keys.CHECKPOINTS):
            return None
        return max(map(int, self.store.list_keys(f"{keys.UNFINISHED}/{key}")), default=0)

    def model(self, role: Role, seed: int) -> tuple[Competitor, dict[str, Any]]:
        """The trained model, frozen and on the device, and its card."""
        key = self.key(role, seed)
        entry = self.store.get(keys.CHECKPOINTS, key) or self._make(role, seed, key)
        kind = self.registry[role.competitor]
        return restore(entry, self.device, kind), {"checkpoint": key, **entry.card}

    def _blueprint(self, role: Role) -> Blueprint:
        focal_sets = self.focal_sets() if self.registry[role.competitor].uses_focal_sets else None
        return replace(self.plan, focal_sets=focal_sets)

    def parts(self, role: Role) -> list[Role]:
        parts = self.registry[role.competitor].parts(self._options(role))
        # In another role, such as the surrogate's, it must share no network with the competitor itself.
        return parts if role.name == role.competitor else [p._replace(name=f"{role.name}/{p.name}") for p in parts]

    def _description(self, role: Role, seed: int) -> dict[str, Any]:
        parts = [self.key(part, seed) for part in self.parts(role)]
        kind, options = self.registry[role.competitor], self._options(role).model_dump()
        return {
            **keys.checkpoint(kind.version, role, seed, options, self._blueprint(role), self.recipe),
            "train": self.train.fingerprint,
            **self._start,
            **({"parts": parts} if parts else {}),
            **({"validation": self.validation.fingerprint} if parts or kind.methods else {}),
            **({"domain": domain} if kind.methods and (domain := self.dataset.domain.recorded()) else {}),
            **({"outliers": outliers.fingerprint} if (outliers := self._outliers_of(kind)) else {}),
        }

    def _outliers_of(self, kind: type[Competitor]) -> Split | None:
        return self.outliers if kind.uses_outliers or kind.takes_outliers else None

    def untrained(self, role: Role, seed: int) -> Competitor:
        blueprint = self._blueprint(role)
        with seeded(derive_seed(seed, role.name, role.member, "weights")):
            model = self.registry[role.competitor](blueprint, self._options(role))
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def on(self, labelled: Split, epochs: int, focal_sets: Callable[[], FocalSets]) -> Self:
        """One that has no other labels than these, not even for validation. They are `inputs` already."""
        other = copy.copy(self)
        other.train = other.validation = labelled
        other.recipe, other.focal_sets, other._given = replace(self.recipe, epochs=epochs), focal_sets, labelled
        return other

    def unstored(self, role: Role, seed: int) -> Competitor:
        """Trained, and frozen, without a trace in the store."""
        parts = [self.unstored(part, seed) for part in self.parts(role)]
        self._fit(model := self.untrained(role, seed), parts, role, seed, None)
        return model.eval().requires_grad_(False)

    def _fit(self, model: Competitor, parts: list[Competitor], role: Role, seed: int, key: str | None) -> Notes:
        notes = []
        self._check_users(model, is_trained=False)
        if parts:
            model.eval().assemble(
                parts, self.inputs(model, self.train), self.inputs(model, self.validation), self.batcher
            )
        else:
            notes = self._train(model, role, seed, key)
        self._check_users(model, is_trained=True)
        return notes

    def _make(self, role: Role, seed: int, key: str) -> Entry:
        parts = [self.model(part, seed)[0] for part in self.parts(role)]
        model, started = self.untrained(role, seed), time.perf_counter()
        notes = self._fit(model, parts, role, seed, key)
        made = {"device": self.device.type, "threads": torch.get_num_threads(), "batch_size": self.batcher.size}
        made["seconds"] = round(time.perf_counter() - started, 1)
        card = {**self._description(role, seed), "class_names": self.dataset.class_names, "made": made}
        card |= {name: value for name, value in (("notes", notes), ("file", model.file)) if value}
        entry = self.store.put(keys.CHECKPOINTS, key, card, model.state_dict())
        self.store.discard_namespace(f"{keys.UNFINISHED}/{key}")
        return entry

    def _check_users(self, model: Competitor, is_trained: bool) -> None:
        if model.file and not self.dataset.target_shape:
            few = self.train[: min(self.batcher.size, _PROBED)]
            check_contract(model, as_pixels(few.images(), self.device), few.labels.to(self.device), is_trained)

    def inputs(self, model: Competitor, split: Split) -> Split:
        """What the model is fitted on: the images, or their stored features."""
        is_done = model.trains_on_pixels or split is self._given
        return self.features.of(split) if self.features and not is_done else split

    def trainer(self, model: Competitor, train: Split, seed: int, outliers: Split | None = None) -> Trainer:
        return Trainer(model, train, self.recipe, seed, self.batcher, self.dataset.domain, outliers, self.validation)

    def _train(self, model: Competitor, role: Role, seed: int, key: str | None) -> Notes:
        outliers = self._outliers_of(type(model))
        outliers = outliers and self.inputs(model, outliers)
        trainer = self.trainer(
            model, self.inputs(model, self.train), derive_seed(seed, role.name, role.member), outliers
        )
        if key is None:
            deque(trainer.epochs(f"Training {title(role)}"), 0)
            return []
        namespace, course = f"{keys.UNFINISHED}/{key}", trainer.course
        for epoch in reversed(self.store.list_keys(namespace)):
            if saved := self.store.get(namespace, epoch):
                trainer.resume(saved.tensors)
                break
        resumed = f", resuming after epoch {course.epoch}" if course.epoch else ""
        log.info("Training %s (seed %d) for %d epochs%s.", title(role), seed, self.recipe.epochs, resumed)
        saved_at = time.monotonic()
        for _ in trainer.epochs(f"Training {title(role)}"):
            if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                self.store.put(namespace, f"{course.epoch:08}", {}, trainer.state())
                for older in self.store.list_keys(namespace)[:-1]:
                    self.store.discard(namespace, older)
                saved_at = time.monotonic()
        return course.notes()


def trained(cache: CheckpointCache, role: Role, seed: int, is_dry: bool) -> ModelHandle:
    """Trains it if need be. The weights are loaded again when wanted, so that one model is in memory at a time."""
    handle = partial(ModelHandle, role.competitor, seed, dataset=cache.dataset)
    if is_dry and cache.epochs_done(role, seed) is not None:
        untrained = cache.untrained(role, seed).eval().requires_grad_(False)
        return handle("", untrained.random, {"checkpoint": ""}, lambda: untrained)
    model, card = cache.model(role, seed)
    about = {"checkpoint": card["checkpoint"], "weights": card["sha256"]} | ({"file": model.file} if model.file else {})
    key, notes = keys.trained_model(card), card.get("notes", ())
    return handle(
        key,
        model.random,
        about,
        lambda: cache.model(role, seed)[0],
        notes=notes,
        clean_inputs=cache.inputs if cache.features and not is_dry else None,
    )
