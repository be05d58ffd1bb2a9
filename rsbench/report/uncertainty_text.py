"""The uncertainty stage for people: a summary of its tables, and sentences on what those would hide."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from rsbench.data.protocols import UNKNOWN
from rsbench.report.corruptions import corruption_tables
from rsbench.report.layout import printed
from rsbench.report.long_tail import uncertainty_table
from rsbench.report.statistics import is_collapsed
from rsbench.report.tables import NORM_NAMES, bullets, csv_bytes, eps_label
from rsbench.uq.metrics import auroc
from rsbench.uq.record import ScoreRecord
from rsbench.uq.scores import GENERIC, KNOWN, USUAL_HEADLINE

NO_VALIDATION = (
    "thresholds and conformal sets are skipped. They need a validation split that the model has not trained on: "
    "x_val and y_val, a val/ folder beside test/, or --validation."
)
_OF_VACUITY = {
    "sound": "warns of its errors",
    "suppressed": "is too high even for right answers",
    "ranking-failed": "does not warn of its errors",
    "inconclusive": "could not be judged",
}
_PROBE_WINS = 0.1
_DEVIATIONS = 3
_FEW_ERRORS = 20


@dataclass(frozen=True, repr=False)
class Uncertainty:
    """The CSV files as data frames. Printing it gives a summary and the notes."""

    ood: pd.DataFrame
    calibration: pd.DataFrame
    evidence: pd.DataFrame
    cost: pd.DataFrame
    notes: tuple[str, ...]
    dataset: str
    norm: str
    n: int
    collapsed: tuple[tuple[str, int, bool], ...] = ()
    """For each model and seed."""
    corruptions: pd.DataFrame = field(default_factory=pd.DataFrame)
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Each sample's, clean and attacked."""
    long_tail: pd.DataFrame = field(default_factory=pd.DataFrame)

    def files(self) -> dict[str, bytes]:
        tables = {"ood": self.ood, "calibration": self.calibration, "uncertainty/cost": self.cost}
        tables |= {name: table for name in ("evidence", "corruptions", "scores") if len(table := getattr(self, name))}
        tables |= {"uncertainty/long_tail": self.long_tail} if len(self.long_tail) else {}
        return {f"{name}.csv": csv_bytes(table) for name, table in tables.items()}

    def __repr__(self) -> str:
        return printout(self)


def notes_on(records: Sequence[ScoreRecord], coverage: float) -> list[str]:
    """A sentence that holds for several models is said once."""
    models: dict[str, dict[str, None]] = defaultdict(dict)
    for found in sorted(records, key=lambda found: found.model):
        for sentence in _sentences(found, coverage):
            models[sentence][found.model] = None
    notes = [f"{', '.join(names)}: {sentence}" for sentence, names in models.items()]
    return notes + (["OoD detection is skipped. Name samples from elsewhere with --ood."] if not records[0].ood else [])


def _sentences(found: ScoreRecord, coverage: float) -> Iterator[str]:
    if is_collapsed(found.predictions, found.labels):
        yield "collapsed: no better than chance or one constant answer, so its uncertainty says little."
    for why in dict.fromkeys(found.skipped.values()):
        yield f"no {' or '.join(name for name in found.skipped if found.skipped[name] == why)}, since {why}."
    if nans := int(np.isinf(found.scores).any(1).sum()):
        yield f"a score is NaN or infinite for {nans} test samples, which count as not sure at all."
    for name, values in zip(found.names, found.scores.T, strict=True):
        if name not in KNOWN and auroc(values[found.right], values[~found.right]).high < 0.5:
            yield f"{name} is lower on wrong answers than on right ones. Check its sign: higher must mean less sure."
    if (~found.right).sum() < _FEW_ERRORS:
        yield f"error detection rests on fewer than {_FEW_ERRORS} wrong answers; see its intervals in calibration.csv."
    probed, wins = (sum(getattr(spent, name) for spent in found.costs.values()) for name in ("probed", "probe_wins"))
    if wins > _PROBE_WINS * probed:
        yield (
            f"random search beat the gradients in {wins} of {probed} trials, so its scores are masked, and the truth "
            "under attack may be worse. A higher --effort searches longer."
        )
    if found.thresholds is None:
        yield NO_VALIDATION
        return
    deviation = math.sqrt(coverage * (1 - coverage) * (1 / len(found.labels) + 1 / found.thresholds.samples))
    covered = (found.uncovered[:, 0] <= found.thresholds.nonconformity).mean(0).min()
    if covered < coverage - _DEVIATIONS * deviation:
        yield (
            f"conformal sets cover {covered:.1%} of the clean test samples, not {coverage:.1%}. The validation samples "
            "are easier than those, or the model has trained on them."
        )


