"""The report's sections on accuracy: verdicts, curves, the comparison and proofs."""

from collections.abc import Iterator

import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.core.intervals import wilson
from rsbench.report import figures
from rsbench.report.audit import TO_TRAIN, verdict_sentence
from rsbench.report.certified import brackets
from rsbench.report.layout import (
    Callout,
    Cell,
    Picture,
    Section,
    Table,
    bracket_column,
    by_eps,
    cells,
    display_name,
    eps_title,
)
from rsbench.report.long_tail import accuracy_table
from rsbench.report.paper.data import ReportData
from rsbench.report.paper.pairs import LEVEL
from rsbench.report.results import outcome_shares
from rsbench.report.tables import NORM_NAMES, attack_order, eps_label
from rsbench.report.targeted import SUCCESS_RATES, success_rates
from rsbench.threats import NORMS
from rsbench.threats.base import Ball

_CURVES = {
    "accuracy": "Accuracy against ε, in the worst case and under the usual attack. A gap between them is robustness "
    "that the usual attack would claim falsely.",
    "attacks": "The same with every attack.",
}
_SEVERITY = ("masked", "weak-attack", "inconclusive", "no-evidence")


def verdicts(data: ReportData) -> Iterator[Section]:
    table = data.table("verdicts")
    if table.empty:
        if data.stage("attack") and issubclass(NORMS[data.sources[0].norm], Ball):
            yield Section("Verdicts", ["No model was audited for gradient masking. 'rsbench audit' does that."])
        return
    findings, rows = [], []
    table = table.assign(severity=table["verdict"].map(_SEVERITY.index)).sort_values(["severity", "model", "seed"])
    for row in table.itertuples():
        advice, _, command = (part.strip() for part in str(row.remedy).partition(TO_TRAIN))
        lines = [verdict_sentence(row)]
        if row.verdict != "no-evidence":
            lines += [row.explanation, advice]
        name, shown = row.model + (f", seed {row.seed}" if table["seed"].nunique() > 1 else ""), ["", "", ""]
        findings.append(Callout(name, row.verdict, lines, command))
        if pd.notna(row.reported_accuracy):
            low, high = wilson(round(row.corrected_accuracy * row.n), row.n)
            shown = [
                f"{100 * row.reported_accuracy:.1f}",
                f"{100 * row.corrected_accuracy:.1f}",
                f"{100 * low:.1f} to {100 * high:.1f}",
            ]
        cause = row.cause if isinstance(row.cause, str) else ""
        rows.append([*map(Cell, (name, row.verdict, cause, eps_label(row.eps), *shown))])
    header = ["Model", "Verdict", "Cause", "ε", "PGD", "Corrected", "95% interval"]
    norm = NORM_NAMES[table["norm"].iloc[0]]
    caption = f"The audit on {table['n'].max()} samples, at the {norm} ε where PGD is most wrong. Accuracies are in %."
    intro = (
        "Can the accuracy that PGD reports be believed? Each verdict is about that figure, and is no grade of the "
        "model: a model with an honest 0% passes. Gradients are called masked if they are zero or misleading, so that "
        "PGD fails on a model that is not robust."
    )
    yield Section(
        "Verdicts",
        [intro],
        findings,
        [Table("audit", caption, header, rows, 3, folded=True)],
        notes=data.notes("audit"),
    )


def curves(data: ReportData) -> Iterator[Section]:
    accuracy, pictures = data.table("accuracy"), list[Picture]()
    if not accuracy.empty:
        drawn = {f"figures/{name}": content for name, content in data.sources[0].figures.items()}
        if len(data.sources) > 1 or any(shown != display_name(name) for name, shown in data.names.items()):
            drawn = figures.accuracy_curves(accuracy, data.table("clean"))
        for name, caption in _CURVES.items():
            if f"figures/{name}.png" in drawn:
                content = drawn[f"figures/{name}.png"], drawn[f"figures/{name}.pdf"]
                pictures.append(Picture(name, caption, *content, folded=bool(pictures)))
    audits = data.pictures({"audit": "What the audit saw: both accuracies, the gradients, and the loss on a path."})
    if pictures := pictures + [picture._replace(folded=bool(pictures)) for picture in audits]:
        words = "pgd follows the cross-entropy, and pgd-own the loss that the model was trained with."
        has_own = len(accuracy) and (accuracy["attack"] == "pgd-own").any()
        yield Section("Curves", [words] if has_own else [], pictures=pictures)


