"""Carrying out a command: here, through an executor, or as an estimate."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rsbench.config.axes import combinations_of
from rsbench.config.fields import Use, plain, traits_of
from rsbench.config.request import Request
from rsbench.config.settings import checked_settings, settings_type
from rsbench.core.deadline import OutOfQueries, TimeUp
from rsbench.core.errors import InputError, OtherTask, unknown
from rsbench.execution.estimate import DryRun, dry_run
from rsbench.execution.executors import Local, Slurm, workers_of
from rsbench.execution.units import TABLES, batches, dispatch
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.context import Context
from rsbench.pipeline.registry import ELEMENTS, RUN, STAGES, settings_of, stage_type
from rsbench.pipeline.stage import EvaluationStage, Stage
from rsbench.report.paper.merge import REPORTED, renew_report
from rsbench.storage.folder import STUDY
from rsbench.storage.store import Store
from rsbench.tasks import TASKS, ElementTask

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
    fields = {name: field for group in settings_of(command).values() for name, field in group.items()}
    if command in STAGES and not STAGES[command].shares_flags and (strange := given.keys() - fields):
        raise unknown(f"setting of {command}", min(strange), fields)
    uses = {name: traits_of(field).uses.get(command, Use()) for name, field in fields.items()}
    defaults = {name: use.default for name, use in uses.items() if use.default is not None}
    apart = {name: f"{command}_{name}" for name, use in uses.items() if use.is_apart}
    request = Request(
        given, Path(out) if out else None, Path(config) if config else None, forget, None, defaults, apart
    )
    stages = request.folder.stages
    request.forgetful = command in ("audit", "certify") and bool(
        "attack" in stages or stages.get(STUDY, {}).get("attacked")
    )
    return request


def in_its_task(work: Callable[[Request], Any], request: Request) -> Any:
    try:
        return work(request)
    except OtherTask as found:
        request.settle_task(found)
    return work(request)


def plan(command: Command) -> tuple[Context, list[Stage]]:
    """The stages of the command, after the choice of focal sets if they need that. The context lists their units."""
    is_run, skipped = command.name == RUN, command.request.settings.skip
    names = [name for name in STAGES if STAGES[name].in_run and name not in skipped] if is_run else [command.name]
    of_elements = isinstance(TASKS[command.request.settings.task], ElementTask)
    if of_elements and command.name not in ("budget", "train"):
        names, is_run = [ELEMENTS], False
    stages = [stage for name in names if (stage := stage_type(name, of_elements)(name, command)).applies or not is_run]
    context = context_of(stages)
    if not context.needs.focal_sets and any(context.registry[name].uses_focal_sets for name in context.to_train):
        context = context_of(stages := [stage_type("budget")("budget", command), *stages])
    for stage in stages:
        context.planned.extend(stage.units())
    return context, stages


def context_of(stages: Sequence[Stage]) -> Context:
    context = Context.of(stages[0].command, Needs.joined([stage.needs() for stage in stages]))
    for stage in stages:
        stage.context = context
    return context


def run_here(context: Context, stages: Sequence[Stage], remember: bool = True) -> Any:
    command = context.command
    for stage in stages:
        stage.check()
    if remember:
        command.request.remember()
    context.record_identities()
    results = {}
    for stage in stages:
        try:
            results[stage.name] = stage.run()
        except TimeUp as error:
            flag = "--max-queries" if isinstance(error, OutOfQueries) else "--time-limit"
            if command.name != RUN or stage.name == "attack":
                raise InputError(f"{stage.name} did not end within {flag}. Run again to go on, or raise it.") from error
            log.warning("The %s stage did not end within %s, and has no tables.", stage.name, flag)
    may_have_attacked = isinstance(stages[-1], EvaluationStage) and command.name != "train"
    for name in [*context.folder.stages] if may_have_attacked else ():
        if name not in results and name in STAGES and stage_type(name).refresh is not Stage.refresh:
            _refresh(name, context)
    if stages[-1].name == ELEMENTS:
        return results[ELEMENTS]
    if command.name == RUN:  # the later stages have added to the ledger
        attack = next(stage for stage in stages if stage.name == "attack")
        return replace(attack.refresh(), audit=results.get("audit"), uncertainty=results.get("uncertainty"))
    return results[command.name]


def _refresh(name: str, context: Context) -> None:
    """With the settings that made that stage's files, if one of its models has just been attacked."""
    earlier, own, request = context.folder.stages[name], context.settings, copy.copy(context.command.request)
    if not {old["key"] for old in earlier["models"]} & {context.model(*slot).key for slot in context.datasets()}:
        return
    given = {key: value for key, value in earlier["settings"].items() if value is not None}
    here = {"data_root": own.data_root, "cache": own.cache, "device": own.device, "bfloat16": own.bfloat16}
    try:
        request.settings = checked_settings(given | here)
        command = replace(context.command, request=request, cache=context.cache, is_dry=True, refreshed=earlier)
        context_of([stage := stage_type(name)(name, command)])
        found = {(model.key, model.seed, stage.runner(model.name, model.seed).register()) for model in stage.models()}
        if not found >= {(old["key"], old["seed"], old["test"]) for old in earlier["models"]}:
            raise InputError("Their models or data have changed.")
        stage.refresh()
    except InputError as error:
        log.warning("The tables of 'rsbench %s' may lack breaks that were just found. %s Run it again.", name, error)
    except OutOfQueries:
        log.warning("No queries are left to bring the tables of 'rsbench %s' up to date. Run it again.", name)


