"""The report's sections on accuracy: verdicts, curves, the comparison and adversarial examples."""

import io
from collections.abc import Iterator

import pandas as pd
import torch
from PIL import Image

from rsbench.attacks.ledger import WORST_CASE
from rsbench.core.intervals import wilson
from rsbench.report import figures
from rsbench.report.audit import result_sentence
from rsbench.report.certified import brackets
from rsbench.report.layout import Callout, Cell, Picture, Section, Table, bracket_column, by_eps, cells, eps_title
from rsbench.report.long_tail import accuracy_table
from rsbench.report.paper.data import Example, ReportData
from rsbench.report.paper.pairs import LEVEL
from rsbench.report.results import outcome_shares
from rsbench.report.tables import NORM_NAMES, attack_order, eps_label
from rsbench.report.targeted import SUCCESS_RATES, success_rates

_SHOWN_SIDE = 96  # pixels
_SEVERITY = ("masked", "weak-attack", "inconclusive", "no-evidence")


def verdicts(data: ReportData) -> Iterator[Section]:
    table = data.table("verdicts")
    if table.empty:
        if data.stage("attack"):
            yield Section("Verdicts", ["No model was audited for gradient masking. 'rsbench audit' does that."])
        return
    findings, rows = [], []
    table = table.assign(severity=table["verdict"].map(_SEVERITY.index)).sort_values(["severity", "model", "seed"])
    for row in table.itertuples():
        lines = [*([result_sentence(row)] if pd.notna(row.reported_accuracy) else []), row.explanation, row.remedy]
        name, shown = row.model + (f", seed {row.seed}" if table["seed"].nunique() > 1 else ""), ["", "", ""]
        if row.verdict != "no-evidence":
            findings.append(Callout(name, row.verdict, lines))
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
    caption = f"The audit on {table['n'].max()} samples, at the ε where PGD is most wrong. Accuracies are in %."
    intro = (
        "Can the accuracy that PGD reports be believed? An attack bounds robust accuracy from above, and proves none."
    )
    yield Section("Verdicts", [intro], findings, [Table("audit", caption, header, rows, 3)], notes=data.notes("audit"))


def curves(data: ReportData) -> Iterator[Section]:
    accuracy, pictures = data.table("accuracy"), []
    if not accuracy.empty:
        drawn = {f"figures/{name}": content for name, content in data.sources[0].figures.items()}
        if len(data.sources) > 1:
            drawn = figures.accuracy_curves(accuracy, data.table("clean"))
        if "figures/accuracy.png" in drawn:
            caption = "Accuracy against ε. The worst case counts a sample as right only if no attack broke it."
            pictures.append(Picture("accuracy", caption, drawn["figures/accuracy.png"], drawn["figures/accuracy.pdf"]))
    audits = data.pictures({"audit": "What the audit saw: both accuracies, the gradients, and the loss on a path."})
    if pictures := pictures + [picture._replace(folded=bool(pictures)) for picture in audits]:
        yield Section("Curves", pictures=pictures)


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
    yield Section("Comparison", tables=tables, notes=[*spared, *data.notes("attack")])


def certified(data: ReportData) -> Iterator[Section]:
    if len(counts := data.table("certified")):
        caption, table = brackets(counts)
        pictures = data.pictures({"certified": "The true robust accuracy of these samples lies within each band."})
        tables = [Table("certified", caption, ["Model", *table], cells(table))]
        yield Section("Proofs", tables=tables, pictures=pictures, notes=data.notes("certify"))


def examples(data: ReportData) -> Iterator[Section]:
    found = [one for source in data.sources for one in source.examples]
    if rows := [
        [*map(Cell, (data.called(one.model), one.label, one.attack, one.changes, eps_label(one.eps)))]
        for one in found
        if one.changes
    ]:
        header = ["Model", "True class", "Attack", "Changes", "ε"]
        caption = "Test samples that the model gets wrong after these changes."
        yield Section("Adversarial examples", tables=[Table("examples", caption, header, rows, labels=4)])
        return
    pictures = [
        Picture(
            f"example_{k}",
            f"{data.called(one.model)}: a {one.label}, broken by {one.attack} at ε = {eps_label(one.eps)}",
            _strip(one),
        )
        for k, one in enumerate(found)
        if one.clean.ndim == 3
    ]
    if pictures:
        words = (
            "Each shows a test image, the change stretched to the full range, and the image that the model gets wrong."
        )
        yield Section("Adversarial examples", [words], pictures=pictures)


def _strip(example: Example) -> bytes:
    change = example.attacked - example.clean
    parts = [example.clean, 0.5 + change / (2 * change.abs().max()).clamp_min(1e-12), example.attacked]
    pixels = (torch.cat(parts, dim=2) * 255).round().byte()
    image = Image.fromarray((pixels[:3].permute(1, 2, 0) if len(pixels) >= 3 else pixels[0]).numpy())
    size = round(image.width * _SHOWN_SIDE / image.height), _SHOWN_SIDE
    image.resize(size, Image.Resampling.NEAREST).save(stream := io.BytesIO(), "png")
    return stream.getvalue()
