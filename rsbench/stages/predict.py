"""``rsbench predict``: a run's models on a few image files."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from rsbench.config.request import Request
from rsbench.core.errors import InputError
from rsbench.data.folders import files_split
from rsbench.report.answers import answers_table
from rsbench.report.uncertainty_text import NO_VALIDATION
from rsbench.stages.context import Context
from rsbench.stages.preflight import add_warnings
from rsbench.stages.uncertainty import UncertaintyStage

log = logging.getLogger(__name__)
MAX_FILES = 1000
_CHECKED = 256  # test images, on which a user's normalisation is checked


def predict_files(request: Request, files: Sequence[Path]) -> pd.DataFrame:
    """The run's data gives the classes, the images' shape and the thresholds. Its settings stay as they are."""
    if not 0 < len(files) <= MAX_FILES:
        raise InputError(f"predict takes from 1 to {MAX_FILES} image files, not {len(files)}.")
    if request.settings.kind != "image":
        raise InputError(f"predict takes image files, and this run is on {request.settings.kind} data.")
    context, request.forgetful, images, tables = Context("predict", request), True, {}, []
    stage = UncertaintyStage("uncertainty", context)
    stage.limit = min(stage.limit or _CHECKED, _CHECKED)
    for dataset in set(context.datasets().values()):
        images[dataset] = files_split([*map(str, files)], [0] * len(files), dataset.file_decoder)
        _ = images[dataset].fingerprint, stage.validation(dataset)
    context.limit = stage.limit
    add_warnings(context, stage.limit)
    request.remember()
    stage.models()
    context.record_identities()
    for (name, seed), dataset in context.datasets().items():
        scorer = stage.scorer(runner := stage.runner(name, seed))
        raw, scores = scorer.scores.read(scorer.names, *runner.pixels(images[dataset]))
        if (thresholds := scorer.thresholds()) is None:
            log.warning("%s: %s", name, NO_VALIDATION)
        table = answers_table(scorer.scores.model, raw, scorer.names, scores, thresholds, dataset.class_names)
        tables.append(pd.concat([pd.DataFrame({"file": map(str, files), "model": name, "seed": seed}), table], axis=1))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)
