"""Runs the attacks on one model that are not stored yet, and stores what they find."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, result_of, run_attack
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.judge import Judge
from rsbench.attacks.ledger import Record
from rsbench.attacks.oracle import EOT_DRAWS
from rsbench.attacks.targeted import Toward
from rsbench.core.deadline import TimeUp
from rsbench.core.digest import digest
from rsbench.core.progress import portion, progress_bar
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import as_pixels
from rsbench.runners.breaks import sizes_of
from rsbench.runners.stored_attacks import UNFINISHED, Shard, StoredAttacks
from rsbench.runners.watch import Watch
from rsbench.storage import keys
from rsbench.storage.store import Card

FEW_WITNESSES = 4


class AttackRunner(StoredAttacks):
    @cached_property
    def _surrogate(self) -> DeployedModel | None:
        return replace(self.deployed, model=self.model.surrogate.load()) if self.model.surrogate else None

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
        so_far = about | UNFINISHED
        namespaces = [self._namespace(kind, shard) for kind in (keys.RESULTS, keys.WITNESSES)]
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
