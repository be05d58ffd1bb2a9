"""Carrying out a command: here, through an executor, or as an estimate."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rsbench.config.axes import combinations_of
from rsbench.config.request import Request
from rsbench.config.settings import checked_settings, settings_type
from rsbench.core.errors import InputError
from rsbench.execution.estimate import DryRun, dry_run
from rsbench.execution.executors import Local, Slurm, workers_of
from rsbench.execution.units import TABLES, dispatch, waves
from rsbench.report.paper.merge import REPORTED, write_report
from rsbench.report.tables import Results
from rsbench.stages import RUN, STAGES, stage_type
from rsbench.stages.attack import AttackStage
from rsbench.stages.base import EvaluationStage, Stage
from rsbench.stages.context import Context
from rsbench.storage.folder import STUDY
from rsbench.storage.store import Store

log = logging.getLogger(__name__)
Place = str | Path | None


def open_request(command: str, out: Place = None, config: Place = None, forget: bool = False, **given: Any) -> Request:
    """A stage with the settings ``NAME_eps`` and ``NAME_limit`` takes ``eps`` and ``limit`` for those, so
    that the attacks' own stay as they are. An audit leaves all the settings of a run that has attacked alone.
    """
    for name in STAGES:
        stage_type(name)  # which declares its settings
    names = [name for name in ("eps", "limit") if f"{command}_eps" in settings_type().model_fields]
    own = {name: value for name in names if (value := given.pop(name, None)) is not None}
    combinations_of(own)  # so that a mistake is called by the name under which it was made
    given |= {f"{command}_{name}": value for name, value in own.items()}
    request = Request(given, Path(out) if out else None, Path(config) if config else None, forget)
    stages = request.folder.stages
    request.forgetful = command == "audit" and bool("attack" in stages or stages.get(STUDY, {}).get("attacked"))
    return request


def plan(context: Context) -> list[Stage]:
    """The stages of the command, after the choice of focal sets if they need that. It also lists their units."""
    command = context.command
    names = [name for name, stage in STAGES.items() if name == command or (command == RUN and stage.in_run)]
    stages = [stage for name in names if (stage := stage_type(name)(name, context)).applies or command != RUN]
    if context.chooses_sets and not context.needs_budget:
        stages.insert(0, stage_type("budget")("budget", context))
    for stage in stages:
        context.planned += stage.units()
    return stages


def run_here(context: Context, remember: bool = True) -> Any:
    stages = plan(context)
    for stage in stages:
        stage.check()
    if remember:
        context.request.remember()
    results = {stage.name: stage.run() for stage in stages}
    if context.command == RUN:
        attack = next(stage for stage in stages if isinstance(stage, AttackStage))
        return replace(_with_new_breaks(attack), audit=results.get("audit"), uncertainty=results["uncertainty"])
    if context.publishes and context.command not in ("attack", "train") and isinstance(stages[-1], EvaluationStage):
        _update_attack_tables(context)
    return results[context.command]


def _with_new_breaks(stage: AttackStage) -> Results:
    """Later stages add to the ledger, so the attack stage's tables are made again. Nothing is attacked."""
    stage.publish(results := stage.tabulate([]))
    return results


def _update_attack_tables(context: Context) -> None:
    """With the settings that made them, if one of their models has just been measured."""
    earlier = context.folder.stages.get("attack", {"models": []})
    if not {old["key"] for old in earlier["models"]} & {context.model(*slot).key for slot in context.datasets()}:
        return
    given = {name: value for name, value in earlier["settings"].items() if value is not None}
    request, own = copy.copy(context.request), context.settings
    request.settings = checked_settings(given | {"data_root": own.data_root, "cache": own.cache, "device": own.device})
    try:
        other = copy.copy(context) if context.in_memory else Context(RUN, request)
        other.settings, other.is_dry, other.cache = request.settings, True, context.cache
        stage = AttackStage("attack", other, only_tables=True)
        listed = [(model.key, model.seed, stage.runner(model.name, model.seed).register()) for model in stage.models()]
        if listed != [(old["key"], old["seed"], old.get("test", earlier["test"])) for old in earlier["models"]]:
            raise InputError("Their models or data have changed.")
        _with_new_breaks(stage)
    except InputError as error:
        log.warning("The tables of 'rsbench attack' may lack breaks that were just found. %s Run it again.", error)


def _job(command: str, settings: Mapping[str, Any], out: Path, store: Path, label: str) -> Any:
    """The last job runs the whole command, finds its work stored, and writes the tables."""
    log.info("This job is: %s.", label)
    for name in STAGES:
        stage_type(name)
    context = Context(command, Request(settings, out, None, True, Store(store)))
    if label == TABLES:
        return run_here(context, remember=False)
    plan(context)
    next(unit for wave in waves(context.planned) for unit in wave if unit.label == label).work()


def execute(command: str, request: Request, cache: Path | None = None) -> Any:
    settings, folder = request.settings, request.folder
    is_local = settings.executor == "local" and workers_of(settings) == 1
    context = Context(command, request, None if is_local else "cpu")
    context.cache = cache or context.cache
    if is_local:
        result = run_here(context)
    else:
        if request.functions:
            raise InputError(
                "Workers cannot be given a Python function. Name it as FILE.py:function, or use one worker."
            )
        for stage in plan(context):
            stage.check()
        executor = (Slurm if settings.executor == "slurm" else Local)(settings, folder.path)
        request.remember()
        given = request.combinations[0].settings | {"cache": str(context.cache and context.cache.absolute())}
        job = partial(_job, command, given, folder.path.absolute(), folder.store.root.absolute())
        result = dispatch(context.planned, job, executor)
    had_report = (folder.path / "report.html").exists()
    if command == RUN or (command in REPORTED and had_report):  # none is left out of date, or gains images
        write_report(folder.path, images=not had_report or (folder.path / "report/example_0.png").exists())
    return result


def estimate(command: str, request: Request) -> DryRun:
    context = Context(command, request, "cpu" if request.settings.executor == "slurm" else None)
    context.is_dry, context.cache = True, None
    stages = plan(context)
    return dry_run([cost for wave in waves(context.planned) for unit in wave for cost in unit.estimate()], len(stages))
