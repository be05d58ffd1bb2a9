"""The results for masks and for several labels. Their columns are a contract: add, but never rename or remove."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.attacks.ledger import WORST_CASE
from rsbench.attacks.repair.repaired import REMEDIES
from rsbench.dense.attacks import REFERRAL
from rsbench.dense.goal import WRONG, WRONG_AND_ACCEPTED, Referral
from rsbench.report.layout import Table, by_eps, cells, eps_title, printed
from rsbench.report.tables import NORM_NAMES, attack_order, bullets, csv_bytes
from rsbench.storage.store import Entry
from rsbench.tasks import ElementTask
from rsbench.tasks.elements import resamples

NO_THRESHOLD = (
    "Nothing is referred for review, since the threshold needs validation samples: x_val and y_val, a val/ folder, or "
    "validation=(x, y)."
)
_COSTS = ("forwards", "backwards", "seconds")
_REFERRED, _SCORED = 2, 3


class ElementRecord(NamedTuple):
    model: str
    seed: int
    rows: np.ndarray
    class_names: Sequence[str]
    referral: Referral | None
    found: Mapping[tuple[str, Fraction], Sequence[Entry]]
    """The shards' results of each (attack, ε). The clean ones have an empty name."""

    def worst(self, attack: str, eps: Fraction, column: int) -> tuple[Tensor, Tensor]:
        """(counts, totals) of each sample at the one point within ε that does most harm in this column."""
        runs = [
            own
            for (name, size), own in self.found.items()
            if not name or (size <= eps and attack in (name, WORST_CASE))
        ]
        counts, totals = (
            torch.stack([torch.cat([entry.tensors[part] for entry in own]) for own in runs])
            for part in ("counts", "totals")
        )
        places = totals[..., column].argmax(0), torch.arange(len(self.rows))
        return counts[places], totals[places]


@dataclass(frozen=True, repr=False)
class ElementResults:
    """The CSV files as data frames. Printing it gives the tables and the notes."""

    accuracy: pd.DataFrame
    classes: pd.DataFrame
    samples: pd.DataFrame
    referral: pd.DataFrame
    """Empty without validation samples."""
    cost: pd.DataFrame
    notes: tuple[str, ...]
    elements: str
    figures: Mapping[str, str]
    untested: Mapping[str, float] = field(default_factory=dict)
    """For each model that had gradient attacks alone, the share of the samples that those left as they were."""
    unfinished: bool = False

    @property
    def worst_case(self) -> pd.Series:
        """Each model's share of right pixels or labels at the largest ε, as a mean over the seeds."""
        top = self.accuracy[
            (self.accuracy["attack"] == WORST_CASE) & (self.accuracy["eps"] == self.accuracy["eps"].max())
        ]
        return top.groupby("model")["accuracy"].mean()

    @property
    def robust_accuracy(self) -> float:
        """Of several models it is the lowest."""
        return float(self.worst_case.min())

    def files(self) -> dict[str, bytes]:
        tables = {name: table for name, table in vars(self).items() if isinstance(table, pd.DataFrame)}
        return {f"{name}.csv": csv_bytes(table) for name, table in tables.items() if len(table)}

    def measures(self) -> pd.DataFrame:
        rows, keys = self.accuracy, ["model", "seed", "eps"]
        parts = [
            rows.assign(metric="accuracy:" + rows["attack"], value=rows["accuracy"]),
            rows[rows["attack"] == WORST_CASE].melt(keys, [*self.figures], "metric"),
            rows[rows["eps"] == 0].melt(keys, ["accuracy"], "metric"),
        ]
        if len(self.referral):
            parts.append(self.referral.melt(keys, ["wrong_accepted", "referred"], "metric"))
        return pd.concat(parts)

    def briefly(self) -> str:
        worst = self.accuracy[self.accuracy["attack"] == WORST_CASE]
        tables = element_tables(worst, self.referral, self.elements, {})[:2]
        return "\n\n".join([*map(printed, tables), "\n".join([*bullets(self.notes), "--verbose prints every table."])])

    def __repr__(self) -> str:
        tables = element_tables(self.accuracy, self.referral, self.elements, self.figures)
        return "\n\n".join(filter(None, [*map(printed, tables), "\n".join(bullets(self.notes))]))


