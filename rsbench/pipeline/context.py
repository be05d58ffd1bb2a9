"""What the stages of one command share: the settings, the data, the models, the store and the device.

The planner makes it from what the stages need. Each part is loaded on first use.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from rsbench.attacks.deployed import DeployedModel
from rsbench.core.compute import batcher_for, resolve_device
from rsbench.core.deadline import Deadline
from rsbench.core.errors import InputError, summary
from rsbench.core.focal_sets import FocalSets
from rsbench.data.dataset import Dataset, View
from rsbench.data.load import load_dataset
from rsbench.execution.units import Unit
from rsbench.inputs import external
from rsbench.inputs.handles import ModelHandle
from rsbench.inputs.scores import users_scores
from rsbench.models.backbones import timm_config
from rsbench.models.competitor import Role
from rsbench.models.competitors.cnn import CNN
from rsbench.models.external.loaders import is_users
from rsbench.models.external.loaders.hubs import timm_framing
from rsbench.pipeline.command import Command, Needs
from rsbench.runners import identity
from rsbench.runners.checkpoints import CheckpointCache, trained
from rsbench.runners.focal_sets import Budgeter
from rsbench.runners.workspace import Workspace
from rsbench.storage import keys
from rsbench.storage.folder import RunFolder
from rsbench.training.registry import Registry

log = logging.getLogger(__name__)
SURROGATE = "surrogate"


@dataclass(frozen=True, eq=False, kw_only=True)
class Context(Workspace):
    command: Command
    needs: Needs
    failures: dict[str, InputError] = field(default_factory=dict)
    """The models that are left out, and why."""
    planned: list[Unit] = field(default_factory=list)
    seen: set[object] = field(default_factory=set)
    """The checks that have been made, and the work that a dry run has counted, since stages share some."""
    _unrecorded: list[Callable[[], None]] = field(default_factory=list)
    _views: dict[View, Dataset] = field(default_factory=dict)
    _handles: dict[tuple[Role, int], ModelHandle] = field(default_factory=dict)

    @classmethod
    def of(cls, command: Command, needs: Needs) -> Self:
        request, given = command.request, command.given
        settings = request.settings.model_copy(update=needs.settings)
        device = given.device if given else resolve_device(command.device or settings.device)
        cache = command.cache or Path(settings.cache or request.folder.path / "cache")
        return cls(
            command=command,
            needs=needs,
            settings=settings,
            store=request.folder.store,
            cache=cache if request.folder.is_on_disk and not command.is_estimate else None,
            device=device,
            batcher=batcher_for(settings.batch_size, device),
            deadline=Deadline(settings.time_limit),
            keeps_examples=bool(given and given.keeps_examples),
            own_scores=users_scores(settings.score, request.objects.get("scores")),
        )

    @property
    def folder(self) -> RunFolder:
        return self.command.request.folder

    @property
    def registry(self) -> Registry:
        return self.command.registry

    @property
    def competitors(self) -> list[str]:
        names = self.command.competitors if self.needs.competitors is None else self.needs.competitors
        return [name for name in names if name not in self.failures]

    @property
    def externals(self) -> list[ModelHandle]:
        """The users' trained models, one for each seed."""
        return [model for model in self._externals if model.name not in self.failures]

    @property
    def surrogate(self) -> str | None:
        return (self.settings.surrogate or (CNN.name if self.competitors else None)) if self.needs.surrogate else None

    @property
    def to_train(self) -> list[str]:
        return [name for name in (*self.competitors, self.surrogate) if name and name in self.registry]

    @property
    def trains(self) -> bool:
        return bool(self.to_train or self.needs.focal_sets)

    @cached_property
    def data(self) -> Dataset:
        """As the competitors have it."""
        if self.command.given:
            return self.command.given.model.dataset
        name, usual = self.settings.backbone or "", None
        if self.settings.pretrained:
            if not name.startswith("timm:"):
                raise InputError("--pretrained needs a backbone of timm, such as --backbone timm:resnet18.a1_in1k.")
            usual = timm_framing(name.removeprefix("timm:"), timm_config(name.removeprefix("timm:")))
        return self._viewed(external.view_of(self.settings, self.settings, usual))

    def _viewed(self, view: View) -> Dataset:
        if view not in self._views:
            source, root = self.settings.data, Path(self.settings.data_root)
            objects = self.command.request.objects
            rules, lexicon = (
                self.settings.row_rules(objects.get("valid")),
                self.settings.lexicon(objects.get("synonyms")),
            )
            whole = replace(view, cache=self.cache, rules=rules, lexicon=lexicon)
            self._views[view] = load_dataset(source, root, self.trains, whole)
        return self._views[view]

    @cached_property
    def checkpoints(self) -> CheckpointCache:
        arguments = self.data, self.store, self.device, self.batcher, lambda: self._focal_sets, self.registry
        checkpoints = CheckpointCache(self.settings, *arguments)
        for name in self.to_train:
            checkpoints.check(name)
        return checkpoints

    @cached_property
    def budgeter(self) -> Budgeter:
        return Budgeter(self.settings, self.checkpoints)

    @cached_property
    def _focal_sets(self) -> FocalSets:
        if not self.command.is_dry or self.budgeter.is_stored():
            return self.budgeter.budget().focal_sets
        n = self.data.n_classes  # any sets will do, if they make a model of the right size
        every = itertools.chain.from_iterable(itertools.combinations(range(n), size) for size in range(2, n + 1))
        return FocalSets(n, itertools.islice(every, self.budgeter.count))

    @cached_property
    def _externals(self) -> list[ModelHandle]:
        if self.command.given:
            return [replace(self.command.given.model, seed=seed) for seed in self.settings.seeds]
        configs, found = external.configs_of(self.settings, self.registry) if self.needs.users_models else [], []
        for config in configs:
            try:
                budget = self.command.request.budget
                found += external.load(config, self.settings, self._viewed, self.device, budget, self.own_scores)
            except InputError as error:
                is_last = len(self.failures) + 1 == len(configs) + len(self.competitors)
                if is_last or not isinstance(error, self.needs.skipped_errors):
                    raise
                log.warning("%s is left out. %s", config.name, error)
                self.failures[str(config.name)] = error
        for model in found if self.surrogate and self.settings.surrogate else ():
            first = self.data if self.to_train else found[0].dataset
            if (model.dataset.shape, model.dataset.class_names) != (first.shape, first.class_names):
                raise InputError(f"{model.name} has other pixels or classes than the surrogate. Attack it by itself.")
        return found

    @cached_property
    def external_surrogate(self) -> ModelHandle | None:
        if self.command.given:
            return self.command.given.surrogate
        if not (self.surrogate and is_users(self.surrogate)):
            return None
        dataset = self.externals[0].dataset if self.externals else self.data
        return external.surrogate(self.surrogate, dataset, self.device)

    def datasets(self) -> dict[tuple[str, int], Dataset]:
        """Of each (model, seed), in the order in which they are measured."""
        ours = {(name, seed): self.data for seed in self.settings.seeds for name in self.competitors}
        return ours | {(model.name, model.seed): model.dataset for model in self.externals}

    def surrogate_role(self, name: str) -> Role | None:
        """The network that must be trained for transfer attacks on this model, if any."""
        serves = self.surrogate in self.registry and (name in self.competitors or self.settings.surrogate)
        return Role(str(self.surrogate), SURROGATE) if serves else None

    def model(self, name: str, seed: int) -> ModelHandle:
        """Trained, if need be, and with its surrogate."""
        if name in self.competitors:
            model = self._trained(Role(name, name), seed)
        else:
            model = next(one for one in self.externals if (one.name, one.seed) == (name, seed))
        role, given = self.surrogate_role(name), self.external_surrogate
        surrogate = self._trained(role, seed) if role else given and self.identify(given)
        return replace(self.identify(model), surrogate=surrogate)

    def identify(self, model: ModelHandle) -> ModelHandle:
        """A user's model with the key of its stored results."""
        if not (model.examined and self.folder.is_on_disk) or (self.command.is_dry and not self.store.has("")):
            return model
        known_keys, namespace = self.command.known_keys, keys.of_behaviours(*model.examined)
        name = f"{namespace}/{model.name}/{model is self.external_surrogate}"
        if name not in known_keys:
            n, size = int(min(self.needs.samples, len(model.dataset.test))), self.settings.shard_size
            test = model.dataset.test[: n : -(-n // (self.command.most_checked or n))]
            deployed = DeployedModel(model.load(), 1, self.batcher)
            behaviour, answers = identity.behaviour_of(
                model.examined[1], deployed, test, model.dataset.domain, self.device
            )
            shards = [self.test_part(model.dataset, start, min(start + size, n)) for start in range(0, n, size)]
            is_new = len(test) == n and identity.contradicts(self.store, model.key, shards, answers)
            key = known_keys[name] = identity.identify(self.store, namespace, behaviour, None if is_new else model.key)
            self._unrecorded.append(partial(identity.record, self.store, namespace, behaviour, key))
        return replace(model, key=known_keys[name])

    def record_identities(self) -> None:
        while self._unrecorded:
            self._unrecorded.pop()()

    def leave_out(self, name: str, error: Exception) -> None:
        """A user's model that raises does not stop the others. Bad input, and a fault of the machine, stop all."""
        others = [model for model in self.externals if model.name != name]
        if name in self.competitors or isinstance(error, InputError | OSError) or not (others or self.competitors):
            raise error
        log.warning("%s is left out.", name, exc_info=error)
        self.failures[name] = InputError(f"It stopped with {summary(error)}.")

    def _trained(self, role: Role, seed: int) -> ModelHandle:
        if (role, seed) not in self._handles:
            self._handles[role, seed] = trained(self.checkpoints, role, seed, self.command.is_dry)
        return self._handles[role, seed]
