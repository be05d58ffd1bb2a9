"""What the stages of one command share: the settings, the data, the models, the store and the device.

A stage says what it needs when it is made. All else here is loaded on first use.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from rsbench.attacks.deployed import DeployedModel
from rsbench.config.request import Request
from rsbench.config.settings import check_kind
from rsbench.core.compute import Batcher, default_batch_size, resolve_device
from rsbench.core.deadline import Deadline
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.focal_sets import FocalSets
from rsbench.data.dataset import Dataset, Split, View
from rsbench.data.load import load_dataset
from rsbench.data.unlabelled import OODSet
from rsbench.execution.units import Unit
from rsbench.models.backbones import timm_config
from rsbench.models.cnn import CNN
from rsbench.models.competitor import Role
from rsbench.models.external.factory import FORMS, is_external, row_name
from rsbench.models.external.hubs import timm_framing
from rsbench.models.registry import default_names, registry_with
from rsbench.stages import external, identity
from rsbench.stages.budgeter import Budgeter
from rsbench.stages.checkpoints import CheckpointCache, competitor_options
from rsbench.stages.handles import ModelHandle, trained
from rsbench.storage import keys

log = logging.getLogger(__name__)
SURROGATE = "surrogate"
REFRESH = "refresh"
"""The command of a context that only brings an earlier stage's files up to date."""


