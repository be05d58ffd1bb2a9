"""With ``--imbalance``: figures for the frequent, the middle and the rare third of the classes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import Record
from rsbench.report.layout import Table, by_eps, cells, eps_title, over_seeds
from rsbench.uq import metrics
from rsbench.uq.record import ScoreRecord

GROUPS = ("frequent", "middle", "rare")
_SHOWN = {"accuracy": "Accuracy", "right_rejected": "Right, rejected", "wrong_accepted": "Wrong, accepted"}


def _groups(labels: np.ndarray, n_classes: int) -> dict[str, np.ndarray]:
    """Training keeps fewer samples of each later class. The outer groups are equally large."""
    size = max(1, round(n_classes / 3))
    places = (labels >= size).astype(int) + (labels >= n_classes - size)
    return {name: places == place for place, name in enumerate(GROUPS) if (places == place).any()}


def accuracy_by_frequency(records: Sequence[Record], grid: Sequence[Fraction]) -> pd.DataFrame:
    """In the worst case."""
    rows = [
        (record.model, record.seed, group, float(eps), len(broken), *metrics.share(~broken))
        for record in records
        for group, own in _groups(record.labels, len(record.class_names)).items()
        for eps, broken in zip(grid, record.ledger.broken(grid)[own].T, strict=True)
    ]
    return pd.DataFrame(rows, columns=["model", "seed", "group", "eps", "n", "accuracy", "ci_low", "ci_high"])


def uncertainty_by_frequency(records: Sequence[ScoreRecord], grid: Sequence[Fraction]) -> pd.DataFrame:
    """``accuracy`` and ``median`` are clean. The shares are of all the group's samples."""
    rows = []
    for found in records:
        for group, own in _groups(found.labels, found.log_probs.shape[1]).items():
            for (column, score), (level, eps) in product(enumerate(found.names), enumerate(grid)):
                ranking, hidden = (values[own, level, column] for values in (found.ranking, found.hidden))
                right, rejected, slipped = found.right[own], math.nan, math.nan
                if found.thresholds:
                    limit = found.thresholds.scores[column]
                    rejected, slipped = (
                        (right & ~metrics.accepted(ranking, limit)).mean(),
                        metrics.accepted(hidden, limit).mean(),
                    )
                rows.append(
                    {"model": found.model, "seed": found.seed, "group": group, "score": score, "eps": float(eps)}
                    | {"n": len(right), "accuracy": right.mean(), "median": np.median(found.scores[own, column])}
                    | {"error_auroc": metrics.auroc(ranking[right], ranking[~right]).value}
                    | {"right_rejected": rejected, "wrong_accepted": slipped, "headline": found.headline}
                )
    return pd.DataFrame(rows)


def accuracy_table(rows: pd.DataFrame) -> Table:
    table, caption = (
        by_eps(rows, ["model", "group"], "accuracy"),
        "Worst-case accuracy in %, by the classes' frequency.",
    )
    return Table("long_tail", caption, ["Model", "Classes", *map(eps_title, table.columns)], cells(table), 2)


def uncertainty_table(rows: pd.DataFrame) -> Table:
    rows, keys = rows[(rows["eps"] == 0) & (rows["score"] == rows["headline"])], ["model", "score", "group"]
    columns = {title: over_seeds(rows, keys, name) for name, title in _SHOWN.items()}
    table = pd.DataFrame(columns | {"Median score": over_seeds(rows, keys, "median", 1, 3)}).fillna("")
    caption = "Clean test samples in %, by the classes' frequency."
    return Table("long_tail_uncertainty", caption, ["Model", "Score", "Classes", *table], cells(table), 3)
