"""One model's results in the store: their keys, which are missing, and reading them back into a ledger."""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.ledger import AttackRecord, Ledger, Record
from rsbench.attacks.registry import find_attack
from rsbench.attacks.targeted import Toward
from rsbench.core.classifier import decide
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.data.dataset import Dataset, Split, as_pixels
from rsbench.inputs.handles import ModelHandle, probe_images
from rsbench.runners.breaks import broken_at, check_proofs, enter_proofs, under_any_norm
from rsbench.runners.workspace import Workspace
from rsbench.storage import keys
from rsbench.storage.store import Card, Entry
from rsbench.threats import ThreatGrid

UNFINISHED = {"unfinished": True}
_COSTS = ("forwards", "backwards", "seconds")
_STALLS = ("zero_gradient", "nan_gradient", "outside_threat", "nan_point")


class Shard(NamedTuple):
    """Consecutive samples: the unit of attack work."""

    number: int
    rows: slice
    split: Split


def shards_of(workspace: Workspace, dataset: Dataset, limit: int | None, size: int) -> list[Shard]:
    n = len(dataset.test[:limit])
    spans = enumerate((start, min(start + size, n)) for start in range(0, n, size))
    return [Shard(number, slice(*span), workspace.test_part(dataset, *span)) for number, span in spans]


