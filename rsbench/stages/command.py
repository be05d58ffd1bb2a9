"""Carrying out a command: here, through an executor, or as an estimate."""

import copy
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rsbench.config import sections
from rsbench.config.axes import combinations_of
from rsbench.config.fields import plain
from rsbench.config.request import Request
from rsbench.config.settings import checked_settings, settings_type
from rsbench.core.deadline import TimeUp
from rsbench.core.errors import InputError, unknown
from rsbench.execution.estimate import DryRun, dry_run
from rsbench.execution.executors import Local, Slurm, workers_of
from rsbench.execution.units import TABLES, dispatch, waves
from rsbench.report.paper.merge import REPORTED, write_report
from rsbench.stages import RUN, STAGES, Registered, stage_type
from rsbench.stages.base import EvaluationStage, Stage
from rsbench.stages.context import REFRESH, Context
from rsbench.storage.folder import STUDY
from rsbench.storage.store import Store

log = logging.getLogger(__name__)
_CHECKED_WHEN_SPREAD, _CHECKED_WHEN_DRY = 1000, 32  # test samples; the first on the submitting machine's CPU
Place = str | Path | None


def open_request(command: str, out: Place = None, config: Place = None, forget: bool = False, **given: Any) -> Request:
    """A stage with the settings ``NAME_eps`` and ``NAME_limit`` takes ``eps`` and ``limit`` for those, so
    that the attacks' own stay as they are. audit and certify leave all settings of a run that has attacked alone.
    """
    for name in STAGES:
        stage_type(name)  # which declares its settings
    names = [name for name in ("eps", "limit") if f"{command}_eps" in settings_type().model_fields]
    own = {name: plain(value) for name in names if (value := given.pop(name, None)) is not None}
    combinations_of(own)  # so that a mistake is called by the name under which it was made
    given |= {f"{command}_{name}": value for name, value in own.items()}
    stage = STAGES.get(command) or Registered("", "")
    taken = [name for section in stage.sections.split() for name in getattr(sections, section).model_fields]
    for name in () if stage.shares_flags else given.keys() - set(taken):
        raise unknown(f"setting of {command}", name, taken)
    folder, file = (Path(place) if place else None for place in (out, config))
    request = Request(given, folder, file, forget, None, stage.defaults, {k: f"{command}_{k}" for k in stage.apart})
    stages = request.folder.stages
    request.forgetful = command in ("audit", "certify") and bool(
        "attack" in stages or stages.get(STUDY, {}).get("attacked")
    )
    return request


def plan(context: Context) -> list[Stage]:
    """The stages of the command, after the choice of focal sets if they need that. It also lists their units."""
    command = context.command
    names = [name for name, stage in STAGES.items() if name == command or (command == RUN and stage.in_run)]
    names = [name for name in names if command != RUN or name not in context.settings.skip]
    stages = [stage for name in names if (stage := stage_type(name)(name, context)).applies or command != RUN]
    if context.chooses_sets and not context.needs_budget:
        stages.insert(0, stage_type("budget")("budget", context))
    context.limit = max([0, *(stage.limit or math.inf for stage in stages if isinstance(stage, EvaluationStage))])
    for stage in stages:
        context.planned += stage.units()
    return stages


def run_here(context: Context, remember: bool = True) -> Any:
    stages = plan(context)
    for stage in stages:
        stage.check()
    if remember:
        context.request.remember()
    context.record_identities()
    results = {}
    for stage in stages:
        try:
            results[stage.name] = stage.run()
        except TimeUp as error:
            if context.command != RUN:
                raise InputError(f"{stage.name} did not end within --time-limit. Run again to go on.") from error
            log.warning("The time limit has come, so the %s stage is unfinished, and has no tables.", stage.name)
    may_have_attacked = isinstance(stages[-1], EvaluationStage) and context.command != "train"
    for name in [*context.folder.stages] if context.publishes and may_have_attacked else ():
        if name not in results and name in STAGES and stage_type(name).refresh is not Stage.refresh:
            _refresh(name, context)
    if context.command == RUN:  # the later stages have added to the ledger
        attack = next(stage for stage in stages if stage.name == "attack")
        return replace(attack.refresh(), audit=results.get("audit"), uncertainty=results.get("uncertainty"))
    return results[context.command]


