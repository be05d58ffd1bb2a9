"""``rsbench uncertainty``: which samples each attack gets, and how far it need push them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import torch

from rsbench.config.fields import GENERATED
from rsbench.config.sections import Execution
from rsbench.core.errors import InputError, unknown
from rsbench.core.progress import progress_bar
from rsbench.data.dataset import Dataset, Split
from rsbench.data.unlabelled import OODSet
from rsbench.execution.throughput import Workload
from rsbench.inputs import references
from rsbench.inputs.scores import score_name, score_names
from rsbench.models.external.abstention import OUTPUT_KEY
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.preflight import check_accuracy, check_own_values, warning_notes
from rsbench.pipeline.stage import EvaluationStage
from rsbench.report.uncertainty import tabulate_uncertainty
from rsbench.report.uncertainty_figures import uncertainty_figures
from rsbench.report.uncertainty_text import Uncertainty
from rsbench.runners.attacks import AttackRunner
from rsbench.runners.corruptions import corrupted_sets, measured
from rsbench.runners.scores import Scorer
from rsbench.uq import goals
from rsbench.uq.attack import FIRST_BATCH, NEW_STARTS, SCHEDULES
from rsbench.uq.record import ScoreRecord
from rsbench.uq.scores import EVERY_SCORE, KNOWN, SCORES, needing
from rsbench.uq.scores.base import GRADIENT, TRAINING_DATA
from rsbench.uq.scores.function import NEGLIGIBLE, with_users

log = logging.getLogger(__name__)
DEFAULT_IMAGES = 1000
_SHARD_VALUES = 2**23  # an attack keeps several images for each sample and score, so large images get small shards
_NOT_DECIDING = {"model", "models", *Execution.model_fields}
_ATTACKED_SHARE = 0.6  # of the searches, since samples leave them once they are far enough


class UncertaintyStage(EvaluationStage):
    """Its grid always starts at 0."""

    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        settings = self.settings
        known = {*KNOWN, OUTPUT_KEY, *score_names([one for one in settings.score or () if ":" in one])}
        asked = {*score_names(settings.score)} - {EVERY_SCORE} | {
            *filter(None, [score_name(settings.headline_score or "")])
        }
        if not settings.competitor and (strange := asked - known):
            raise unknown("score", min(strange), (*KNOWN, EVERY_SCORE), "FILE.py:function in --score")
        self.grid = self.grid.at(Fraction(0), *settings.grid(settings.uncertainty_eps).eps)
        can_attack = self.grid.is_ball or self.grid.norm.takes_text
        if not can_attack and command.name != name:
            self.grid = self.grid.at(Fraction(0))
        if not can_attack and len(self.grid) > 1:
            raise InputError(f"The attacks on uncertainty do not take --norm {settings.norm}. Give --eps 0.")
        self.limit = settings.uncertainty_limit or settings.limit or (DEFAULT_IMAGES if len(self.grid) > 1 else None)
        self.require([], self.grid)
        self.ood, self.validation = cache(self._ood), cache(self._validation)
        self.corrupted = cache(lambda dataset: corrupted_sets(self.context, dataset, self.limit))
        self.saves = settings.save_adversarial
        self._evidence: dict[tuple[str, int], str] = {}

    def needs(self) -> Needs:
        return replace(super().needs(), scores=True)

    def _ood(self, dataset: Dataset) -> list[OODSet]:
        given = self.command.given.ood if self.command.given else ()
        for one in (sets := references.ood_sets(self.settings, dataset, self.limit, self.context.cache, given)):
            check_own_values(self.context, dataset, one.split)
        return sets

    def _validation(self, dataset: Dataset) -> Split | None:
        split = references.own_validation(self.settings, dataset, self.limit, self.context.cache)
        check_own_values(self.context, dataset, split)
        return split

    def check_data(self, dataset: Dataset) -> None:
        sets = self.ood(dataset)
        if self.settings.outliers and self.context.competitors:
            references.check_apart(self.settings, self.context.checkpoints.outliers, sets)
        self.validation(dataset)
        self.corrupted(dataset)

    def runner(self, name: str, seed: int) -> AttackRunner:
        runner = super().runner(name, seed)
        most = max(1, _SHARD_VALUES // math.prod(runner.dataset.shape))
        return replace(runner, shard_size=min(runner.shard_size, most))

    def scorer(self, runner: AttackRunner) -> Scorer:
        """A part held out of the training data serves only competitors: a user's model may have trained on it."""
        train, validation = runner.dataset.train, self.validation(runner.dataset)
        if runner.model.is_competitor:
            train, validation = self.context.checkpoints.train, validation or self.context.checkpoints.validation
        elif not self.command.is_dry and self._may_fit():
            train = references.training_split(self.settings, runner.dataset)
        return Scorer(runner, references.References(train, validation), self.saves)

    def _may_fit(self) -> bool:
        asked, table = score_names(self.settings.score), with_users(None, self.context.own_scores)
        names = table if not asked or EVERY_SCORE in asked else [*asked, str(self.settings.headline_score)]
        return bool(needing(TRAINING_DATA, names, table))

    def measure(self, runner: AttackRunner) -> ScoreRecord:
        model, test, sets = runner.model, runner.test, self.ood(runner.dataset)
        log.info("Measuring the uncertainty of %s (seed %d).", model.name, model.seed)
        scorer = self.scorer(runner)
        clean, names = scorer.clean(test, tables=True), scorer.names
        check_accuracy(runner, clean["predictions"] != test.labels.numpy())
        found = ScoreRecord(
            *(model.name, model.seed, names, scorer.kinds, scorer.skipped, runner.deployed.model.is_evidential),
            *(test.labels.numpy(), clean["predictions"], clean["log_probs"], clean["scores"], clean["misfits"]),
            thresholds=scorer.thresholds(),
            costs=scorer.costs,
            corruptions=measured(scorer, self.corrupted(runner.dataset)),
            headline=scorer.headline,
            samples={"": (test.index, clean["predictions"])},
        )
        thresholds = found.thresholds.scores if found.thresholds else np.full(len(names), np.nan)
        # Below every test score and the threshold, an input is as well hidden as it can be.
        floor = np.fmin(found.scores.min(0), thresholds)
        floor = np.where(floor == 0, NEGLIGIBLE, floor)  # where test samples score 0, an attacker can only tie
        total = (2 + bool(found.thresholds)) * len(test) + sum(len(one.split) for one in sets)
        with progress_bar(f"Attacking the uncertainty of {model.name}", total * bool(runner.positive)) as scorer.bar:
            for one in sets:
                theirs = scorer.clean(one.split)
                split = _labelled(one.split, theirs["predictions"])
                found.samples[one.name] = split.index, theirs["predictions"]
                found.ood[one.name] = scorer.attacked(goals.FAMILIAR, split, theirs["scores"], floor, one.name)
            # The wrong answers go first, since a right one need only pass the highest of them, and the threshold.
            answered = _labelled(test, found.predictions)
            right, wrong = np.flatnonzero(found.right), np.flatnonzero(~found.right)
            found.ranking = np.empty((len(test), len(self.grid), len(names)))
            found.ranking[wrong] = scorer.attacked(goals.OVERCONFIDENT, answered[wrong], found.scores[wrong], floor)
            ceiling = np.fmax(found.ranking[wrong, 1:].max(0, initial=-np.inf), thresholds)
            found.ranking[right] = scorer.attacked(goals.UNDERCONFIDENT, answered[right], found.scores[right], ceiling)
            unflipped = np.where(found.right[:, None], np.inf, found.scores)
            found.hidden = scorer.attacked(goals.WRONG_AND_ACCEPTED, test, unflipped, floor)
            if found.thresholds:
                limits = found.thresholds.nonconformity
                found.uncovered = scorer.attacked(goals.UNCOVERED, test, clean["misfit"], limits)
        runner.register()
        if self.saves:
            self._evidence[model.name, model.seed] = scorer.file_evidence(found)
        return found

    def estimate(self, runner: AttackRunner, workload: Workload) -> str:
        earlier, model = self.earlier, runner.model
        now = {name: value for name, value in self.settings.recorded().items() if name not in _NOT_DECIDING}
        measured = earlier["models"] if earlier and now.items() <= earlier["settings"].items() else ()
        if any((old["key"], old["seed"]) == (model.key, model.seed) for old in measured):
            return ""
        scorer, n, schedule = self.scorer(runner), len(runner.test), SCHEDULES[self.settings.effort]
        names, given, outside = scorer.names, scorer.references, sum(len(one.split) for one in self.ood(runner.dataset))
        others = len(given.validation or ()) + sum(len(one.split) for one in self.corrupted(runner.dataset))
        workload.passes += ((runner.draws or 1) + 3 * len(needing(GRADIENT, names))) * (n + outside + others)
        workload.passes += min(
            len(given.train or ()), max((SCORES[one].most_fitted for one in needing(TRAINING_DATA, names)), default=0)
        )
        first = sum(min(ways, runner.deployed.model.n_classes) * (2 * steps + 1) for ways, steps in schedule.rounds)
        for _ in runner.positive.eps:
            for samples in (outside, n, n):
                workload.add(first + len(names) * (2 * schedule.steps + 3), samples, _ATTACKED_SHARE)
                workload.add(schedule.probe, min(samples, FIRST_BATCH) * len(names))
                workload.add(
                    schedule.queries * (not runner.draws), min(samples, NEW_STARTS) * len(names), _ATTACKED_SHARE
                )
            workload.add(first, n * bool(given.validation), _ATTACKED_SHARE)
        return f"{len(names)} scores at {len(self.grid)} ε"

    def tabulate(self, values: Sequence[ScoreRecord]) -> Uncertainty:
        self._records = values = [record for record in values if record.model not in self.context.failures]
        notes = warning_notes(self.context) + [one.note for one in self.ood(self.dataset) if one.note]
        if self.settings.corruptions == GENERATED:
            notes.append("The corruptions were generated at ImageNet-C's strengths. Do not report them as CIFAR-10-C.")
        if abstaining := sorted({one.name for one in self.models() if one.abstains}):
            notes.append(
                f"{', '.join(abstaining)}: these tables ignore its own reject rule, and take a reject class for a "
                "wrong answer. 'rsbench attack' measures that rule."
            )
        return tabulate_uncertainty(self.dataset.name, self.settings, self.grid.eps, values, notes)

    def figures(self, result: Uncertainty) -> dict[str, bytes]:
        return uncertainty_figures(result, self._records)

    def record(self, result: Uncertainty) -> dict[str, Any]:
        listed = {slot: EvaluationStage.runner(self, *slot).listed() for slot in self.context.datasets()}
        models = [model | {"evidence": self._evidence.get(slot)} for slot, model in listed.items()]
        ood = {one.name: one.split.fingerprint for one in self.ood(self.dataset)}
        found = {"models": models, "test": models[0]["test"], "ood": ood, "notes": result.notes}
        return super().record(result) | found | {"has_witnesses": self.saves}


def _labelled(split: Split, predictions: np.ndarray) -> Split:
    """With the model's answers as labels. A tie or a NaN is none, and any class may stand for it."""
    return replace(split, labels=torch.tensor(predictions).clamp_min(0))