@dataclass
class StoredAttacks:
    workspace: Workspace
    model: ModelHandle
    grid: ThreatGrid
    limit: int | None
    config: AttackConfig
    shard_size: int

    def __post_init__(self) -> None:
        self.settings, self.store, self.dataset = self.workspace.settings, self.workspace.store, self.model.dataset
        self.test = self.dataset.test[: self.limit]
        self.shards = shards_of(self.workspace, self.dataset, self.limit, self.shard_size)
        self.positive = ThreatGrid(self.grid.norm, tuple(filter(None, self.grid.eps)), self.dataset.domain)
        self.draws = self.settings.draws if self.model.random else None
        self.domain = self.dataset.domain.recorded()

    @cached_property
    def deployed(self) -> DeployedModel:
        probe = probe_images(self.dataset, self.workspace.device)
        return DeployedModel(self.model.load(), self.settings.draws, self.workspace.batcher, probe)

    def pixels(self, split: Split) -> tuple[Tensor, Tensor]:
        """(inputs, labels) on the device."""
        return as_pixels(split.images(), self.workspace.device), split.labels.to(self.workspace.device)

    def for_clean_pass(self, split: Split) -> Split:
        return self.model.clean_inputs(self.deployed.model, split) if self.model.clean_inputs else split

    def subject(self, shard: Shard) -> str:
        return keys.subject(self.model.key, shard.split.fingerprint, self.draws, self.domain)

    def _namespace(self, kind: str, shard: Shard) -> str:
        return keys.of_subject(kind, self.subject(shard), self.settings.norm, self.model.seed)

    def _clean(self, shard: Shard) -> Entry:
        def predict() -> tuple[Card, dict[str, Tensor]]:
            log_probs, excess = self.deployed.answers(self.pixels(self.for_clean_pass(shard.split))[0], is_clean=True)
            found = {"predictions": decide(log_probs)} | ({"rejected": excess > 0} if self.model.abstains else {})
            if shard.number == 0:  # for the report
                found["confidence"] = log_probs.amax(1).exp().round(decimals=3)
            return {"nan_outputs": int(log_probs.isnan().any(1).sum())}, found

        return self.store.get_or_put(f"{keys.RESULTS}/{self.subject(shard)}", keys.CLEAN, predict)

    def clean(self) -> Record:
        """The model's record before any attack."""
        entries, model, test = [self._clean(shard) for shard in self.shards], self.model, self.test
        predictions, labels = torch.cat([one.tensors["predictions"] for one in entries]).numpy(), test.labels.numpy()
        nans = sum(entry.card["nan_outputs"] for entry in entries)
        paths = test.paths and [test.paths[row] for row in test.index]
        fooled = None
        if model.abstains:
            rejected = torch.cat([one.tensors["rejected"] for one in entries]).numpy()
            predictions, fooled = np.where(rejected, -1, predictions), Ledger((predictions != labels) & ~rejected)
        found = test.index, labels, predictions, nans, Ledger(predictions != labels)
        return Record(model.name, model.seed, *found, {}, self.dataset.class_names, paths, model.key, fooled)

    def _description(self, shard: Shard, attack: Attack) -> Card:
        surrogate = self.model.surrogate.key if attack.needs_surrogate and self.model.surrogate else None
        return keys.attack(attack, self.positive, self.config, shard.number, surrogate)

    def _stored(self, kind: str, shard: Shard, attack: Attack) -> Entry | None:
        return self.store.get(self._namespace(kind, shard), digest(self._description(shard, attack)))

    def applicable(self, attacks: Sequence[Attack]) -> list[Attack]:
        return [attack for attack in attacks if self.model.surrogate or not attack.needs_surrogate]

    def missing(self, shard: Shard, attacks: Sequence[Attack]) -> list[Attack]:
        def is_stored(attack: Attack) -> bool:
            witnesses = self._stored(keys.WITNESSES, shard, attack) if self.settings.save_adversarial else None
            has_witnesses = not self.settings.save_adversarial or (witnesses and witnesses.card["complete"])
            return bool(has_witnesses and self._stored(keys.RESULTS, shard, attack))

        is_new = not self.store.has(keys.RESULTS)  # which spares decoding the images for their keys
        return [attack for attack in self.applicable(attacks) if is_new or not is_stored(attack)]

    def finished(self, own: Mapping[str, str], published: Collection[str] = ()) -> list[Attack]:
        """Every attack that was run to its end with these very settings. ``own`` has the versions of users' attacks.

        For those that are ``published`` already, an earlier version will do.
        """
        found, entries = [], self.store.entries(self._namespace(keys.RESULTS, self.shards[0]))
        stored = {(entry.card["attack"], entry.card.get("version", "")) for entry in entries}
        for name in {name for name, _ in stored}:
            with contextlib.suppress(InputError):  # its library may be gone
                attack = Attack(name, print, version=own[name]) if name in own else find_attack(name, self.grid.norm)
                earlier = sorted(
                    (version for one, version in stored if one == name and name in published), reverse=True
                )
                versions = attack, *(replace(attack, version=version) for version in earlier)
                found += [one for one in versions if all(self._stored(keys.RESULTS, s, one) for s in self.shards)][:1]
        return found

    def spent_on(self, attack: Attack) -> Any:
        """The (forwards, backwards, seconds) so far of one that the time limit has stopped."""
        cards = []
        for shard in self.shards:
            about, namespace = self._description(shard, attack), self._namespace(keys.RESULTS, shard)
            if entry := self.store.get(namespace, digest(about)) or self.store.get(
                namespace, digest(about | UNFINISHED)
            ):
                cards.append(entry.card)
        return tuple(sum(card[name] for card in cards) for name in _COSTS)

    def _enter(self, record: Record, shard: Shard, entry: Entry, made_for: str) -> None:
        attack, eps = broken_at(entry, made_for, self.settings.norm, self.positive)
        eps = _of_shard(torch.from_numpy(eps), entry, shard, np.inf)[: len(self.test) - shard.rows.start]
        for ledger in filter(None, (record.ledger, record.wrong_accepted)):
            ledger.enter(attack, shard.rows, eps)

    def read(self, attacks: Sequence[Attack]) -> Record:
        """These stored attacks, and the ledger of all that is stored for these samples, under any norm."""
        record, grid = self.clean(), self.grid.eps
        for shard in (*self.shards, *self.overlapping):
            for stored in under_any_norm(self.store, keys.RESULTS, self.subject(shard), self.model.seed):
                self._enter(record, shard, *stored)
            enter_proofs(record, self.store, keys.of_proofs(self.subject(shard), self.settings.norm), shard.rows)
        check_proofs(record, self.store)
        for attack in attacks:
            entries = [self._stored(keys.RESULTS, shard, attack) for shard in self.shards]
            cards, broken = [entry.card for entry in entries if entry], np.tile(record.wrong[:, None], len(grid))
            found = [(entry, shard) for entry, shard in zip(entries, self.shards, strict=True) if entry]
            broken[:, len(grid) - len(self.positive) :] |= _joined("broken", found)
            targets = (
                np.where(record.wrong, -1, _joined("targets", found, -1)) if isinstance(attack.goal, Toward) else None
            )
            spent: Any = {name: sum(card[name] for card in cards) for name in _COSTS}
            flags = sum((Counter(card["flags"]) for card in cards), Counter())
            stalled = sum(flags[name] for name in _STALLS) if attack.needs_gradient else 0
            if attack.needs_gradient and not self.model.differentiable:
                stalled = len(self.test)
            record.attacks[attack.name] = AttackRecord(broken, **spent, flags=flags, targets=targets, stalled=stalled)
        return record

    def register(self) -> str:
        """Stores the list of its shards, by which `verify` and other stages find them. Gives the test data's hash."""
        shards = [{"images": shard.split.fingerprint, "index": shard.split.index.tolist()} for shard in self.shards]
        key = digest([shard["images"] for shard in shards])
        if (entry := self.store.get(keys.SHARDS, key)) is None or entry.card["shards"] != shards:
            self.store.put(keys.SHARDS, key, {"shards": shards}, {})
        return key

    @cached_property
    def overlapping(self) -> list[Shard]:
        """Shards of the same samples that were cut by another limit or shard size, as the audit's may be."""
        self.register()
        row_of = {index: row for row, index in enumerate(self.test.index.tolist())}
        found: dict[str, Shard | None] = {shard.split.fingerprint: None for shard in self.shards}
        for listed in (shard for entry in self.store.entries(keys.SHARDS) for shard in entry.card["shards"]):
            if listed["images"] not in found and (start := row_of.get(listed["index"][0])) is not None:
                split = self.workspace.test_part(self.dataset, start, stop := start + len(listed["index"]))
                is_same = split.fingerprint == listed["images"]
                found[listed["images"]] = Shard(-1, slice(start, stop), split) if is_same else None
        return [*filter(None, found.values())]

    def listed(self) -> Card:
        """The model as the manifest lists it, with all that `verify` needs to check it without the data."""
        for split in (shard.split for shard in (*self.shards, *self.overlapping) if self.settings.save_adversarial):
            if not self.store.get(keys.IMAGES, split.fingerprint):
                self.store.put(keys.IMAGES, split.fingerprint, {}, {"images": split.images(), "labels": split.labels})
        others = [[self.subject(shard), shard.split.fingerprint, shard.rows.start] for shard in self.overlapping]
        own: Card = {"subjects": [self.subject(shard) for shard in self.shards], "test": self.register()}
        if self.settings.save_adversarial and self.dataset.given_values:
            stored, given = self.dataset.given_values.rows()
            own["given"] = digest([stored, given])
            self.store.get_or_put(keys.GIVEN, own["given"], lambda: ({}, {"stored": stored, "given": given}))
        if self.settings.save_adversarial and (lexicon := self.dataset.domain.lexicon) and lexicon.table:
            self.store.get_or_put(keys.SYNONYMS, lexicon.source, lambda: ({"table": lexicon.table}, {}))
        return self.model.listed | own | {"overlapping": others}


def _of_shard(values: Tensor, entry: Entry, shard: Shard, fill: float) -> np.ndarray:
    """[shard, ...]: a result holds only the samples that were attacked."""
    whole = values.new_full((len(shard.split), *values.shape[1:]), fill)
    return whole.index_put_((entry.tensors["rows"],), values).numpy()


def _joined(name: str, found: Sequence[tuple[Entry, Shard]], fill: int = 0) -> np.ndarray:
    return np.concatenate([_of_shard(entry.tensors[name], entry, shard, fill) for entry, shard in found])
