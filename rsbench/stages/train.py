"""``rsbench train``."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from rsbench.core.errors import InputError
from rsbench.execution.units import Unit
from rsbench.inputs.handles import ModelHandle
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.stage import EvaluationStage, Stage
from rsbench.report.notes import lost_classes
from rsbench.report.results import clean_table
from rsbench.report.tables import CLEAN_FIGURES, csv_bytes
from rsbench.runners.attacks import AttackRunner
from rsbench.storage.folder import RunFolder

log = logging.getLogger(__name__)


def training_files(clean: pd.DataFrame, models: Sequence[ModelHandle]) -> dict[str, bytes]:
    notes = sorted((model.name, model.seed, *note) for model in models for note in model.notes)
    training = pd.DataFrame(notes, columns=["model", "seed", "epoch", "metric", "value"])
    return {"clean.csv": csv_bytes(clean)} | ({"training.csv": csv_bytes(training)} if notes else {})


class TrainStage(EvaluationStage):
    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        if not command.competitors:
            raise InputError(f"rsbench trains only its competitors. Give --model one of {', '.join(command.registry)}.")

    def needs(self) -> Needs:
        return replace(super().needs(), users_models=False)

    def check(self) -> None:
        Stage.check(self)
        if self.dataset.note:
            log.info("%s", self.dataset.note)

    def units_of(self, name: str, seed: int, needs: Sequence[Unit]) -> Iterator[Unit]:
        yield from needs

    def measure(self, runner: AttackRunner) -> Any:
        return runner.clean()

    def tabulate(self, values: Sequence[Any]) -> pd.DataFrame:
        records = [self.measure(self.runner(*slot)) for slot in self.context.datasets()]
        for record in records:
            for note in lost_classes([record]):
                log.warning("%s: %s", record.model, note)
        return clean_table(self.dataset.name, records)

    def files(self, result: pd.DataFrame) -> dict[str, bytes]:
        return training_files(result, self.models())

    def record(self, result: pd.DataFrame) -> dict[str, Any]:
        return {"models": super().record(result)["models"]}

    @staticmethod
    def describe(result: pd.DataFrame, folder: RunFolder) -> str:
        shown = result.filter(["model", "seed", "n", *CLEAN_FIGURES, "note"])
        where = f"The table is {folder.path / 'clean.csv'}, and the weights are in {folder.store.root}."
        return f"{shown.to_string(index=False, float_format='{:.2%}'.format)}\n\n{where}"