def _job(command: str, settings: Mapping[str, Any], out: Path, store: Path, keys: dict[str, str], label: str) -> Any:
    """The last job runs the whole command, finds its work stored, and writes the tables."""
    log.info("This job is: %s.", label)
    for name in STAGES:
        stage_type(name)
    context, stages = plan(Command(command, Request(settings, out, None, True, Store(store)), known_keys=keys))
    if label == TABLES:
        return run_here(context, stages, remember=False)
    next(unit for batch in batches(context.planned) for unit in batch if unit.label == label).work()


def execute(command: str, request: Request, cache: Path | None = None) -> Any:
    settings, folder = request.settings, request.folder
    is_limited = bool(settings.time_limit or settings.max_queries)
    if is_limited and (settings.executor != "local" or (settings.workers or 1) > 1):
        flag = "--time-limit" if settings.time_limit else "--max-queries"
        raise InputError(f"{flag} serves one process. Leave out --workers; a Slurm job has --time.")
    is_local = settings.executor == "local" and (workers_of(settings) == 1 or is_limited)
    if is_local:
        result = run_here(*plan(Command(command, request, cache=cache)))
    else:
        if request.functions or request.objects:
            raise InputError(
                "Workers take no Python function or dict. Name it as FILE.py:function or a file, or use one worker."
            )
        context, stages = plan(Command(command, request, "cpu", cache, is_dry=True, most_checked=_CHECKED_WHEN_SPREAD))
        for stage in stages:
            stage.check()
        executor = (Slurm if settings.executor == "slurm" else Local)(settings, folder.path)
        request.remember()
        context.record_identities()
        given = request.combinations[0].settings | {"cache": str(context.cache and context.cache.absolute())}
        job = partial(
            _job, command, given, folder.path.absolute(), folder.store.root.absolute(), context.command.known_keys
        )
        result = dispatch(context.planned, job, executor)
    if command == RUN or (command in REPORTED and (folder.path / "report.html").exists()):
        renew_report(folder.path)
    return result


def estimate(command: str, request: Request) -> DryRun:
    device = "cpu" if request.settings.executor == "slurm" else None
    context, stages = plan(
        Command(command, request, device, is_dry=True, is_estimate=True, most_checked=_CHECKED_WHEN_DRY)
    )
    return dry_run(
        [cost for batch in batches(context.planned) for unit in batch for cost in unit.estimate()], len(stages)
    )
