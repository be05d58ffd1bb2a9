"""The tables of the uncertainty stage. Their columns and metrics' names are a contract: add, but never rename."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from rsbench.config.settings import Settings
from rsbench.report.long_tail import uncertainty_by_frequency
from rsbench.report.statistics import is_collapsed
from rsbench.report.uncertainty_text import Uncertainty, notes_on
from rsbench.uq import goals, metrics
from rsbench.uq.metrics import Estimate
from rsbench.uq.penalty import Diagnosis, diagnose
from rsbench.uq.record import SAMPLE_COLUMNS, Cost, ScoreRecord

_OOD = ["model", "seed", "ood", "score", "eps", "auroc", "aupr_in", "aupr_out", "fpr95", "ci_low", "ci_high"]
_CALIBRATION = ["model", "seed", "eps", "metric", "value", "ci_low", "ci_high", "note"]
Row = tuple[int, str, Estimate, str]
"""(place in the grid, metric, its value, a note)."""


def score_tables(records: Sequence[ScoreRecord], eps: Sequence[Fraction]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """(ood.csv, calibration.csv)."""
    grid = [*map(float, eps)]
    ood = pd.DataFrame(
        [row for found in records for row in _detection(found, grid)], columns=[*_OOD, "n_in", "n_out", "oscr"]
    )
    rows = [
        (found.model, found.seed, grid[level], metric, *estimate, note)
        for found in records
        for level, metric, estimate, note in (*_clean(found), *_rejection(found), *_conformal(found, len(grid)))
    ]
    calibration = pd.DataFrame(rows, columns=_CALIBRATION).sort_values(_CALIBRATION[:4], ignore_index=True)
    return ood.sort_values(_OOD[:5], ignore_index=True), calibration


def tabulate_uncertainty(
    dataset: str, settings: Settings, eps: Sequence[Fraction], records: Sequence[ScoreRecord], notes: Sequence[str]
) -> Uncertainty:
    ood, calibration = score_tables(records, eps)
    chosen = {found.model: found.headline for found in records}
    ood, calibration = (table.assign(headline=table["model"].map(chosen)) for table in (ood, calibration))
    evidential = [found for found in records if found.is_evidential and "vacuity" in found.names]
    evidence = [(found.model, found.seed, *_diagnosis(found, ood, settings)) for found in evidential]
    cost = [
        (found.model, found.seed, aim, *vars(spent).values()) for found in records for aim, spent in found.costs.items()
    ]
    return Uncertainty(
        ood,
        calibration,
        pd.DataFrame(sorted(evidence, key=lambda row: row[:2]), columns=["model", "seed", *Diagnosis._fields]),
        pd.DataFrame(sorted(cost), columns=["model", "seed", "aim", *vars(Cost())]).round(4),
        (*notes, *notes_on(records, settings.coverage)),
        dataset,
        settings.norm,
        len(records[0].labels),
        tuple((found.model, found.seed, is_collapsed(found.predictions, found.labels)) for found in records),
        pd.DataFrame([row for found in records for row in found.corruptions]),
        pd.concat([table for found in records for table in _of_each_sample(found, eps)], ignore_index=True),
        uncertainty_by_frequency(records, eps) if settings.imbalance else pd.DataFrame(),
    )


def _of_each_sample(found: ScoreRecord, grid: Sequence[Fraction]) -> Iterator[pd.DataFrame]:
    """A column for each score. Each is at the point that is worst for that very score."""
    ranked = np.where(found.right, goals.UNDERCONFIDENT.name, goals.OVERCONFIDENT.name)
    parts = [("", ranked, found.ranking), ("", goals.WRONG_AND_ACCEPTED.name, found.hidden)]
    for name, aim, values in [*parts, *((name, goals.FAMILIAR.name, one) for name, one in found.ood.items())]:
        index, predictions = found.samples[name]
        labels = pd.array([None] * len(index) if name else found.labels, "Int64")
        for level, eps in enumerate(grid):
            if eps or values is not found.hidden:
                about = found.model, found.seed, name or "test", index, labels, predictions, float(eps)
                columns = zip(SAMPLE_COLUMNS, (*about, aim if eps else "clean"), strict=True)
                yield pd.DataFrame(dict(columns) | dict(zip(found.names, values[:, level].T, strict=True)))


def _detection(found: ScoreRecord, grid: Sequence[float]) -> Iterator[tuple[Any, ...]]:
    for name, attacked in found.ood.items():
        for column, score in enumerate(found.names):
            inside, lowest = found.scores[:, column], np.ones(2)
            for eps, outside in zip(grid, attacked[:, :, column].T, strict=True):
                area = metrics.auroc(inside, outside)
                # Ties among OoD inputs raise an average precision, but the attacker could keep its earlier points.
                lowest = np.minimum(lowest, metrics.precisions(inside, outside))
                measured = area.value, *lowest.tolist(), metrics.fpr95(inside, outside), area.low, area.high
                oscr = metrics.oscr(inside, found.right, outside)
                yield found.model, found.seed, name, score, eps, *measured, len(inside), len(outside), oscr


def _clean(found: ScoreRecord) -> Iterator[Row]:
    yield 0, "accuracy", metrics.share(found.right), ""
    for name, value in metrics.calibration(found.probs, found.labels, found.right).items():
        yield 0, name, Estimate(value), ""


def _rejection(found: ScoreRecord) -> Iterator[Row]:
    right, skipped = found.right, Estimate(math.nan)
    one_kind = "every answer is right" if right.all() else "" if right.any() else "no answer is right"
    for column, score in enumerate(found.names):
        limit = found.thresholds.scores[column] if found.thresholds else None
        yield 0, f"threshold:{score}", skipped if limit is None else Estimate(limit), _unless_thresholds(found)
        for level in range(found.ranking.shape[1]):
            ranking, hidden = found.ranking[:, level, column], found.hidden[:, level, column]
            yield level, f"error_auroc:{score}", metrics.auroc(ranking[right], ranking[~right]), one_kind
            yield level, f"aurc:{score}", Estimate(float(metrics.risk_curve(ranking, ~right).mean())), ""
            rejected = skipped if limit is None else metrics.share(~metrics.accepted(ranking[right], limit))
            slipped = skipped if limit is None else metrics.share(metrics.accepted(hidden, limit))
            yield level, f"right_rejected:{score}", rejected, _unless_thresholds(found)
            yield level, f"wrong_accepted:{score}", slipped, _unless_thresholds(found)
            if level:
                note = f"{np.isfinite(hidden[right]).sum()} of {right.sum()} flipped; the rest count as caught"
                yield level, f"attack_auroc:{score}", metrics.auroc(found.scores[:, column], hidden[right]), note


def _conformal(found: ScoreRecord, levels: int) -> Iterator[Row]:
    for column, kind in enumerate(found.kinds):
        if found.thresholds is None:
            yield from (
                (level, f"coverage:{kind}", Estimate(math.nan), _unless_thresholds(found)) for level in range(levels)
            )
            yield 0, f"set_size:{kind}", Estimate(math.nan), _unless_thresholds(found)
            continue
        limit = found.thresholds.nonconformity[column]
        note = "" if limit < math.inf else "too few validation samples, so every set holds every class"
        yield 0, f"set_size:{kind}", Estimate(float((found.nonconformity[:, column] <= limit).sum(1).mean())), note
        for level in range(levels):
            yield level, f"coverage:{kind}", metrics.share(found.uncovered[:, level, column] <= limit), note


def _unless_thresholds(found: ScoreRecord) -> str:
    return "" if found.thresholds else "skipped: no validation split"


def _diagnosis(found: ScoreRecord, ood: pd.DataFrame, settings: Settings) -> Diagnosis:
    own = (ood["model"] == found.model) & (ood["seed"] == found.seed) & (ood["score"] == "vacuity") & (ood["eps"] == 0)
    vacuity = found.scores[:, found.names.index("vacuity")]
    areas = ood.loc[own, "auroc"].tolist()
    return diagnose(vacuity, found.right, areas, settings.tau, settings.accept, settings.joint_weights)