def printout(result: Uncertainty) -> str:
    table = result.calibration
    table = table.join(table["metric"].str.partition(":").set_axis(["kind", "colon", "score"], axis=1))
    seeds, by_eps = table["seed"].nunique(), f"by {NORM_NAMES[result.norm]} ε"
    title = f"Uncertainty on {result.n} test samples of {result.dataset}" + (
        f" (mean of {seeds} seeds)" if seeds > 1 else ""
    )
    clean = table[(table["eps"] == 0) & table["score"].isin(["", "probability"])]
    columns = ["accuracy", "ece", "nll", "brier", "coverage", "set_size"]
    means = _means(clean, ["model"], "kind", "value").reindex(columns=columns)
    for name in ("accuracy", "coverage"):
        means[name] = (100 * means[name]).map("{:.1f}".format, na_action="ignore")
    parts = [_shown(f"{title}; accuracy and coverage in %", means, "{:.3f}")]
    attacked = table["eps"].max() > 0
    for name, rows in result.ood.groupby("ood"):
        every = _means(rows[rows["eps"] == 0], ["score"], "model", "auroc")
        parts.append(_shown(f"OoD AUROC in % against {name}, clean", 100 * every.reindex(_ordered(every.index))))
        if name == UNKNOWN:
            oscr = _means(headline(rows), ["model", "score"], "eps", "oscr")
            parts.append(_shown(f"OSCR in %, which also asks for a right answer, {by_eps}", 100 * oscr))
        if attacked:
            parts.append(
                _shown(
                    f"OoD AUROC in % against {name} under attack, {by_eps}",
                    100 * _means(headline(rows), ["model", "score"], "eps", "auroc"),
                )
            )
    errors = _means(headline(table[table["kind"] == "error_auroc"]), ["model", "score"], "eps", "value")
    parts.append(
        _shown(f"AUROC in % for telling wrong answers from right, with no answer changed, {by_eps}", 100 * errors)
    )
    slipped = _means(headline(table[table["kind"] == "wrong_accepted"]), ["model", "score"], "eps", "value")
    parts.append(_shown(f"Test samples that are wrong and accepted, in %, {by_eps}", 100 * slipped))
    if attacked:
        covered = _means(table[table["kind"] == "coverage"], ["model", "score"], "eps", "value")
        parts.append(_shown(f"Conformal coverage in %, {by_eps}", 100 * covered))
    for made in corruption_tables(result.corruptions)[:1] if len(result.corruptions) else ():
        parts.append(printed(made))
    if len(result.long_tail):
        parts.append(printed(uncertainty_table(result.long_tail)))
    verdicts = [evidence_sentence(f"{row.model} (seed {row.seed})", row) for row in result.evidence.itertuples()]
    chosen = ["Tables by ε show one score, fixed beforehand by --headline-score. The CSV files have them all."]
    return "\n\n".join([*filter(None, parts), "\n".join(bullets([*chosen, *verdicts, *result.notes]))])


def evidence_sentence(name: str, row: Any) -> str:
    return (
        f"On clean samples, the vacuity of {name}, which is its lack of evidence, {_OF_VACUITY[row.verdict]}. "
        f"{row.explanation}"
    )


def _ordered(scores: pd.Index) -> list[str]:
    return [name for name in dict.fromkeys([*GENERIC, *KNOWN, *scores]) if name in scores]


def _means(rows: pd.DataFrame, index: list[str], columns: str, values: str) -> pd.DataFrame:
    return rows.pivot_table(values, index, columns)


def headline(rows: pd.DataFrame) -> pd.DataFrame:
    """Each model's rows of the score that was fixed beforehand. A table that names none shows entropy, or its first."""
    first = rows["score"].where(rows["score"] != USUAL_HEADLINE, "").groupby(rows["model"]).transform("min")
    usual = first.replace("", USUAL_HEADLINE)
    return rows[rows["score"] == (rows["headline"].fillna(usual) if "headline" in rows else usual)]


def _shown(title: str, table: pd.DataFrame, number: str = "{:.1f}") -> str:
    table = table.dropna(axis=1, how="all")
    if table.empty:
        return ""
    table = table.rename(columns=lambda name: name if isinstance(name, str) else eps_label(name))
    table = table.rename_axis(index=[None] * table.index.nlevels, columns=None)
    return f"{title}\n{table.to_string(float_format=number.format, na_rep='')}"
