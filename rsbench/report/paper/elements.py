"""The report of a run on masks or on several labels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from rsbench.attacks.ledger import WORST_CASE
from rsbench.report.elements import element_tables
from rsbench.report.layout import Section, Table, by_eps, cells, eps_title
from rsbench.report.paper.data import ReportData
from rsbench.report.tables import eps_label
from rsbench.tasks import TASKS, ElementTask

STAGE = "elements"


def sections(data: ReportData) -> Iterator[Section]:
    accuracy, referral, stage = data.table("accuracy"), data.table("referral"), data.stage(STAGE)
    assert stage
    task = cast(ElementTask, TASKS[stage["settings"]["task"]])
    every, *others = element_tables(accuracy, referral, task.elements, task.figures)
    worst, top = accuracy[accuracy["attack"] == WORST_CASE], accuracy["eps"].max()
    means = worst.pivot_table("accuracy", "model", "eps")
    best = means[top].idxmax()
    words = [
        f"{best} gets {means.at[best, 0]:.1%} of the {task.elements} right on clean samples, and "
        f"{means.at[best, top]:.1%} when an attacker may change each sample by up to ε = {eps_label(top)}."
        + (" No other model keeps more." if len(means) > 1 else ""),
        "The worst case takes for each sample the one change, among all that the attacks found, that does most harm.",
    ]
    caption = "The worst case against ε, the size of the change. Bands are 95% intervals over the samples."
    table = by_eps(worst, ["model"], "accuracy")
    first = Table(
        "summary", f"Right {task.elements} in %, in the worst case.", ["Model", *map(eps_title, table)], cells(table)
    )
    tables = [first, *others[: len(task.figures)], replace(every, folded=True), _by_class(data)]
    yield Section(
        "Summary", words, tables=tables, pictures=data.pictures({"worst_case": caption}), notes=data.notes(STAGE)
    )
    if len(referral):
        words = [
            f"{task.elements.capitalize()} whose uncertainty is above a threshold are referred to a person. "
            f"The threshold refers {1 - stage['settings']['accept']:.0%} of them on clean validation samples."
        ]
        yield Section("Referral", words, tables=others[len(task.figures) :])
    shown = sorted(name.removesuffix(".png") for name in data.sources[0].figures if name.startswith("example"))
    caption = "The first test image. Colours are classes, black is not scored, and white pixels are referred."
    if shown and data.sources[0].shows_examples:
        pictures = data.pictures(dict.fromkeys(shown, caption))
        yield Section(
            "Examples", pictures=[one._replace(name=one.name.replace("example", "masks")) for one in pictures]
        )


def _by_class(data: ReportData) -> Table:
    rows = data.table("classes")
    metric, title = ("iou", "IoU") if "iou" in rows else ("f1", "F1")
    table = by_eps(rows[rows["attack"] == WORST_CASE], ["model", "class"], metric)
    header = ["Model", "Class", *map(eps_title, table)]
    return Table("classes", f"{title} of each class in %, in the worst case.", header, cells(table), 2, folded=True)
