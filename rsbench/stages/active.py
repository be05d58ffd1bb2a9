"""``rsbench active``. A unit is one learning curve, and each of its rounds is stored."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.core.seeds import derive_seed
from rsbench.data.dataset import Split
from rsbench.data.pools import joined, repeated
from rsbench.execution.estimate import CostEstimate
from rsbench.execution.units import Unit
from rsbench.inputs import references
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.prerequisites import seconds_for_a_sample
from rsbench.pipeline.stage import Stage
from rsbench.report.active import Active, active_figures, tabulate_active
from rsbench.runners.learner import Learner
from rsbench.runners.pseudo_labels import ACCEPTED_SHARES, compare_filters
from rsbench.uq.acquisition import RANDOM, acquire, refuse_others, strategies_of

log = logging.getLogger(__name__)
_LABELS_A_CLASS = 10


class ActiveStage(Stage):
    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        if self.settings.models or len(command.competitors) < len(self.settings.model or ()):
            raise InputError("active trains its models. Give competitors from 'rsbench list', or use --competitor.")
        if self.settings.copies > 1 and self.settings.kind == "text":
            raise InputError("--copies adds noise to each copy, which a text cannot take.")
        self.learner = cache(
            lambda model, seed: Learner(self.context, self.context.checkpoints, model, seed, self.pool)
        )
        self._seconds = cache(self._timed)

    def needs(self) -> Needs:
        """A budget stage would read the pool's labels."""
        return Needs(focal_sets=True)

    @cached_property
    def pool(self) -> Split:
        return repeated(self.context.checkpoints.train[: self.settings.pool], self.settings.copies, self.dataset.domain)

    @cached_property
    def counts(self) -> list[int]:
        """The labels in each round."""
        settings, n_classes = self.settings, self.dataset.n_classes
        first = int(self.pool.labels.bincount().clamp_max(settings.initial).sum())
        budget = settings.budget or min(len(self.pool), max(_LABELS_A_CLASS, 2 * settings.initial) * n_classes)
        if budget > len(self.pool):
            raise InputError(
                f"--budget {budget} is larger than the pool, which has {len(self.pool)} samples (--pool takes at most "
                f"{settings.pool} of the {len(self.context.checkpoints.train)} for training). Lower --budget."
            )
        if budget < first:
            raise InputError(f"--budget {budget} is less than the {first} labels at the start. Lower --initial.")
        if len(self.pool.labels.unique()) < 2:
            raise InputError(f"The pool's {len(self.pool)} samples are all of one class. Raise --pool.")
        return [*range(first, budget, settings.acquire or n_classes), budget]

    @cached_property
    def strategies(self) -> dict[str, list[str]]:
        """Of each model. One that is asked for must apply to some model, and each model needs one."""
        learners = {name: self.learner(name, self.settings.seeds[0]) for name in self.context.competitors}
        models, asked = {name: one.deployed(one.untrained) for name, one in learners.items()}, self.settings.strategy
        found = {name: strategies_of(model, asked) for name, model in models.items()}
        usual = [strategy for model in models.values() for strategy in strategies_of(model)]
        refuse_others(asked or (), [one for own in found.values() for one in own], usual, ", ".join(models))
        for name in (name for name, own in found.items() if not own):
            refuse_others(asked or (), (), strategies_of(models[name]), name)
        if self.settings.pseudo_labels and "vacuity" not in usual:
            raise InputError("--pseudo-labels filters by vacuity, which needs an evidential model. Add --model edl.")
        return found

    @cached_property
    def ood(self) -> list[Split]:
        """An equal part of each set: together at most a third of the mixed pool."""
        sets, unlabelled = (
            references.ood_sets(self.settings, self.dataset, None, self.context.cache),
            len(self.pool) - self.counts[-1],
        )
        if not sets:
            raise InputError("--pseudo-labels mixes out-of-distribution samples into the pool. Name some with --ood.")
        if unlabelled < 2 * len(sets):
            raise InputError("--budget leaves too little of the pool to pseudo-label. Lower it, or raise --pool.")
        if self.settings.outliers:
            references.check_apart(self.settings, self.context.checkpoints.outliers, sets)
        return [one.split[: unlabelled // (2 * len(sets))] for one in sets]

    def check(self) -> None:
        _ = self.counts, self.pool.fingerprint, self.strategies, self.settings.pseudo_labels and self.ood

    def units(self) -> Iterator[Unit]:
        for seed, name in ((seed, name) for seed in self.settings.seeds for name in self.context.competitors):
            for strategy in self.strategies[name]:
                work = partial(self._curve, name, seed, strategy)
                cost = partial(self._cost, name, seed, strategy, self.counts, len(self.pool) * (strategy != RANDOM))
                yield Unit(f"active {name} (seed {seed}), {strategy}", work, estimate=cost)
            if self.settings.pseudo_labels:
                sizes = 2 * [self.counts[-1] + round(share * len(self.pool)) for share in ACCEPTED_SHARES]
                cost = partial(self._cost, name, seed, "pseudo-labels", sizes, 0)
                yield Unit(f"pseudo-label {name} (seed {seed})", partial(self._filters, name, seed), estimate=cost)

    def _curve(self, name: str, seed: int, strategy: str) -> pd.DataFrame:
        """Each round chooses a whole batch, also the last, so that a larger budget goes on from there."""
        log.info("Active learning with %s (seed %d): %s.", name, seed, strategy)
        learner, size, rows = self.learner(name, seed), self.settings.acquire or self.dataset.n_classes, []
        pool, chosen = learner.inputs(self.pool), learner.first_labels

        def choose(deployed: DeployedModel) -> dict[str, Tensor]:
            rest = np.delete(np.arange(len(pool)), chosen)
            places = acquire(deployed, pool[rest], strategy, size, derive_seed(seed, len(chosen)))
            return {"chosen": torch.from_numpy(rest)[places]}

        with progress_bar(f"Rounds of {strategy}", len(self.counts)) as bar:
            for count in self.counts:
                chosen = chosen[:count]
                entry = learner.round(pool[chosen], [strategy, size, self.pool.fingerprint, chosen.tolist()], choose)
                rows.append((name, seed, strategy, count, entry.card["accuracy"]))
                chosen = np.concatenate([chosen, entry.tensors["chosen"].numpy()])
                bar.update()
        return pd.DataFrame(rows, columns=["model", "seed", "strategy", "labels", "accuracy"])

    def _filters(self, name: str, seed: int) -> pd.DataFrame:
        """The true labels are the first ones, and random ones up to the budget."""
        log.info("Pseudo-labelling with %s (seed %d).", name, seed)
        learner = self.learner(name, seed)
        pool, others = learner.inputs(self.pool), np.delete(np.arange(len(self.pool)), learner.first_labels)
        order = np.concatenate([learner.first_labels, np.random.default_rng(seed).permutation(others)])
        labelled, rest = np.split(order, [self.counts[-1]])
        rows = compare_filters(learner, pool[labelled], pool[rest], joined(*map(learner.inputs, self.ood)))
        return pd.DataFrame({"model": name, "seed": seed, "labels": len(labelled), **row} for row in rows)

    def _cost(self, name: str, seed: int, work: str, sizes: Sequence[int], scored: int) -> Iterator[CostEstimate]:
        """As if no round were stored. A pass without gradients is taken for a third of one in training."""
        learner = self.learner(name, seed)
        networks = len(learner.cache.parts(learner.role)) or 1
        trained = networks * sum(size * learner.epochs(size) for size in sizes)
        read = (
            len(sizes) * (scored + len(learner.test)) * (self.settings.draws if learner.untrained.random else networks)
        )
        seconds = self._seconds(name) * (trained + read / 3)
        yield CostEstimate(
            self.name, name, seed, f"{work}, if no round is stored", 2 * trained + read, seconds, 2**27, 2**16
        )

    def _timed(self, name: str) -> float:
        learner = self.learner(name, self.settings.seeds[0])
        role = next(iter(learner.cache.parts(learner.role)), learner.role)
        return seconds_for_a_sample(
            learner.cache, Learner(self.context, learner.cache, role.competitor, 0, self.pool).untrained
        )

    def tabulate(self, values: Sequence[pd.DataFrame]) -> Active:
        tested = len(self.dataset.test[: self.settings.limit])
        return tabulate_active(f"{self.dataset.name}, a pool of {len(self.pool):,}, {tested:,} test samples", values)

    def figures(self, result: Active) -> dict[str, bytes]:
        return active_figures(result)

    def record(self, result: Active) -> dict[str, Any]:
        return {"pool": self.pool.fingerprint, "labels": self.counts}
