"""The few sentences that a report opens with."""

from collections.abc import Iterator

import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.report.layout import Section
from rsbench.report.paper.data import ReportData
from rsbench.report.tables import eps_label
from rsbench.report.uncertainty_text import headline
from rsbench.threats import NORMS

_SOME = 0.1  # of accuracy: models are compared at the largest ε at which one keeps as much


def findings(data: ReportData) -> Iterator[Section]:
    allows = NORMS[data.sources[0].norm].allows
    sentences = [*_accuracy(data, allows), *_audit(data.table("verdicts")), *_detection(data.table("ood"))]
    if sentences:
        yield Section("Findings", sentences)


def _range(values: pd.Series) -> str:
    low, high = f"{values.min():.1%}", f"{values.max():.1%}"
    return low if low == high else f"{low[:-1]} to {high}"


def _accuracy(data: ReportData, allows: str) -> Iterator[str]:
    if (accuracy := data.table("accuracy")).empty:
        return
    clean, first = data.table("clean"), accuracy.iloc[0]
    shares = clean.groupby("model")["accuracy"].mean()
    who = f"The {len(shares)} models get" if len(shares) > 1 else f"{shares.index[0]} gets"
    yield f"{who} {_range(shares)} of {first['n']} test samples of {first['dataset']} right when nobody attacks."
    notes = clean.groupby("model")["note"].max()
    worst = accuracy[(accuracy["attack"] == WORST_CASE) & (accuracy["eps"] > 0)]
    if len(means := worst.pivot_table("accuracy", "model", "eps").drop(notes.index[notes != ""], errors="ignore")):
        eps = max([means.columns[0], *means.columns[means.max() >= _SOME]])
        best, others = means[eps].idxmax(), means[eps].sort_values().iloc[:-1]
        rest = f", and the {'others' if len(others) > 1 else 'other'} {_range(others)}" if len(others) else ""
        yield (
            f"When an attacker may {allows.format(f'ε = {eps_label(eps)}')}, {best} keeps at most "
            f"{means.at[best, eps]:.1%}{rest}."
        )
    if len(left_out := notes[notes != ""]):
        yield f"The figures of {', '.join(left_out.index)} say nothing of robustness ({', '.join(left_out.unique())})."


def _audit(verdicts: pd.DataFrame) -> Iterator[str]:
    if verdicts.empty:
        return
    usual, misled = "PGD, the usual gradient attack,", verdicts[verdicts["verdict"].isin(["masked", "weak-attack"])]
    if misled.empty:
        judged = "" if (verdicts["verdict"] == "no-evidence").all() else ", though not every model could be judged"
        yield f"The audit found no sign that {usual} overstates robustness here{judged}."
        return
    row = misled.iloc[(misled["reported_accuracy"] - misled["corrected_accuracy"]).argmax()]
    count = misled["model"].nunique()
    whose = f"{count} models, most of all {row['model']}" if count > 1 else row["model"]
    yield (
        f"{usual} overstates the robustness of {whose}: at ε = {eps_label(row['eps'])} it reports "
        f"{row['reported_accuracy']:.1%}, and the truth is at most {row['corrected_accuracy']:.1%}."
    )


def _detection(ood: pd.DataFrame) -> Iterator[str]:
    if ood.empty:
        return
    shown = headline(ood)
    means = shown.pivot_table("auroc", "model", "eps")
    top, scores = means.columns.max(), " or ".join(shown["score"].unique())
    attacked = f", and of {_range(means[top].dropna())} under attack at ε = {eps_label(top)}" if top else ""
    yield (
        f"The uncertainty score {scores} tells unfamiliar samples from the test samples with an AUROC of "
        f"{_range(means[0])}{attacked}; 100% is perfect, and 50% is guessing."
    )
