"""Every command, for masks and for several labels a sample. A unit is one model under one seed."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, cast

import pandas as pd

from rsbench.attacks.attack import Attack
from rsbench.core.compute import release_freed_memory
from rsbench.core.digest import digest
from rsbench.core.errors import InputError, unknown
from rsbench.core.progress import progress_bar
from rsbench.data.dataset import as_pixels
from rsbench.data.overlap import copied_share
from rsbench.dense.attacks import ATTACKS, REFERRAL
from rsbench.execution.estimate import CostEstimate
from rsbench.execution.throughput import timed
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.preflight import check_threat, warning_notes
from rsbench.pipeline.registry import PREDICT, RUN
from rsbench.pipeline.stage import EvaluationStage, Stage
from rsbench.report.element_figures import element_figures
from rsbench.report.elements import NO_THRESHOLD, ElementRecord, ElementResults, tabulate_elements
from rsbench.runners.elements import ElementRunner
from rsbench.stages.train import training_files
from rsbench.storage.store import Entry
from rsbench.tasks import TASKS, ElementTask
from rsbench.threats import L2, Linf

log = logging.getLogger(__name__)
_CHECKED, _COPIES = 16, 12  # samples; of the outputs, which a step of an attack holds at once
_COMMANDS = (RUN, "train", "attack", "uncertainty", PREDICT)
_COMPETITORS = ("cnn", "mc-dropout", "ensemble", "edl", "rsnn")
_FOR_ONE_CLASS = (
    *("toward", "surrogate", "claimed", "expect_clean", "save_adversarial", "max_queries", "loss", "reject_class"),
    *("reject_above", "ood", "corruptions", "validation", "outliers", "unknown", "imbalance", "label_noise"),
    *("freeze_backbone", "classes", "select", "swaps", "uncertainty_limit", "uncertainty_eps"),
)


class ElementStage(EvaluationStage):
    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        settings, self.task = self.settings, cast(ElementTask, TASKS[command.request.settings.task])
        if command.name not in _COMMANDS:
            raise InputError(f"{command.name} takes one class a sample. For {settings.task}, use run or attack.")
        if command.name == "uncertainty":
            self.grid = settings.grid(settings.uncertainty_eps)
            settings = settings.model_copy(update={"uncertainty_eps": None, "uncertainty_limit": None})
        if given := [
            name for name in _FOR_ONE_CLASS if getattr(settings, name) != type(settings).model_fields[name].default
        ]:
            raise InputError(f"--{given[0].replace('_', '-')} does not apply to {settings.task}. Leave it out.")
        if self.grid.norm not in (Linf, L2):
            raise InputError(f"{settings.task} is attacked in linf or l2, not in {settings.norm}.")
        if strange := [name for name in settings.attack or () if name not in ATTACKS]:
            raise unknown(f"attack on {settings.task}", strange[0], ATTACKS)
        self.grid = self.grid.at(Fraction(0), *(() if command.name in ("train", PREDICT) else self.grid.eps))
        self.attacks = [ATTACKS[name] for name in settings.attack or ATTACKS]
        self.require([], self.grid)

    def needs(self) -> Needs:
        settings, competitors = self.settings, self.command.competitors
        if competitors and not settings.model:
            competitors = [*_COMPETITORS, *(name for name in competitors if self.command.registry[name].file)]
        defaults = {name: value for name, value in self.task.defaults.items() if name not in settings.model_fields_set}
        defaults |= {"limit": settings.uncertainty_limit} if settings.uncertainty_limit else {}
        return Needs(competitors, settings=defaults)

    def check(self) -> None:
        datasets = dict.fromkeys(self.context.datasets().values())
        Stage.check(self)
        for dataset in datasets:
            check_threat(replace(dataset, test=dataset.test[:_CHECKED]), self.grid)
            if dataset.validation and copied_share(dataset.validation[:_CHECKED], dataset.test[:_CHECKED]):
                raise InputError("The validation samples are test samples, and no threshold is fitted on those.")
            if self.command.name == "uncertainty" and not (dataset.validation or self.context.competitors):
                raise InputError(NO_THRESHOLD)

    def runner(self, name: str, seed: int) -> Any:
        model = self.context.model(name, seed)
        validation = self.context.checkpoints.validation if model.is_competitor else model.dataset.validation
        return ElementRunner(self.context, model, self.task, validation)

    def _runs(self, runner: ElementRunner) -> list[tuple[Attack | None, Fraction]]:
        attacks = [*self.attacks, REFERRAL] if runner.validation else self.attacks
        return [(None, Fraction(0)), *((attack, eps) for eps in self.grid.eps[1:] for attack in attacks)]

    def measure(self, runner: Any) -> ElementRecord:
        model, runs, found = runner.model, self._runs(runner), dict[Any, list[Entry]]()
        with progress_bar(f"Measuring {model.name}", len(runs) * len(runner.test)) as bar:
            for attack, eps in runs:
                entries = found[attack.name if attack else "", eps] = []
                for number, shard in enumerate(runner.shards):
                    entries.append(runner.result(number, attack, self.grid, eps))
                    release_freed_memory()
                    bar.update(len(shard))
        names = runner.dataset.label_names or runner.dataset.class_names
        return ElementRecord(model.name, model.seed, runner.test.index, names, runner.referral, found)

    def _estimate(self, name: str, seed: int) -> Iterator[CostEstimate]:
        runner, config = self.runner(name, seed), self.settings.attack_config
        x, model = as_pixels(runner.test[:1].images(), self.context.device), runner.deployed
        each = timed(lambda _: model.outputs(x), 1, x.device)[0]
        passes = len(runner.test) * round(
            sum(one.passes(config, self.grid) if one else 1 for one, _ in self._runs(runner))
        )
        memory = _COPIES * 8 * model.outputs(x).numel() * model.batcher.size
        yield CostEstimate(self.name, name, seed, "attacks, stored or not", passes, passes * each, memory, 0)

    def tabulate(self, values: Sequence[ElementRecord]) -> ElementResults:
        self._records = values
        return tabulate_elements(self.dataset.name, self.settings.norm, self.task, values, warning_notes(self.context))

    def figures(self, result: ElementResults) -> dict[str, bytes]:
        return element_figures(result, self._records)

    def record(self, result: ElementResults) -> dict[str, Any]:
        shards = self.runner(*next(iter(self.context.datasets()))).shards
        return super().record(result) | {"notes": result.notes, "test": digest([shard.fingerprint for shard in shards])}


class ElementTrainStage(ElementStage):
    """It has files of its own, and so leaves the attacks' tables as they are."""

    def tabulate(self, values: Sequence[ElementRecord]) -> Any:
        return super().tabulate(values).accuracy.drop(columns=["attack", "norm", "eps"])

    def files(self, result: pd.DataFrame) -> dict[str, bytes]:
        return training_files(result, self.models())

    def figures(self, result: Any) -> dict[str, bytes]:
        return {}

    def record(self, result: Any) -> dict[str, Any]:
        return {"models": [model.listed for model in self.models()]}