def _refresh(name: str, context: Context) -> None:
    """With the settings that made that stage's files, if one of its models has just been attacked."""
    earlier, own, request = context.folder.stages[name], context.settings, copy.copy(context.request)
    if not {old["key"] for old in earlier["models"]} & {context.model(*slot).key for slot in context.datasets()}:
        return
    given = {key: value for key, value in earlier["settings"].items() if value is not None}
    here = {"data_root": own.data_root, "cache": own.cache, "device": own.device, "bfloat16": own.bfloat16}
    try:
        request.settings = checked_settings(given | here)
        other = copy.copy(context) if context.in_memory else Context(REFRESH, request)
        other.command, other.settings, other.is_dry, other.cache = REFRESH, request.settings, True, context.cache
        other.known_keys = context.known_keys
        stage = stage_type(name)(name, other)
        other.limit = stage.limit or math.inf
        found = {(model.key, model.seed, stage.runner(model.name, model.seed).register()) for model in stage.models()}
        if not found >= {(old["key"], old["seed"], old.get("test", earlier["test"])) for old in earlier["models"]}:
            raise InputError("Their models or data have changed.")
        stage.refresh()
    except InputError as error:
        log.warning("The tables of 'rsbench %s' may lack breaks that were just found. %s Run it again.", name, error)


def _job(command: str, settings: Mapping[str, Any], out: Path, store: Path, keys: dict[str, str], label: str) -> Any:
    """The last job runs the whole command, finds its work stored, and writes the tables."""
    log.info("This job is: %s.", label)
    for name in STAGES:
        stage_type(name)
    context = Context(command, Request(settings, out, None, True, Store(store)))
    context.known_keys = keys
    if label == TABLES:
        return run_here(context, remember=False)
    plan(context)
    next(unit for wave in waves(context.planned) for unit in wave if unit.label == label).work()


def execute(command: str, request: Request, cache: Path | None = None) -> Any:
    settings, folder = request.settings, request.folder
    if settings.time_limit and (settings.executor != "local" or (settings.workers or 1) > 1):
        raise InputError("--time-limit serves one process. Leave out --workers; a Slurm job has --time.")
    is_local = settings.executor == "local" and (workers_of(settings) == 1 or bool(settings.time_limit))
    context = Context(command, request, None if is_local else "cpu")
    context.cache = cache or context.cache
    if is_local:
        result = run_here(context)
    else:
        if request.functions:
            raise InputError(
                "Workers cannot be given a Python function. Name it as FILE.py:function, or use one worker."
            )
        context.is_dry, context.most_checked = True, _CHECKED_WHEN_SPREAD
        for stage in plan(context):
            stage.check()
        executor = (Slurm if settings.executor == "slurm" else Local)(settings, folder.path)
        request.remember()
        context.record_identities()
        given = request.combinations[0].settings | {"cache": str(context.cache and context.cache.absolute())}
        job = partial(_job, command, given, folder.path.absolute(), folder.store.root.absolute(), context.known_keys)
        result = dispatch(context.planned, job, executor)
    had_report = (folder.path / "report.html").exists()
    if command == RUN or (command in REPORTED and had_report):  # none is left out of date, or gains images
        write_report(folder.path, images=not had_report or (folder.path / "report/example_0.png").exists())
    return result


def estimate(command: str, request: Request) -> DryRun:
    context = Context(command, request, "cpu" if request.settings.executor == "slurm" else None)
    context.is_dry, context.cache, context.most_checked = True, None, _CHECKED_WHEN_DRY
    stages = plan(context)
    return dry_run([cost for wave in waves(context.planned) for unit in wave for cost in unit.estimate()], len(stages))
