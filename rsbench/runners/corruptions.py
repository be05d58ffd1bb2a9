"""The part of ``rsbench uncertainty`` that measures common corruptions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rsbench.config.fields import GENERATED
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.data.corruptions import Corrupted, from_folder, generated
from rsbench.data.dataset import Dataset
from rsbench.runners.scores import Scorer
from rsbench.runners.workspace import Workspace
from rsbench.storage.store import Store
from rsbench.uq import metrics
from rsbench.uq.record import probabilities

GENERATED_IMAGES = 1000


def corrupted_sets(workspace: Workspace, dataset: Dataset, limit: int | None) -> list[Corrupted]:
    """The clean images come first, as severity 0. Generated ones wait in the cache for the next model."""
    if not (source := workspace.settings.corruptions):
        return []
    if dataset.kind != "image":
        raise InputError("--corruptions needs images with pixels in [0, 1], and no --bounds.")
    test = dataset.test[: limit or (GENERATED_IMAGES if source == GENERATED else None)]
    sets = [
        *(generated(test, dataset.shape) if source == GENERATED else from_folder(Path(source), test, dataset.shape))
    ]
    if source == GENERATED and workspace.cache:
        store, images = Store(workspace.cache), test.fingerprint
        sets = [
            one._replace(split=replace(test, read=partial(_cached, store, [images, *one[:3]], one.split.read)))
            for one in sets
        ]
    return [Corrupted(sets[0].source, "none", 0, test), *sets]


def _cached(store: Store, about: list[Any], make: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
    key = digest([*about, rows.tolist()])
    return store.get_or_put("corruptions", key, lambda: ({}, {"images": make(rows)})).tensors["images"]


def measured(scorer: Scorer, sets: Sequence[Corrupted]) -> list[dict[str, Any]]:
    """The model's rows of ``corruptions.csv``."""
    model, rows = scorer.runner.model, []
    with progress_bar("Corruptions", len(sets)) as bar:
        for source, kind, severity, split in sets:
            found, labels = scorer.clean(split, tables=True), split.labels.numpy()
            right = found["predictions"] == labels
            row = {"model": model.name, "seed": model.seed, "source": source, "corruption": kind, "severity": severity}
            row |= {"n": len(split), **dict(zip(("accuracy", "ci_low", "ci_high"), metrics.share(right), strict=True))}
            row |= metrics.calibration(probabilities(found["log_probs"]), labels, right)
            rows.append(
                row | {f"mean_{name}": mean for name, mean in zip(scorer.names, found["scores"].mean(0), strict=True)}
            )
            bar.update(1)
    return rows
