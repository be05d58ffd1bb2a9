"""One model's uncertainty scores on any split, clean or attacked: from the store, else made a shard at a time."""

import time
from collections import defaultdict
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.ledger import BY_UNCERTAINTY
from rsbench.budgeting.features import extract
from rsbench.core.classifier import decide
from rsbench.core.compute import release_freed_memory
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split
from rsbench.inputs.references import References, check_shape
from rsbench.inputs.scores import score_name, score_names
from rsbench.runners.attacks import AttackRunner
from rsbench.runners.stored_attacks import Shard
from rsbench.storage import keys
from rsbench.storage.store import Entry
from rsbench.uq.attack import ScoreAttack
from rsbench.uq.goals import UNCOVERED, WRONG_AND_ACCEPTED, Aim, ScoreGoal
from rsbench.uq.record import Cost, ScoreRecord, Thresholds, fit_thresholds
from rsbench.uq.scores import EVERY_SCORE, USUAL_HEADLINE, needing
from rsbench.uq.scores.base import GRADIENT, LAST_LAYER, TRAINING_DATA
from rsbench.uq.scores.function import ScoreFunction, last_layer, placed, score_layer, why_unsupported, with_users
from rsbench.uq.scores.own import UsersScore
from rsbench.uq.text_attack import TextScoreAttack

Made = tuple[dict[str, Any], dict[str, Tensor]]