def comparison(data: ReportData, pairs: pd.DataFrame) -> Iterator[Section]:
    accuracy, clean = data.table("accuracy"), data.table("clean")
    if accuracy.empty:
        return
    worst = by_eps(accuracy[accuracy["attack"] == WORST_CASE], ["model"], "accuracy")
    number = {model: place for place, model in enumerate(worst.index, 1)}
    notes, has_others, rows = clean.groupby("model")["note"].max(), pairs["model"].isin(number).any(), []
    for model, values in worst.iterrows():
        rows.append([Cell(f"{number[model]}. {model}" + (f" ({notes[model]})" if notes[model] else ""))])
        for eps, text in values.items():
            own = pairs[pairs["eps"] == eps]
            beaten = sorted(own.loc[(own["model"] == model) & own["better"], "other"].map(number))
            is_best = bool(has_others and beaten and len(beaten) == (notes == "").sum() - 1)
            rows[-1].append(Cell(text, ",".join(map(str, beaten)), is_best))
    first, titles = accuracy.iloc[0], [eps_title(eps) for eps in worst.columns]
    setting = f"in % on {first['n']} test samples of {first['dataset']}, by {NORM_NAMES[first['norm']]} ε."
    setting += " Mean ± standard deviation over seeds." if accuracy["seed"].nunique() > 1 else ""
    caption = f"Worst-case accuracy {setting}"
    if len(pairs):
        caption += (
            f" Superscripts number the models that it beats in a paired test (p < {LEVEL}, Holm-adjusted over "
            f"{len(pairs)} comparisons); bold beats all."
        )
        caption += f" Only {data.called(data.baseline)} is tested against the others." if data.baseline else ""
    if pairs["p_seeds"].isna().any():
        caption += " Where a model was trained once, a mark holds for these weights, not for the method."
    proved = bracket_column(accuracy)
    rows = [
        [*row, *(Cell(texts[model]) for texts in proved.values())] for model, row in zip(worst.index, rows, strict=True)
    ]
    caption += " The last column runs from what is proved to what no attack broke." if proved else ""
    every = by_eps(accuracy, ["model", "attack"], "accuracy")
    ordered = sorted(every.index, key=lambda pair: (pair[0], attack_order(pair[1])))
    listed = [[Cell(text, bold=pair[1] == WORST_CASE) for text in (*pair, *every.loc[pair])] for pair in ordered]
    tables = [
        Table("worst_case", caption, ["Model", *titles, *proved], rows),
        Table("attacks", f"Accuracy under each attack, {setting}", ["Model", "Attack", *titles], listed, 2, True),
    ]
    if len(rejection := data.table("rejection")):
        shares, words = outcome_shares(rejection), f"What becomes of the samples of a model that may abstain, {setting}"
        tables.append(Table("abstention", words, ["Model", "Outcome", *titles], cells(shares), 2))
    if len(targeted := data.table("targeted")):
        tables.append(
            Table("targeted", f"{SUCCESS_RATES}.", ["Model", "Attack", *titles], cells(success_rates(targeted)), 2)
        )
    if len(tail := data.table("long_tail")):
        tables.append(accuracy_table(tail))
    unfair = pairs[pairs["note"] != ""].drop_duplicates(["model", "other"])
    spared = [f"{row.model} is not ranked above {row.other}: {row.note}." for row in unfair.itertuples()]
    words = "A paired test compares two models sample by sample, and says whether their difference could be chance."
    yield Section("Comparison", [words] if len(pairs) else [], tables=tables, notes=[*spared, *data.notes("attack")])


def certified(data: ReportData) -> Iterator[Section]:
    if len(counts := data.table("certified")):
        caption, table = brackets(counts)
        pictures = data.pictures({"certified": "The true robust accuracy of these samples lies within each band."})
        tables = [Table("certified", caption, ["Model", *table], cells(table))]
        words = "A proof shows that no change within ε makes the model wrong, so it bounds robust accuracy from below."
        yield Section("Proofs", [words], tables=tables, pictures=pictures, notes=data.notes("certify"))
