"""Attacks on one model through the store: it runs those that are not stored, and reads every result back."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, result_of, run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.judge import Judge
from rsbench.attacks.ledger import AttackRecord, Ledger, Record
from rsbench.attacks.oracle import EOT_DRAWS
from rsbench.attacks.registry import find_attack
from rsbench.attacks.targeted import Toward
from rsbench.core.classifier import decide
from rsbench.core.deadline import TimeUp
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.core.progress import portion, progress_bar
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Dataset, Split, as_pixels
from rsbench.inputs.handles import ModelHandle, probe_images
from rsbench.runners.breaks import broken_at, check_proofs, enter_proofs, sizes_of, under_any_norm
from rsbench.runners.watch import Watch
from rsbench.runners.workspace import Workspace
from rsbench.storage import keys
from rsbench.storage.store import Card, Entry
from rsbench.threats import ThreatGrid

FEW_WITNESSES = 4
_CUT = {"unfinished": True}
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
class AttackRunner:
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

    @cached_property
    def _surrogate(self) -> DeployedModel | None:
        return replace(self.deployed, model=self.model.surrogate.load()) if self.model.surrogate else None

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
            found |= (
                {"confidence": log_probs.amax(1).exp().round(decimals=3)} if shard.number == 0 else {}
            )  # for the report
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

    def weight(self, shard: Shard, attacks: Sequence[Attack]) -> int:
        each = sum(attack.passes(self.config, self.positive) for attack in attacks)
        return round(each * len(shard.split) * (EOT_DRAWS if self.model.random else 1))

    def attack(self, shard: Shard, attacks: Sequence[Attack], bar: Any) -> None:
        """Run and store these attacks on the samples that are right when clean, or rejected."""
        clean = self._clean(shard).tensors
        rows = ((clean["predictions"] == shard.split.labels) | clean.get("rejected", False)).nonzero()[:, 0]
        pixels = self.pixels(shard.split)
        for attack in attacks:
            self.workspace.deadline.check()
            own = rows
            if isinstance(attack.goal, Toward):
                targets = attack.goal.targets_of(shard.split.labels, shard.split.index, self.model.answers)
                own = rows[(targets != shard.split.labels)[rows]]
                attack = replace(
                    attack, goal=replace(attack.goal, target_classes=targets[own].to(self.workspace.device))
                )
            with portion(bar, self.weight(shard, [attack])) as advance:
                title, places = f"Now {attack.name} on {self.model.name}", shard.rows.start + own.numpy()
                watch = Watch(title, bar, advance, self.workspace.deadline, self._unbroken, places)
                self._attack(shard, attack, own, pixels[0][own], pixels[1][own], watch)

    def _attack(self, shard: Shard, attack: Attack, rows: Tensor, x: Tensor, labels: Tensor, watch: Watch) -> None:
        """One that the time limit stops is stored apart. It later starts again from those breaks, with other draws."""
        about, started = self._description(shard, attack), time.perf_counter()
        so_far, namespaces = (
            about | _CUT,
            [self._namespace(k, shard) for k in (keys.RESULTS, keys.WITNESSES)],
        )
        spent, kept = (self.store.get(namespace, digest(so_far)) for namespace in namespaces)
        again = [spent.card["forwards"]] if spent else []
        generator = make_generator(self.model.seed, attack.name, self.settings.norm, shard.number, *again)

        def prepare(judge: Judge) -> None:
            if kept and len(kept.tensors["rows"]):
                places, levels = torch.searchsorted(rows, kept.tensors["rows"]), kept.tensors["levels"]
                points = kept.tensors.get("parameters", kept.tensors["points"])
                judge.submit(places.to(x.device), points.to(x.device), levels.to(x.device))
            watch.judge = judge

        before = (calls := self.model.calls).forwards
        try:
            surrogate = self._surrogate if attack.needs_surrogate else None
            arguments = self.positive, self.config, generator, surrogate, watch, prepare
            result, stop = run_attack(attack, self.deployed, x, labels, *arguments), None
        except TimeUp as error:
            if not watch.judge:  # the queries ran out on the earlier breaks, which stay stored as they are
                raise
            result, stop = result_of(attack, watch.judge, time.perf_counter() - started), error
        watch.judge = None  # the two refer to each other, which would keep the shard's tensors until a full collection
        flags = {name: int(raised.sum()) for name, raised in result.judge.counter.flags.items()}
        # What the attack has counted is no part of the checks. A transfer attack also counts its surrogate's passes.
        calls.forwards = max(before, calls.forwards - result.cost["forwards"])
        card = {name: value + (spent.card[name] if spent else 0) for name, value in result.cost.items()}
        card |= {"flags": flags, "device": x.device.type, "batch_size": self.workspace.batcher.size_for(x)}
        found = card, rows, result.broken, result.judge.witnesses[:, 0]
        more: dict[str, Any] = {"answers": result.judge.answers.cpu(), "targets": attack.goal.target_classes}
        self.file(shard, so_far if stop else about, *found, keeps_all=bool(stop or spent), **more)
        if stop:
            raise stop
        for namespace in namespaces:
            self.store.discard(namespace, digest(so_far))

    @cached_property
    def _known(self) -> Record:
        """Its ledgers are kept up to date by `file`."""
        return self.read([])

    def _unbroken(self) -> np.ndarray:
        return ~self._known.ledger.broken(self.grid.eps[-1:])[:, 0]

    def file(
        self,
        shard: Shard,
        about: Card,
        card: Card,
        rows: Tensor,
        broken: Tensor,
        points: Tensor,
        keeps_all: bool = False,
        targets: Tensor | None = None,
        answers: Tensor | None = None,
    ) -> None:
        """Enter ``broken`` [rows, E] in the ledger, with the point at each row's smallest ε. ``about`` decides the key.

        Witnesses go first, so that no stored result lacks them.
        """
        key, everything, points = digest(about), self.settings.save_adversarial or keeps_all, points.cpu()
        found = broken.any(1)
        x = as_pixels(shard.split.images())[rows]
        sizes = sizes_of(points, x, found, self.positive)
        aims = {} if targets is None else {"targets": targets.cpu()}
        wanted = found & (everything or found.cumsum(0) <= FEW_WITNESSES)
        if self.workspace.keeps_examples:  # the smallest of each sample in each norm, which take far less room than all
            for name, own in sizes.items():
                wanted |= own < self._smallest(shard, name)[rows]
        kept = wanted.nonzero()[:, 0]
        witnesses = {
            "rows": rows[kept],
            "levels": (broken[kept].cumsum(1) == 0).sum(1),
            "points": self.grid.norm.apply(x[kept], points[kept]),
        }
        witnesses |= {} if self.grid.is_ball else {"parameters": points[kept]}
        witnesses |= {name: part[kept] for name, part in (sizes | aims).items()}
        shown = shard.split[rows[kept[: FEW_WITNESSES * (shard.number == 0)]].numpy()]
        witnesses |= {"clean": as_pixels(shown.images()), "labels": shown.labels} if shown else {}  # for the report
        witnesses |= {"answers": answers[kept[: len(shown)]].round(decimals=3)} if shown and answers is not None else {}
        self.store.put(self._namespace(keys.WITNESSES, shard), key, about | {"complete": everything}, witnesses)
        tensors = {"rows": rows, "broken": broken} | sizes | aims
        entry = self.store.put(self._namespace(keys.RESULTS, shard), key, about | card, tensors)
        if "_known" in vars(self):
            self._enter(self._known, shard, entry, self.settings.norm)

    def _smallest(self, shard: Shard, name: str) -> Tensor:
        """[shard]: the least of this size among the finished results of the runner's norm."""
        least = torch.full((len(shard.split),), torch.inf, dtype=torch.float64)
        for entry in self.store.entries(self._namespace(keys.RESULTS, shard)):
            if name in entry.tensors and "unfinished" not in entry.card:
                least.scatter_reduce_(0, entry.tensors["rows"], entry.tensors[name], "amin")
        return least

    def record(self, attacks: Sequence[Attack]) -> Record:
        """Run what is missing of these attacks, and `read` them."""
        todo = [(shard, found) for shard in self.shards if (found := self.missing(shard, attacks))]
        with progress_bar("Attacking", sum(self.weight(*work) for work in todo)) as bar:
            for shard, found in todo:
                self.attack(shard, found, bar)
        return self.read(self.applicable(attacks))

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
            if entry := self.store.get(namespace, digest(about)) or self.store.get(namespace, digest(about | _CUT)):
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