class Context:
    needs_budget = needs_surrogate = False
    skipped_errors: tuple[type[InputError], ...] = ()
    """A user's model that cannot be loaded for one of these is noted in ``failures`` and left out."""
    limit: float = 0
    """The most test samples that any stage uses."""
    most_checked: int | None = None
    """The samples on which users' models are compared with the store's records, if not all."""
    is_dry = False
    """Whether nothing may be trained. A model that is not stored then has random weights and an empty key."""
    publishes, has_checked_inputs = True, False
    in_memory = False
    """Whether the data and the models were passed from Python."""
    keeps_examples = False
    """Whether each sample's best adversarial example is stored, even without ``save_adversarial``."""
    ood: Sequence[OODSet] = ()
    """Passed from Python."""

    def __init__(self, command: str, request: Request, device: str | None = None) -> None:
        if request.is_study:
            lists = ", ".join(request.combinations[0].choice)
            raise InputError(f"This takes one value of each setting, but got a list for {lists}.")
        self.command, self.request, self.folder, self.store = command, request, request.folder, request.folder.store
        self.settings = settings = request.settings
        self.deadline = Deadline(settings.time_limit)
        self.device = resolve_device(device or settings.device)
        self.batcher = Batcher(
            settings.batch_size or default_batch_size(self.device), stretches=not settings.batch_size
        )
        settings.grid()
        check_kind(settings)
        self.registry = registry = registry_with(settings.competitor or ())
        competitor_options(settings.options, registry)
        listed = [config.name or row_name(config.factory) for config in settings.models]
        names = settings.model or (() if listed else default_names(registry))
        for name in (*names, settings.surrogate):
            if name and name not in (*registry, *listed) and not is_external(name):
                raise unknown("model", name, [*registry, *listed], FORMS)
        self.competitors = [name for name in names if name in registry]
        self.cache: Path | None = Path(settings.cache or self.folder.path / "cache")
        self.failures: dict[str, InputError] = {}
        self.known_keys: dict[str, str] = {}
        """The keys that `identify` has found, which workers are told."""
        self._unrecorded: list[Callable[[], None]] = []
        self.planned: list[Unit] = []
        self.estimated: set[object] = set()
        """The work that a dry run has counted, since two stages may share some."""
        self._views: dict[View, Dataset] = {}
        self._parts: dict[tuple[Dataset, int, int], Split] = {}
        self._handles: dict[tuple[Role, int], ModelHandle] = {}

    @property
    def surrogate(self) -> str | None:
        return (self.settings.surrogate or (CNN.name if self.competitors else None)) if self.needs_surrogate else None

    @property
    def to_train(self) -> list[str]:
        return [name for name in (*self.competitors, self.surrogate) if name and name in self.registry]

    @property
    def chooses_sets(self) -> bool:
        return self.needs_budget or any(self.registry[name].uses_focal_sets for name in self.to_train)

    @cached_property
    def data(self) -> Dataset:
        """As the competitors have it."""
        name, usual = self.settings.backbone or "", None
        if self.settings.pretrained:
            if not name.startswith("timm:"):
                raise InputError("--pretrained needs a backbone of timm, such as --backbone timm:resnet18.a1_in1k.")
            usual = timm_framing(name.removeprefix("timm:"), timm_config(name.removeprefix("timm:")))
        return self._viewed(external.view_of(self.settings, self.settings, usual))

    def _viewed(self, view: View) -> Dataset:
        if view not in self._views:
            source, root, trains = self.settings.data, Path(self.settings.data_root), self.to_train or self.needs_budget
            self._views[view] = load_dataset(source, root, bool(trains), replace(view, cache=self.cache))
        return self._views[view]

    def test_part(self, dataset: Dataset, start: int, stop: int) -> Split:
        """The same object each time, so that its images are hashed once."""
        return self._parts.setdefault((dataset, start, stop), dataset.test[start:stop])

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
        if not self.is_dry or self.budgeter.is_stored():
            return self.budgeter.budget().focal_sets
        n = self.data.n_classes  # any sets will do, if they make a model of the right size
        every = itertools.chain.from_iterable(itertools.combinations(range(n), size) for size in range(2, n + 1))
        return FocalSets(n, itertools.islice(every, self.budgeter.count))

    @cached_property
    def externals(self) -> list[ModelHandle]:
        """The users' trained models, one for each seed."""
        configs, found = external.configs_of(self.settings, self.registry), []
        for config in configs:
            try:
                found += external.load(config, self.settings, self._viewed, self.device)
            except InputError as error:
                if not isinstance(error, self.skipped_errors) or len(self.failures) + 1 == len(configs) + len(
                    self.competitors
                ):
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
        if not (self.surrogate and is_external(self.surrogate)):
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
        if not (model.examined and self.publishes) or (self.is_dry and not self.store.root.exists()):
            return model
        namespace = keys.of_behaviours(*model.examined)
        name = f"{namespace}/{model.name}/{model is self.external_surrogate}"
        if name not in self.known_keys:
            n, size = int(min(self.limit, len(model.dataset.test))), self.settings.shard_size
            test = model.dataset.test[: n : -(-n // (self.most_checked or n))]
            deployed = DeployedModel(model.load(), 1, self.batcher)
            behaviour, answers = identity.behaviour_of(model.examined[1], deployed, test, self.device)
            shards = [self.test_part(model.dataset, start, min(start + size, n)) for start in range(0, n, size)]
            is_new = len(test) == n and identity.contradicts(self.store, model.key, shards, answers)
            key = self.known_keys[name] = identity.identify(
                self.store, namespace, behaviour, None if is_new else model.key
            )
            self._unrecorded.append(partial(identity.record, self.store, namespace, behaviour, key))
        return replace(model, key=self.known_keys[name])

    def record_identities(self) -> None:
        while self._unrecorded:
            self._unrecorded.pop()()

    def leave_out(self, name: str, error: Exception) -> None:
        """A user's model that raises does not stop the others. Bad input, and a fault of the machine, stop all."""
        others = [model for model in self.externals if model.name != name]
        if name in self.competitors or isinstance(error, InputError | OSError) or not (others or self.competitors):
            raise error
        log.warning("%s is left out.", name, exc_info=error)
        self.failures[name], self.externals = InputError(f"It stopped with {summary(error)}."), others

    def _trained(self, role: Role, seed: int) -> ModelHandle:
        if (role, seed) not in self._handles:
            self._handles[role, seed] = trained(self.checkpoints, role, seed, self.is_dry)
        return self._handles[role, seed]
