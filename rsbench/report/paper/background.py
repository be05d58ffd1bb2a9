"""The report's sections on focal sets, uncertainty, cost and provenance."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from rsbench.data.protocols import UNKNOWN
from rsbench.report.corruptions import corruption_tables
from rsbench.report.layout import Cell, Section, Table, by_eps, cells, eps_title, over_seeds
from rsbench.report.long_tail import uncertainty_table
from rsbench.report.paper.data import ReportData
from rsbench.report.uncertainty_text import evidence_sentence, headline

_LISTED_SETS = 30
_CALIBRATION = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "nll": "NLL",
    "brier": "Brier",
    "coverage:probability": "Coverage",
    "set_size:probability": "Set size",
}
_ON_UNCERTAINTY = (
    "An uncertainty score is a number that is high when the model is unsure, such as the entropy of its probabilities. "
    "An answer is accepted if its score is below a threshold, which is set on validation samples.",
    "ECE is the mean gap between a model's confidence and its accuracy. NLL and Brier are two errors of its "
    "probabilities. For all three, lower is better. A conformal set is a list of classes that should hold the true "
    "one; coverage is how often it does.",
)
_BY_EPS = {
    "errors": ("error_auroc", "AUROC in % for telling wrong answers from right, when the attacker changes no answer"),
    "rejection": ("wrong_accepted", "Test samples that are wrong and accepted, in %, when the attacker aims at that"),
}
_FIGURES = {
    "uncertainty_ood_by_eps": "OoD detection under attack.",
    "uncertainty_reliability": "Reliability on clean samples.",
    "uncertainty_risk_coverage": "The error rate among the samples that each model is surest of.",
    "corruptions": "Common corruptions.",
}


def focal_sets(data: ReportData) -> Iterator[Section]:
    tables = []
    for place, source in enumerate(data.sources, 1):
        if sets := (source.focal_sets or {}).get("sets"):
            rows = [
                [Cell(", ".join(one["names"])), Cell(f"{one['overlap']:.3f}"), Cell(f"{one['confusion']:.2e}")]
                for one in sets[:_LISTED_SETS]
            ]
            caption = f"{data.whose(source.name)}The best {len(rows)} of {len(sets)} compound sets."
            tables.append(Table(f"focal_sets_{place}", caption, ["Classes", "Overlap", "Confusion"], rows, 1, True))
    if tables:
        words = (
            "A random-set model puts belief on sets of classes, such as cat or dog, which are called focal sets. "
            "They are chosen by how far their classes overlap in a network's features, and how often it confuses them."
        )
        yield Section("Focal sets", [words], tables=tables, pictures=data.pictures({"focal_sets": "The chosen sets."}))


def uncertainty(data: ReportData) -> Iterator[Section]:
    calibration, ood = data.table("calibration"), data.table("ood")
    if calibration.empty:
        return
    clean = over_seeds(calibration[calibration["eps"] == 0], ["model", "metric"], "value", 1, 3).unstack("metric")
    clean = clean[[name for name in _CALIBRATION if name in clean]].fillna("")
    header = ["Model", *clean.columns.map(_CALIBRATION)]
    tables = [Table("calibration", "Calibration and conformal sets on clean samples.", header, cells(clean))]
    tables += [_detection(headline(ood[ood["eps"] == 0]))] if len(ood) else []
    for place, (name, rows) in enumerate(ood.groupby("ood") if len(ood) else (), 1):
        words = f"AUROC in % for telling {rows['n_out'].iloc[0]} samples of {name} from {rows['n_in'].iloc[0]} test "
        words += "samples, when the former are pushed towards confidence"
        tables += _by_score(f"ood_{place}", words, rows, "auroc")
        if name == UNKNOWN:
            words = "OSCR in %: as the AUROC, but a known sample counts only if its answer is right"
            tables += _by_score("oscr", words, rows, "oscr")
    for name, (metric, words) in _BY_EPS.items():
        if len(rows := calibration[calibration["metric"].str.startswith(f"{metric}:")].dropna(subset="value")):
            tables += _by_score(name, words, rows.assign(score=rows["metric"].str.partition(":")[2]), "value")
    tables += corruption_tables(corruptions) if len(corruptions := data.table("corruptions")) else []
    tables += [uncertainty_table(tail)] if len(tail := data.table("uncertainty/long_tail")) else []
    evidence = [evidence_sentence(row.model, row) for row in data.table("evidence").itertuples()]
    notes = [*evidence, *data.notes("uncertainty")]
    yield Section("Uncertainty", _ON_UNCERTAINTY, tables=tables, pictures=data.pictures(_FIGURES), notes=notes)


def _detection(clean: pd.DataFrame) -> Table:
    columns = {
        f"{name}: {title}": over_seeds(rows, ["model", "score"], metric)
        for name, rows in clean.groupby("ood")
        for metric, title in (("auroc", "AUROC"), ("fpr95", "FPR95"))
    }
    caption = (
        "OoD detection on clean samples, in %. FPR95 is the share of OoD samples accepted with 95% of the test samples."
    )
    return Table("ood", caption, ["Model", "Score", *columns], cells(pd.DataFrame(columns).fillna("")), 2)


def _by_score(name: str, words: str, rows: pd.DataFrame, values: str) -> list[Table]:
    table = by_eps(rows, ["model", "score"], values)
    header, usual = (
        ["Model", "Score", *map(eps_title, table.columns)],
        by_eps(headline(rows), ["model", "score"], values),
    )
    every = Table(f"{name}_scores", f"{words}: every score.", header, cells(table), 2, folded=True)
    return [Table(name, f"{words}.", header, cells(usual), 2), every]


def cost(data: ReportData) -> Iterator[Section]:
    parts = {"Attacks": "cost", "Audit": "audit/cost", "Uncertainty": "uncertainty/cost"}
    rows = []
    for stage, name in parts.items():
        for model, own in table.groupby("model") if len(table := data.table(name)) else ():
            forwards, backwards, seconds = own[["forwards", "backwards", "seconds"]].sum()
            rows.append([*map(Cell, (stage, model, f"{forwards:,.0f}", f"{backwards:,.0f}", f"{seconds:,.1f}"))])
    if rows:
        caption = "Passes of one sample through the model, and seconds. The audit counts the attacks that it shares."
        yield Section(
            "Cost", tables=[Table("cost", caption, ["Stage", "Model", "Forward", "Backward", "Seconds"], rows, 2)]
        )


def provenance(data: ReportData) -> Iterator[Section]:
    tables = []
    for place, source in enumerate(data.sources, 1):
        last, facts = list(source.stages.values())[-1], {}
        for name, stage in source.stages.items():
            device = stage["device"]
            facts[f"{name}: device"] = f"{device['name'] or device['type']}, {device['threads']} threads"
            facts |= {f"{name}: test data": stage["test"]} if stage.get("test") else {}
            facts |= {f"{one['name']}, seed {one['seed']}: weights": one["weights"] for one in stage.get("models", ())}
        facts["packages"] = ", ".join(f"{name} {version}" for name, version in last["packages"].items())
        facts |= {f"data: {name}": value for name, value in last["data"].items()}
        facts |= {f"--{name.replace('_', '-')}": value for name, value in last["settings"].items() if value}
        rows = [
            [Cell(name), Cell(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))]
            for name, value in _without_folders(facts).items()
        ]
        caption = f"{data.whose(source.name)}Devices, hashes and versions, and the settings of the last stage."
        tables.append(Table(f"provenance_{place}", caption, ["", ""], rows, 2, folded=True))
    words = "The competitors are re-implementations from their papers' formulas, not their authors' code or weights."
    yield Section("Provenance", [words], tables=tables)


def _without_folders(value: Any) -> Any:
    """Files go by their names alone, since a home folder would tell a blind reviewer who the author is."""
    if isinstance(value, dict):
        return {name: _without_folders(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_without_folders(part) for part in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
