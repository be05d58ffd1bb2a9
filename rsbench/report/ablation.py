"""One table for a grid of runs: each measure's mean and deviation over the splits and seeds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.budgeting.choice import Budget
from rsbench.report.audit import Audit
from rsbench.report.results import Results
from rsbench.report.tables import CLEAN_FIGURES, COLLAPSED, as_text, csv_bytes, eps_label, with_spread
from rsbench.report.uncertainty_text import Uncertainty

_KEYS = ["model", "seed", "metric", "eps"]
_EVIDENCE = ["error_auroc", "right_rejected", "ood_auroc", "joint_score"]
_HEADLINES = (
    *CLEAN_FIGURES,
    *(f"accuracy:{WORST_CASE}", "(reported|corrected|certified|unbroken)_accuracy"),
    *("ood_auroc:.*:entropy", "error_auroc:entropy", "evidence:right_rejected"),
)
_ALARMS = (COLLAPSED, "masked", "weak-attack", "inconclusive")
_WIDTH = 120


@dataclass(frozen=True, repr=False)
class Study:
    """``table`` is ``ablation.csv``, and ``runs`` has each split and seed. Printing it gives the main measures."""

    table: pd.DataFrame
    runs: pd.DataFrame
    axes: tuple[str, ...]
    """The columns that name the settings."""
    ok: bool = True
    """Of an audit: whether every verdict is ``no-evidence``."""

    def files(self) -> dict[str, bytes]:
        tables = {"ablation.csv": self.table, "ablation_runs.csv": self.runs}
        return {
            name: csv_bytes(table.assign(**{axis: table[axis].map(as_text) for axis in self.axes}))
            for name, table in tables.items()
        }

    @property
    def headlines(self) -> pd.DataFrame:
        """The main rows of ``table``, with a ``title`` for each metric and ε. Of uncertainty, only the clean ones."""
        metric, attacked = self.table["metric"], self.table["eps"] > 0
        of_attacks = metric.str.contains("^accuracy:|_accuracy$")
        rows = pd.concat(self.table[metric.str.fullmatch(wanted) & (attacked == of_attacks)] for wanted in _HEADLINES)
        at = rows["eps"].map(lambda eps: f" ε={eps_label(eps)}" if eps else "").astype(str)
        return rows.assign(title=rows["metric"].str.removeprefix("accuracy:") + at)

    def __repr__(self) -> str:
        rows = self.headlines
        if rows.empty:
            return self.table.to_string(index=False, na_rep="")
        cells = rows.assign(cell=[*map(with_spread, 100 * rows["mean"], 100 * rows["std"])]).sort_index()
        table = cells.pivot_table("cell", [*self.axes, "model"], "title", "first", sort=False)
        table = table[rows["title"].unique()].rename_axis(columns=None)
        over = f"; mean ± standard deviation of {rows['runs'].max()} runs" if rows["runs"].max() > 1 else ""
        over = over.replace(" of ", " of up to ") if rows["runs"].nunique() > 1 else over
        alarms = [
            f"- {', '.join(row[key] for key in (*self.axes, 'model'))}: {row['metric']} in "
            f"{round(row['mean'] * row['runs'])} of {row['runs']} runs."
            for row in self.table[self.table["metric"].isin(_ALARMS) & (self.table["mean"] > 0)].to_dict("records")
        ]
        parts = [f"In %{over}. ablation.csv has every measure.", table.to_string(na_rep="", line_width=_WIDTH)]
        return "\n\n".join(filter(None, [*parts, "\n".join(alarms)]))


def _melted(table: pd.DataFrame, metrics: Sequence[str], prefix: str = "") -> pd.DataFrame:
    rows = table.assign(eps=table.get("eps", 0.0)).melt(["model", "seed", "eps"], metrics, "metric")
    return rows.assign(metric=prefix + rows["metric"])


def _parts(result: Any, attacks: Sequence[str]) -> Iterator[pd.DataFrame]:
    if isinstance(result, Budget):
        yield pd.DataFrame([{"model": "", "seed": 0, "metric": "sets", "eps": 0.0, "value": len(result.sets)}])
    elif isinstance(result, pd.DataFrame):
        yield _melted(result, [*result.filter(CLEAN_FIGURES)])
        if "note" in result:  # masks and several labels have no check for a collapse
            yield _melted(result.assign(collapsed=result["note"] == COLLAPSED), [COLLAPSED])
    elif isinstance(result, Results):
        own = result.accuracy[result.accuracy["attack"].isin(attacks)]
        yield own.assign(metric="accuracy:" + own["attack"], value=own["accuracy"])
        # The ledger also holds what other runs of the grid found, which would hide the effect of an attack's settings.
        samples = result.samples[result.samples["attack"].isin(attacks)].fillna({"broken_at": math.inf})
        broken_at = samples.groupby(["model", "seed", "index"])["broken_at"].min()
        for eps in own["eps"].unique():
            unbroken = (broken_at > eps).groupby(["model", "seed"]).mean().reset_index(name="value")
            yield unbroken.assign(metric=f"accuracy:{WORST_CASE}", eps=eps)
        for part in (result.clean, result.audit, result.uncertainty):
            yield from _parts(part, attacks)
    elif isinstance(result, Audit):
        verdicts = result.verdicts.assign(**{word: result.verdicts["verdict"] == word for word in _ALARMS[1:]})
        yield _melted(verdicts, ["reported_accuracy", "corrected_accuracy", *_ALARMS[1:]])
    elif isinstance(result, Uncertainty):
        ood = result.ood
        yield ood.assign(metric=[f"ood_auroc:{row.ood}:{row.score}" for row in ood.itertuples()], value=ood["auroc"])
        yield result.calibration
        yield pd.DataFrame(result.collapsed, columns=["model", "seed", "value"]).assign(metric=COLLAPSED, eps=0.0)
        yield _melted(result.evidence, _EVIDENCE, "evidence:")
    elif result is not None:
        yield result.measures()


def measures_of(result: Any, attacks: Sequence[str]) -> pd.DataFrame:
    """What a stage gave, as rows of (model, seed, metric, eps, value)."""
    rows = pd.concat(part[[*_KEYS, "value"]] for part in _parts(result, attacks) if len(part))
    return rows.drop_duplicates(_KEYS).astype({"value": float}).sort_values(_KEYS)


def tabulate_study(labels: pd.DataFrame, measures: Sequence[pd.DataFrame], repeat: str) -> Study:
    """``labels`` has a row for each run. An axis that shares its name with a column of ours gets ``_setting``."""
    labels = labels.rename(columns=lambda axis: f"{axis}_setting" if axis in (*_KEYS, "mean", "std") else axis)
    each = [rows.assign(**label) for rows, label in zip(measures, labels.to_dict("records"), strict=True)]
    runs = pd.concat(each, ignore_index=True)[[*labels, *_KEYS, "value"]]
    axes = [axis for axis in labels if axis != repeat]
    groups = runs.groupby([*axes, "model", "metric", "eps"], sort=False)["value"]
    table = groups.agg(runs="count", mean="mean", std="std").round(10).reset_index()
    return Study(table[table["runs"] > 0].reset_index(drop=True), runs, tuple(axes))