class Scorer:
    def __init__(self, runner: AttackRunner, references: References, saves: bool) -> None:
        self.runner, self.references, self.saves, self.store = runner, references, saves, runner.store
        self.bar: Any = None
        self.costs: dict[str, Cost] = defaultdict(Cost)
        self._namespace, self._witnesses = keys.of_scores(runner.model.key, runner.domain)
        self._attacks: list[dict[str, str]] = []
        model, probe = runner.deployed.model, runner.deployed.probe
        assert probe is not None
        self._layer, self._ran_last = score_layer(model, probe)
        self._table = table = with_users(model, runner.workspace.own_scores)
        offered = why_unsupported(model, probe, runner.settings.draws, references.train is not None, table)
        usual = [name for name in offered if name not in table or table[name].is_default]
        given = score_names(runner.settings.score) or usual
        wishes = [score_name(runner.settings.headline_score or ""), model.headline_score]
        wishes = [name for name in wishes if offered.get(name) == ""][:1]
        asked = [
            *dict.fromkeys([*(one for name in given for one in (offered if name == EVERY_SCORE else [name])), *wishes])
        ]
        self.skipped = {name: why for name in asked if (why := offered.get(name, "it has no such score"))}
        self.names = [name for name in asked if name not in self.skipped]
        if not self.names:
            reasons = "; ".join(f"{name}: {why}" for name, why in self.skipped.items())
            usable = ", ".join(name for name, why in offered.items() if not why)
            raise InputError(f"No --score applies to {runner.model.name} ({reasons}). Add one of {usable}.")
        self.headline = next(name for name in (*wishes, USUAL_HEADLINE, self.names[0]) if name in self.names)
        """It is fixed beforehand, since taking each model's best score would choose on the test data."""
        self.kinds = list(model.nonconformity(model.deployed_outputs(probe[:1], 1)))

    def _shards(self, split: Split) -> list[Shard]:
        spans = [slice(start, start + self.runner.shard_size) for start in range(0, len(split), self.runner.shard_size)]
        return [Shard(number, rows, split[rows]) for number, rows in enumerate(spans)]

    @cached_property
    def _fitted(self) -> dict[str, tuple[str, Entry]]:
        """The key and the entry of each score that is fitted on training data, or that keeps the last layer."""
        runner, table, train = self.runner, self._table, self.references.train
        trained, layered = (needing(need, self.names, table) for need in (TRAINING_DATA, LAST_LAYER))
        assert runner.deployed.probe is not None
        last = (layered and last_layer(runner.deployed.model, runner.deployed.probe, self._layer)) or {}
        if train and trained:
            check_shape("training", train, runner.dataset)
        first = cache(lambda count: cast(Split, train)[:count])

        @cache
        def all_features() -> Tensor:
            function, workspace = ScoreFunction(runner.deployed, layer=self._layer), runner.workspace
            split = runner.for_clean_pass(first(max(table[name].most_fitted for name in trained)))
            features = extract(function.features, split, workspace.device, workspace.batcher)
            release_freed_memory()
            return features

        def fit(name: str) -> Made:
            kept = last if name in layered else {}
            if name not in trained:
                return {}, kept
            labels = first(table[name].most_fitted).labels
            finite = (features := all_features()[: len(labels)]).isfinite().all(1)
            return {}, kept | table[name].fit_with(features[finite], labels[finite], kept)

        def key_of(name: str) -> str:
            data = first(table[name].most_fitted).fingerprint if name in trained else ""
            layer = None if self._ran_last else self._layer
            return keys.fitted(table[name].stored_as or name, runner.draws, data, layer)

        keyed = {name: key_of(name) for name in (*trained, *layered)}
        fitted_by = {key: name for name, key in reversed(keyed.items())}  # the first of those that share an entry
        stored = {key: self.store.get(self._namespace, key) for key in fitted_by}
        made = {key: fit(name) for key, name in fitted_by.items() if stored[key] is None}
        all_features.cache_clear()  # storing takes several copies of what was fitted
        entries = {key: entry or self.store.put(self._namespace, key, *made.pop(key)) for key, entry in stored.items()}
        return {name: (key, entries[key]) for name, key in keyed.items()}

    @property
    def _checksum(self) -> str | None:
        """Of what the scores have fitted, and of the user's code."""
        code = (one.code for one in self._table.values() if isinstance(one, UsersScore))
        return "".join([*(entry.card["sha256"] for _, entry in self._fitted.values()), *code]) or None

    @cached_property
    def scores(self) -> ScoreFunction:
        fitted = {
            name: placed(entry.tensors, self.runner.workspace.device) for name, (_, entry) in self._fitted.items()
        }
        return ScoreFunction(self.runner.deployed, fitted, self._layer, self._table)

    def clean(self, split: Split, tables: bool = False) -> dict[str, np.ndarray]:
        """``scores`` [n, S], ``predictions`` and the labels' nonconformity ``misfit`` [n, K].

        With ``tables`` also ``log_probs`` [n, N] and every class's nonconformity ``misfits`` [n, K, N].
        """
        entries = []
        with progress_bar("Scoring clean samples", len(split)) as bar:
            for part in (shard.split for shard in self._shards(split)):
                key = keys.clean_scores(self.runner.draws, part.fingerprint, self.names, self._checksum, tables)
                entries.append(self.store.get_or_put(self._namespace, key, partial(self._read, part, tables)))
                self.costs["clean"].add(entries[-1].card)
                bar.update(len(part))
        return {name: torch.cat([entry.tensors[name] for entry in entries]).numpy() for name in entries[0].tensors}

    def _read(self, split: Split, tables: bool) -> Made:
        scores, deployed, started = self.scores, self.runner.deployed, time.perf_counter()
        deployed.passes = 0, 0
        x, labels = self.runner.pixels(split if needing(GRADIENT, self.names) else self.runner.for_clean_pass(split))
        raw, values = scores.read(self.names, x, labels)
        deployed.check_clean(x, raw)
        log_probs = deployed.model.log_probs(raw)
        misfits = torch.stack(list(deployed.model.nonconformity(raw).values()), dim=1).nan_to_num(1.0).cpu()
        misfit = misfits[torch.arange(len(split)), :, split.labels]
        found = {"scores": values, "predictions": decide(log_probs), "misfit": misfit}
        card = dict(zip(("forwards", "backwards"), deployed.passes, strict=True), seconds=time.perf_counter() - started)
        return card, found | ({"log_probs": deployed.model.stated_log_probs(raw), "misfits": misfits} if tables else {})

    def thresholds(self) -> Thresholds | None:
        validation, settings, classes = self.references.validation, self.runner.settings, self.scores.model.n_classes
        if validation is None:
            return None
        if (largest := int(validation.labels.max())) >= classes:
            raise InputError(
                f"The validation labels reach {largest}, but {self.runner.model.name} has {classes} classes."
            )
        found = self.clean(validation)
        return fit_thresholds(found["scores"], found["misfit"], settings.accept, settings.coverage)

    def attacked(self, aim: Aim, split: Split, clean: np.ndarray, enough: np.ndarray, ood: str = "") -> np.ndarray:
        """[n, 1 + E, S], from ``clean`` [n, S]. The aim refers to the split's labels. ``enough`` is [S] or [E, S]."""
        runner, grid, names = self.runner, self.runner.positive, self.kinds if aim is UNCOVERED else self.names
        found, eps = np.repeat(clean[:, None], 1 + len(grid), axis=1), [*map(str, grid.eps)]
        limits = torch.tensor(np.broadcast_to(enough, (len(grid), len(names))).copy())
        for shard in self._shards(split) if len(grid) else ():
            start = torch.tensor(clean[shard.rows].copy())
            where = runner.model.seed, shard.number, runner.settings.norm, eps, shard.split.fingerprint
            what = names, start, limits, self._checksum
            key = keys.attacked_scores(runner.draws, aim.name, runner.config, where, what)
            entry = self.store.get(self._namespace, key)
            if entry is None or (self.saves and not self.store.get(self._witnesses, key)):
                entry = self._attack(ScoreGoal(aim, self.scores, names, aim.sign * start), shard, limits, key)
            found[shard.rows, 1:] = entry.tensors["scores"].numpy()
            self.costs[aim.name].add(entry.card)
            self._attacks.append({"aim": aim.name, "ood": ood, "key": key})
            self.bar.update(len(shard.split))
        return found

    def _attack(self, goal: ScoreGoal, shard: Shard, enough: Tensor, key: str) -> Entry:
        runner, name = self.runner, goal.aim.name
        flips = goal.aim is WRONG_AND_ACCEPTED and not runner.deployed.model.reject_rule  # which these flips ignore
        search = (TextScoreAttack if runner.grid.norm.takes_text else ScoreAttack)(goal, enough, self.saves or flips)
        generator = make_generator(runner.model.seed, name, runner.settings.norm, shard.number)
        attack, (x, labels) = Attack(name, search, goal=goal), runner.pixels(shard.split)
        arguments = runner.positive, runner.config, generator, None, runner.workspace.deadline.check
        result = run_attack(attack, runner.deployed, x, labels, *arguments)
        if search.keeps_witnesses:
            cells, points = (torch.cat(parts) for parts in zip(*search.found, strict=True))
        if self.saves:
            distinct, places = points.unique(dim=0, return_inverse=True) if len(points) else (points, cells[:, 0])
            saved = {"clean": shard.split.images(), "labels": labels, "cells": cells, "places": places}
            self.store.put(self._witnesses, key, {"index": shard.split.index.tolist()}, saved | {"points": distinct})
        if flips:
            first = x.cpu().clone()
            for level in reversed(range(len(runner.positive))):
                first[cells[cells[:, 1] == level, 0]] = points[cells[:, 1] == level]
            assert goal.start is not None
            rows = goal.start.isneginf().all(1).nonzero()[:, 0]
            description = {"attack": BY_UNCERTAINTY, "eps": [*map(str, runner.positive.eps)], "scores": key}
            runner.file(shard, description, {}, rows, result.broken[rows], first[rows])
        card = result.cost | {"probed": search.probed, "probe_wins": search.probe_wins}
        return self.store.put(self._namespace, key, card, {"scores": goal.aim.sign * result.values})

    def file_evidence(self, record: ScoreRecord) -> str:
        """Stores what the tables were made from, and where its witnesses are. Gives the key."""
        card, arrays = record.packed()
        fitted = {name: key for name, (key, _) in self._fitted.items()}
        card |= {"attacks": self._attacks, "fitted": fitted, "layer": self._layer}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        self.store.get_or_put(self._witnesses, key := digest([card, tensors]), lambda: (card, tensors))
        return key