def element_tables(
    accuracy: pd.DataFrame, referral: pd.DataFrame, elements: str, figures: Mapping[str, str]
) -> list[Table]:
    first, worst = accuracy.iloc[0], accuracy[accuracy["attack"] == WORST_CASE]

    def table(name: str, caption: str, rows: pd.DataFrame, keys: list[str], values: str) -> Table:
        texts, header = by_eps(rows, keys, values), [key.capitalize() for key in keys]
        return Table(name, caption, [*header, *map(eps_title, texts.columns)], cells(texts), len(keys))

    setting = f"in % on {first['n']} test samples of {first['dataset']}, by {NORM_NAMES[first['norm']]} ε."
    order = sorted(accuracy["attack"].unique(), key=attack_order)
    ordered = accuracy.assign(attack=pd.Categorical(accuracy["attack"], order))
    tables = [table("attacks", f"Right {elements} {setting}", ordered, ["model", "attack"], "accuracy")]
    tables += [
        table(name, f"{title} in %, in that worst case.", worst, ["model"], name) for name, title in figures.items()
    ]
    if len(referral):
        words = (
            f"{elements.capitalize()} that are wrong and not referred for review, in %, when the attacker aims at that."
        )
        tables.append(table("referral", words, referral, ["model", "score"], "wrong_accepted"))
        tables.append(
            table("referred", "Those that are referred there, in %.", referral, ["model", "score"], "referred")
        )
    return tables


def _estimate(name: str, values: Tensor) -> dict[str, Any]:
    """With its 95% interval over the samples, from the bootstrap."""
    low, high = values[1:].nanquantile(values.new_tensor([0.025, 0.975]), 0).numpy()
    prefix = "ci" if name == "accuracy" else name
    return {name: values[0].numpy()[()], f"{prefix}_low": low, f"{prefix}_high": high}


def tabulate_elements(
    dataset: str, norm: str, task: ElementTask, records: Sequence[ElementRecord], notes: Sequence[str]
) -> ElementResults:
    accuracy, classes, samples, referral, cost, untested = [], [], [], [], [], dict[str, float]()
    for record in records:
        who, weights = {"model": record.model, "seed": record.seed}, resamples(n := len(record.rows))
        attacks, grid = sorted({name for name, _ in record.found}), sorted({eps for _, eps in record.found})
        shown = [name for name in attacks if name not in ("", REFERRAL.name)]
        for attack, eps in product([*shown, WORST_CASE], grid):
            about, (counts, totals) = (
                who | {"attack": attack, "norm": norm, "eps": float(eps)},
                record.worst(attack, eps, WRONG),
            )
            row, by_class = {"dataset": dataset} | about | {"n": n}, dict[str, Any]()
            for name, values in task.metrics(counts).items():
                (by_class if ":" in name else row).update(_estimate(name.removeprefix("class:"), values))
            accuracy.append(row)
            labels = range(len(by_class["accuracy"]))
            names = [*record.class_names, *map(str, labels[len(record.class_names) :])]
            classes.append(pd.DataFrame(about | {"label": labels, "class": names} | by_class))
            right, scored = (totals[:, _SCORED] - totals[:, WRONG]).numpy(), totals[:, _SCORED].numpy()
            samples.append(pd.DataFrame(about | {"index": record.rows, "right": right, "scored": scored}))
        for eps in grid if record.referral else ():
            sums = weights @ record.worst(WORST_CASE, eps, WRONG_AND_ACCEPTED)[1].double()
            shares = sums / sums[:, _SCORED:]
            row = who | {"norm": norm, "eps": float(eps), "n": n} | record.referral._asdict()  # type: ignore[union-attr]
            row |= _estimate("wrong_accepted", shares[:, WRONG_AND_ACCEPTED]) | _estimate(
                "referred", shares[:, _REFERRED]
            )
            referral.append(row | {"wrong": float(shares[0, WRONG])})
        for attack in filter(None, attacks):
            cards = [entry.card for (name, _), own in record.found.items() if name == attack for entry in own]
            cost.append(who | {"attack": attack} | {name: sum(card[name] for card in cards) for name in _COSTS})
        untested[record.model] = 0.0 if not shown or {"square", "adaptive"} & {*shown} else _unmoved(record, grid[-1])
        notes = [*notes, *(f"{record.model}: {sentence}" for sentence in _sentences(record, shown))]
    return ElementResults(
        pd.DataFrame(accuracy),
        pd.concat(classes, ignore_index=True),
        pd.concat(samples, ignore_index=True),
        pd.DataFrame(referral),
        pd.DataFrame(cost),
        tuple(notes),
        task.elements,
        task.figures,
        untested,
    )


def _unmoved(record: ElementRecord, eps: Fraction) -> float:
    """The share of the samples whose answers no attack has changed."""
    clean, attacked = (record.worst(WORST_CASE, size, WRONG)[1][:, WRONG] for size in (Fraction(0), eps))
    return float((clean == attacked).double().mean())


def _sentences(record: ElementRecord, attacks: Sequence[str]) -> Iterator[str]:
    flags = {flag for own in record.found.values() for one in own for flag, n in one.card.get("flags", {}).items() if n}
    if used := [words for remedy, words in REMEDIES.items() if remedy in flags]:
        yield f"adaptive used {', and '.join(used)}. The unchanged model judged."
    if "no_gradient" in flags:
        yield "No gradient was found, so only random search tests it: the truth may be far lower."
    if attacks and "adaptive" not in attacks:
        yield "Without adaptive, the worst case may be far too high."
    if not record.referral:
        yield NO_THRESHOLD
