"""What a report opens with: one table and one figure, and the table that sets several norms side by side."""

from collections.abc import Iterator, Sequence

import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.report.figures import WORST_CASE_FIGURE, png_and_pdf, worst_case_figure
from rsbench.report.layout import Picture, Section, Table, by_eps, cells, eps_title
from rsbench.report.paper.data import ReportData
from rsbench.report.summary import summary
from rsbench.report.tables import NORM_NAMES
from rsbench.threats import NORMS


def summary_section(data: ReportData) -> Iterator[Section]:
    accuracy, clean = data.table("accuracy"), data.table("clean")
    if accuracy.empty:
        return
    caption, table = summary(accuracy, clean, data.table("ood"))
    with worst_case_figure(accuracy, clean) as figure:
        png, pdf = png_and_pdf(figure, WORST_CASE_FIGURE).values()
    words = "The worst case against ε. Each band is a 95% interval, which shows the luck of the test samples."
    allows = NORMS[data.sources[0].norm].allows.format("ε")
    terms = [
        f"ε (epsilon) is the attacker's budget: they may {allows}. Clean samples are unchanged. The worst case counts "
        "a sample as right only if no attack made the model wrong on it. It is the figure to report, and it is an "
        "upper bound, since a better attack could lower it."
    ]
    if "PGD alone" in table:
        terms.append(
            "PGD (projected gradient descent) is the attack that most papers use. It follows the model's gradient."
        )
    if "OoD AUROC" in table:
        terms.append(
            "OoD (out-of-distribution) samples belong to none of the classes. The AUROC is the chance that the model "
            "is less sure of such a sample than of a test sample."
        )
    tables = [Table("summary", caption, ["Model", *table], cells(table))]
    yield Section("Summary", terms, tables=tables, pictures=[Picture(WORST_CASE_FIGURE, words, png, pdf)])


def norms(parts: Sequence[ReportData]) -> Iterator[Section]:
    columns = {}
    for data in parts if len(parts) > 1 else ():
        if len(accuracy := data.table("accuracy")):
            clean = data.table("clean")
            notes = clean.groupby("model")["note"].max().map(lambda note: note and f" ({note})") if len(clean) else ""
            for eps, texts in by_eps(accuracy[accuracy["attack"] == WORST_CASE], ["model"], "accuracy").items():
                columns[(f"{NORM_NAMES[data.sources[0].norm]} " if eps else "") + eps_title(eps)] = texts + notes
    if columns:
        table = pd.DataFrame(columns).fillna("")
        caption = "Worst-case accuracy in % under each norm."
        yield Section("All norms", tables=[Table("norms", caption, ["Model", *table], cells(table))])
