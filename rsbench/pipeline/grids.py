"""A stage over a grid of settings. Each combination is a run folder under ``cells/``, and all share one store."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.attacks.registry import find_attacks
from rsbench.config.axes import REPEAT, Combination
from rsbench.config.request import Request
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.execution.estimate import DryRun
from rsbench.pipeline import planning
from rsbench.pipeline.command import Command
from rsbench.report.ablation import Study, measures_of, tabulate_study
from rsbench.report.ablation_figure import ablation_figure
from rsbench.report.results import Results
from rsbench.storage.folder import STUDY

log = logging.getLogger(__name__)
_LONGEST_NAME = 80


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_shown(part)}" for key, part in value.items())
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else str(value)


def _labels(cells: list[Combination]) -> pd.DataFrame:
    """A column for each axis. Paths go by their last part, unless two share it."""
    full = pd.DataFrame([{axis: str(value) for axis, value in cell.choice.items()} for cell in cells])
    short = pd.DataFrame([{axis: _shown(value) for axis, value in cell.choice.items()} for cell in cells])
    return pd.DataFrame(
        {axis: (short if short[axis].nunique() == full[axis].nunique() else full)[axis] for axis in full}
    )


def _folder_name(label: pd.Series) -> str:
    words = ",".join(f"{axis}={value}" for axis, value in label.items())
    safe = re.sub(r"[^\w=,.+-]", "_", words.replace(" ", ","))
    is_faithful = safe == words.replace(" ", ",") and len(safe) <= _LONGEST_NAME
    return safe if is_faithful else f"{safe[:_LONGEST_NAME]}-{digest(words)[:8]}"


def _requests(stage: str, request: Request, labels: pd.DataFrame) -> list[Request]:
    """Making them checks the models and options of every run, before any work."""
    requests, run = [], set()
    for combination, (_, label) in zip(request.combinations, labels.iterrows(), strict=True):
        place = request.folder.path / "cells" / _folder_name(label)
        own = Request(combination.settings, place, None, True, request.folder.store)
        own.forgetful, own.functions, own.budget = request.forgetful, request.functions, request.budget
        command = Command(stage, own)
        requests.append(own)
        run |= {*command.competitors, *(name.partition("+")[0] for name in command.competitors), own.settings.surrogate}
    varied = {axis.partition(".")[0] for axis in labels}
    if name := min((name for name in varied - run if name in command.registry), default=""):
        raise InputError(f"The grid varies the options of {name}, which --model does not name. Add it, or remove them.")
    return requests


def execute(name: str, request: Request) -> Study:
    def run(own: Request) -> Any:
        return planning.execute(name, own, Path(own.settings.cache or request.folder.path / "cache"))

    labels, measures, ok, attacked = _labels(request.combinations), [], True, False
    requests = _requests(name, request, labels)
    requests[0].parent = request
    results = []
    for number, own in enumerate(requests, 1):
        log.info("Run %d of %d: %s", number, len(requests), own.folder.path.name)
        results.append(run(own))
    if "norm" in labels:
        log.info("Counting each norm's examples under the others.")
        results[:-1] = map(run, requests[:-1])
    for own, result in zip(requests, results, strict=True):
        specs = own.settings.attack if isinstance(result, Results) else ()
        asked = find_attacks(specs, own.settings.grid().norm, own.functions)
        names = [attack.name for attack in asked]
        names += (
            [*result.targeted.get("attack", ())] + ([WORST_CASE] if {*labels} - {REPEAT} == {"norm"} else [])
            if asked
            else []
        )
        measures.append(measures_of(result, names))
        attacked, ok = attacked or bool(asked) or "attack" in own.folder.stages, ok and getattr(result, "ok", True)
    study, cells = replace(tabulate_study(labels, measures, REPEAT), ok=ok), [own.folder.path.name for own in requests]
    record = {"settings": request.explicit, "data": None, "device": None, "cells": cells, "attacked": attacked}
    request.folder.publish(STUDY, record, study.files() | ablation_figure(study))
    return study


def estimate(name: str, request: Request) -> DryRun:
    parts = []
    for own in _requests(name, request, _labels(request.combinations)):
        work = (part := planning.estimate(name, own)).work
        parts.append(work.assign(work=work["work"] + f" ({own.folder.path.name})") if len(work) else work)
    note = "Work that several runs of the grid share is counted for each, so the total may be too high."
    return DryRun(pd.concat(parts, ignore_index=True), (*part.notes, note))
