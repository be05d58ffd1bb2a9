"""``rsbench predict``: a run's models on new samples. It classifies them, or selects those to label next."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from rsbench.commands.predict_elements import predict_elements
from rsbench.config.request import Request
from rsbench.core.errors import InputError
from rsbench.core.seeds import derive_seed
from rsbench.data.dataset import Dataset, Split
from rsbench.data.folders import files_split, images_under
from rsbench.data.pictures import survey
from rsbench.data.pools import joined
from rsbench.data.table_files import is_table_file
from rsbench.data.text import text_split
from rsbench.data.unlabelled import load_ood
from rsbench.pipeline.command import Command
from rsbench.pipeline.context import Context
from rsbench.pipeline.planning import context_of
from rsbench.pipeline.preflight import check_inputs, check_own_values
from rsbench.pipeline.registry import ELEMENTS, PREDICT
from rsbench.report.answers import answers_table
from rsbench.report.uncertainty_text import NO_VALIDATION
from rsbench.runners.attacks import AttackRunner
from rsbench.stages.elements import ElementStage
from rsbench.stages.uncertainty import UncertaintyStage
from rsbench.tasks import TASKS, ElementTask
from rsbench.uq.acquisition import DIVERSE, acquire, read_pool, refuse_others, scores_of, strategies_of

log = logging.getLogger(__name__)
MAX_FILES, MAX_SELECTED = 1000, 2000
_CHECKED = 256  # test images, on which a user's normalisation is checked


def predict_files(request: Request, places: Sequence[str | Path]) -> pd.DataFrame:
    """The run's data gives the classes, the images' shape and the thresholds. Its settings stay as they are."""
    if isinstance(TASKS[request.settings.task], ElementTask):
        return _of_elements(request, [*map(Path, places)])
    count, request.forgetful, tables, images = request.settings.select, True, [], {}
    stage = UncertaintyStage("uncertainty", Command(PREDICT, request))
    stage.limit = min(stage.limit or _CHECKED, _CHECKED)
    slots = [*(context := context_of([stage])).datasets().items()][: 1 if count else None]
    for dataset in {dataset for _, dataset in slots}:
        if dataset.kind == "text" and not any(isinstance(one, Path) or is_table_file(Path(str(one))) for one in places):
            files, images[dataset] = [*map(str, places)], text_split(places, "The list to predict")
        else:
            files, images[dataset] = (_images if dataset.kind == "image" else _rows)(
                context, dataset, [*map(Path, places)]
            )
        if count and count > min(len(files), MAX_SELECTED):
            raise InputError(
                f"--select cannot be {count}: there are {len(files)} samples, and the limit is {MAX_SELECTED}."
            )
        _ = images[dataset].fingerprint, stage.validation(dataset)
    check_inputs(context)
    request.remember()
    runners = {slot: stage.runner(*slot) for slot, _ in slots}
    context.record_identities()
    for (name, seed), runner in runners.items():
        if count:
            return _selected(runner, images[runner.dataset], files, count, request.flags)
        scorer = stage.scorer(runner)
        raw, scores = scorer.scores.read(scorer.names, *runner.pixels(images[runner.dataset]))
        if (thresholds := scorer.thresholds()) is None and not runner.model.abstains:
            log.warning("%s: %s", name, NO_VALIDATION)
        table = answers_table(scorer.scores.model, raw, scorer.names, scores, thresholds, runner.dataset.class_names)
        tables.append(pd.concat([pd.DataFrame({"file": files, "model": name, "seed": seed}), table], axis=1))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _of_elements(request: Request, places: Sequence[Path]) -> pd.DataFrame:
    context, tables = context_of([stage := ElementStage(ELEMENTS, Command(PREDICT, request))]), []
    for slot, dataset in context.datasets().items():
        are_pictures = dataset.kind == "image" and all(place.suffix.lower() != ".npz" for place in places)
        files, samples = (_images if are_pictures else _rows)(context, dataset, places)
        tables.append(predict_elements(stage.runner(*slot), samples, files, request.folder.path))
    return pd.concat(tables, ignore_index=True)


def _images(context: Context, like: Dataset, places: Sequence[Path]) -> tuple[list[str], Split]:
    files = [file for place in places for file in (images_under(place) if place.is_dir() else [str(place)])]
    if context.settings.select:
        files = [*{Path(file).resolve(): file for file in files}.values()]
    elif not 0 < len(files) <= MAX_FILES:
        raise InputError(
            f"predict takes from 1 to {MAX_FILES} image files, not {len(files)}; with --select, any number."
        )
    if files:
        survey(files, like.file_decoder.pixels.bit_depth)
    return files, files_split(files, [0] * len(files), like.file_decoder, context.cache)


def _rows(context: Context, like: Dataset, places: Sequence[Path]) -> tuple[list[str], Split]:
    """Of files like the run's own. Each sample is called FILE:N, where N counts from 0."""
    parts = [load_ood(str(place), Path(), like).split for place in places]
    parts = [part[part.index.argsort()] for part in parts]
    for part in parts:
        check_own_values(context, like, part)
    if not parts:
        raise InputError("predict needs a file.")
    names = [f"{place}:{row}" for place, part in zip(places, parts, strict=True) for row in part.index]
    return names, joined(*parts)


def _selected(
    runner: AttackRunner, pool: Split, files: Sequence[str], count: int, flags: Mapping[str, Any]
) -> pd.DataFrame:
    """Only this command's own flags choose the strategy, since the folder may remember lists for other purposes."""
    model, deployed = runner.model, runner.deployed
    asked = flags.get("strategy") or [flags.get("score", ["margin"])[0] + DIVERSE]
    refuse_others(asked, strategies_of(deployed, asked), strategies_of(deployed), model.name)
    if len(asked) > 1:
        raise InputError(f"--select takes one --strategy, not {len(asked)}.")
    log.info("Selecting %d of %d samples by %s, with %s (seed %d).", count, len(pool), asked[0], model.name, model.seed)
    chosen = pool[acquire(deployed, pool, asked[0], count, derive_seed(model.seed)).numpy()]
    raw = read_pool(deployed, chosen)
    scores = scores_of(deployed.model, raw)
    table = answers_table(
        deployed.model, raw, [*scores], torch.stack([*scores.values()], 1), None, runner.dataset.class_names
    )
    about = {
        "file": [files[row] for row in chosen.index],
        "model": model.name,
        "seed": model.seed,
        "strategy": asked[0],
    }
    return pd.concat([pd.DataFrame(about), table.drop(columns=["accepted", "decided_by", "threshold"])], axis=1)
