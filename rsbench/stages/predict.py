"""``rsbench predict``: a run's models on image files. It classifies them, or selects those to label next."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from rsbench.config.request import Request
from rsbench.core.errors import InputError
from rsbench.core.seeds import derive_seed
from rsbench.data.dataset import Split
from rsbench.data.folders import files_split, images_under
from rsbench.report.answers import answers_table
from rsbench.report.uncertainty_text import NO_VALIDATION
from rsbench.stages.context import Context
from rsbench.stages.preflight import add_warnings
from rsbench.stages.runner import AttackRunner
from rsbench.stages.uncertainty import UncertaintyStage
from rsbench.uq.acquisition import DIVERSE, acquire, read_pool, refuse_others, scores_of, strategies_of

log = logging.getLogger(__name__)
MAX_FILES, MAX_SELECTED = 1000, 2000
_CHECKED = 256  # test images, on which a user's normalisation is checked


def predict_files(request: Request, places: Sequence[Path]) -> pd.DataFrame:
    """The run's data gives the classes, the images' shape and the thresholds. Its settings stay as they are."""
    files = [file for place in places for file in (images_under(place) if place.is_dir() else [str(place)])]
    if count := request.settings.select:
        files = [*{Path(file).resolve(): file for file in files}.values()]
        if count > min(len(files), MAX_SELECTED):
            raise InputError(
                f"--select cannot be {count}: there are {len(files)} images, and the limit is {MAX_SELECTED}."
            )
    elif not 0 < len(files) <= MAX_FILES:
        raise InputError(
            f"predict takes from 1 to {MAX_FILES} image files, not {len(files)}; with --select, any number."
        )
    if request.settings.kind != "image":
        raise InputError(f"predict takes image files, and this run is on {request.settings.kind} data.")
    context, request.forgetful, images, tables = Context("predict", request), True, {}, []
    stage, slots = UncertaintyStage("uncertainty", context), [*context.datasets().items()][: 1 if count else None]
    stage.limit = min(stage.limit or _CHECKED, _CHECKED)
    for dataset in {dataset for _, dataset in slots}:
        images[dataset] = files_split(files, [0] * len(files), dataset.file_decoder, context.cache)
        _ = images[dataset].fingerprint, stage.validation(dataset)
    context.limit = stage.limit
    add_warnings(context, stage.limit)
    request.remember()
    runners = {slot: stage.runner(*slot) for slot, _ in slots}
    context.record_identities()
    for (name, seed), runner in runners.items():
        if count:
            return _selected(runner, images[runner.dataset], files, count)
        scorer = stage.scorer(runner)
        raw, scores = scorer.scores.read(scorer.names, *runner.pixels(images[runner.dataset]))
        if (thresholds := scorer.thresholds()) is None:
            log.warning("%s: %s", name, NO_VALIDATION)
        table = answers_table(scorer.scores.model, raw, scorer.names, scores, thresholds, runner.dataset.class_names)
        tables.append(pd.concat([pd.DataFrame({"file": files, "model": name, "seed": seed}), table], axis=1))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _selected(runner: AttackRunner, pool: Split, files: Sequence[str], count: int) -> pd.DataFrame:
    """Only this command's own flags choose the strategy, since the folder may remember lists for other purposes."""
    model, deployed, flags = runner.model, runner.deployed, runner.context.request.flags
    asked = flags.get("strategy") or [flags.get("score", ["margin"])[0] + DIVERSE]
    refuse_others(asked, strategies_of(deployed, asked), strategies_of(deployed), model.name)
    if len(asked) > 1:
        raise InputError(f"--select takes one --strategy, not {len(asked)}.")
    log.info("Selecting %d of %d images by %s, with %s (seed %d).", count, len(pool), asked[0], model.name, model.seed)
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
