"""The results of the attacks. Their columns are a contract with outside scripts: add, but never rename or remove."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.attacks.ledger import WORST_CASE, Record, smallest_eps
from rsbench.core.errors import InputError, unknown
from rsbench.core.grid import parse_eps
from rsbench.core.intervals import wilson
from rsbench.report.figures import worst_case_figure
from rsbench.report.latex import latex_table
from rsbench.report.layout import Table, bracket_column, by_eps, cells, display_name, eps_title, printed
from rsbench.report.long_tail import accuracy_table
from rsbench.report.statistics import is_collapsed, macro_scores
from rsbench.report.tables import (
    CERTIFIED,
    COLLAPSED,
    NORM_NAMES,
    attack_order,
    bullets,
    csv_bytes,
    decimal,
    eps_label,
    with_spread,
)
from rsbench.report.targeted import SUCCESS_RATES, success_rates, targeted_table
from rsbench.tasks import CLASSIFICATION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNFINISHED = "unfinished"
_OUTCOMES = ["right", "rejected", "wrong_accepted"]
_OPTIONAL = ("rejection", "claim", "targeted", "long_tail")


@dataclass(frozen=True)
class Examples:
    """Each sample's adversarial example at the smallest ε that broke it."""

    clean: Tensor
    points: Tensor
    eps: np.ndarray
    """Infinite where there is none."""
    attacks: np.ndarray
    missing: int
    """The breaks whose example was not kept."""
    as_table: Callable[[Tensor], Any] | None = None

    def as_given(self, points: Tensor) -> Any:
        return self.as_table(points) if self.as_table else points

    def at(self, eps: float | None) -> Tensor:
        if self.missing:
            raise InputError(
                f"{self.missing} breaks were stored without their examples. Attack with --save-adversarial."
            )
        within = torch.from_numpy(self.eps <= (np.inf if eps is None else eps)).to(self.clean.device)
        return torch.where(within.view(-1, *[1] * (self.clean.ndim - 1)), self.points, self.clean)


@dataclass(frozen=True, repr=False)
class Results:
    """The CSV files of a run as data frames. Printing it gives the table and the notes."""

    accuracy: pd.DataFrame
    comparison: pd.DataFrame
    samples: pd.DataFrame
    cost: pd.DataFrame
    flags: pd.DataFrame
    clean: pd.DataFrame
    notes: tuple[str, ...]
    audit: Any = None
    uncertainty: Any = None
    """The results of those two stages, which only `run` adds."""
    classes: pd.DataFrame = field(default_factory=pd.DataFrame)
    rejection: pd.DataFrame = field(default_factory=pd.DataFrame)
    claim: pd.DataFrame = field(default_factory=pd.DataFrame)
    """These two are empty, unless a model may abstain or a figure is claimed."""
    unfinished: bool = False
    """Whether the time limit stopped the attacks."""
    examples: Callable[[tuple[str, int]], Examples] | None = None
    targeted: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Empty, unless an attack had a target."""
    untested: Mapping[str, float] = field(default_factory=dict)
    """For each model, the share of the samples that its attacks could not move."""
    long_tail: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Empty without an imbalance."""

    @property
    def worst_case(self) -> pd.Series:
        """Each model's accuracy at the largest ε, as a mean over the seeds."""
        return _at_the_top(self.accuracy).groupby("model")["accuracy"].mean()

    @property
    def robust_accuracy(self) -> float:
        """The worst case at the largest ε, as a fraction. Of several models it is the lowest; see `worst_case`."""
        return float(self.worst_case.min())

    def adversarial(self, eps: Any = None, model: str | None = None, seed: int | None = None) -> Any:
        """A tensor or data frame like the inputs, in their order: each one's example within ``eps``, else itself."""
        seeds = self.clean.groupby("model")["seed"].agg(list)
        if model is None and len(seeds) > 1:
            raise InputError(f"Say whose examples, with model= one of {', '.join(seeds.index)}.")
        if (model := model or seeds.index[0]) not in seeds:
            raise unknown("model", model, seeds.index)
        if seed not in (None, *seeds[model]):
            raise unknown("seed", str(seed), map(str, seeds[model]))
        if self.examples is None:
            raise InputError("The examples were not kept. Attack with save_adversarial=True and out=...")
        found = self.examples((model, seeds[model][0] if seed is None else seed))
        return found.as_given(found.at(float(parse_eps(eps)) if isinstance(eps, str) else eps and float(eps)))

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The worst case against ε, as a matplotlib figure. With a ``path``, it is saved there too."""
        with worst_case_figure(self.accuracy, self.clean) as figure:
            if path:
                figure.savefig(path, dpi=200)
            return figure

    def to_latex(self) -> str:
        """The worst case in %, as a ``tabular`` for booktabs."""
        table = by_eps(self.accuracy[self.accuracy["attack"] == WORST_CASE], ["model"], "accuracy")
        table = table.rename(columns=eps_title).assign(**bracket_column(self.accuracy))
        notes = self.clean.groupby("model")["note"].max()
        table.index = [display_name(name) + (f" ({notes[name]})" if notes[name] else "") for name in table.index]
        return latex_table(Table("worst_case", "", ["Model", *table], cells(table)))

    def files(self) -> dict[str, bytes]:
        tables = {name: table for name, table in vars(self).items() if isinstance(table, pd.DataFrame)}
        return {
            f"{name}.csv": csv_bytes(table) for name, table in tables.items() if name not in _OPTIONAL or len(table)
        }

    def __repr__(self) -> str:
        first = self.accuracy.iloc[0]
        title = f"Accuracy in % on {first['n']} test samples of {first['dataset']}, by {NORM_NAMES[first['norm']]} ε"
        texts = {}
        for eps in self.accuracy["eps"].unique():
            means, spreads = (100 * self.comparison[f"{kind}_{decimal(eps)}"] for kind in ("mean", "std"))
            texts[eps] = [*map(with_spread, means, spreads)]
        table = pd.DataFrame(texts).rename(columns=eps_label)
        names = self.comparison["model"] + self.comparison["note"].map(lambda note: note and f" ({note})")
        table.index = pd.MultiIndex.from_arrays([names, self.comparison["attack"]])
        table = table.iloc[np.lexsort([self.comparison["attack"].map(attack_order), names.factorize()[0]])]
        notes = bullets(self.notes)
        kinds = self.comparison.query("seeds > 1").groupby(["seeds", "spread"])["model"].unique()
        over = [
            f"{n} {kind}" + (f" ({', '.join(models)})" if len(kinds) > 1 else "") for (n, kind), models in kinds.items()
        ]
        spread = f"\nMean ± standard deviation over {' or '.join(over)}" if over else ""
        parts = [title + spread, table.rename_axis([None, None]).to_string()]
        if len(self.rejection):
            outcomes = outcome_shares(self.rejection).rename(columns=eps_label).rename_axis([None, None])
            parts += [
                "What becomes of the samples in the worst case, in %",
                outcomes.rename_axis(columns=None).to_string(),
            ]
        if len(self.targeted):
            rates = success_rates(self.targeted).rename(columns=eps_label).rename_axis([None, None])
            parts += [SUCCESS_RATES, rates.rename_axis(columns=None).to_string()]
        if len(self.long_tail):
            parts.append(printed(accuracy_table(self.long_tail)))
        return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def outcome_shares(rejection: pd.DataFrame) -> pd.DataFrame:
    rows = rejection.melt(["model", "eps", "n"], _OUTCOMES, "outcome").eval("share = value / n")
    words = pd.Categorical(rows["outcome"], _OUTCOMES).rename_categories({"wrong_accepted": "wrong and accepted"})
    return by_eps(rows.assign(outcome=words), ["model", "outcome"], "share")


def _at_the_top(accuracy: pd.DataFrame) -> pd.DataFrame:
    return accuracy[(accuracy["attack"] == WORST_CASE) & (accuracy["eps"] == accuracy["eps"].max())]


def with_claim(results: Results, claimed: float | None) -> Results:
    """A claim is refuted if it lies above the 95% interval of the worst case at the largest ε."""
    if claimed is None:
        return results
    table = _at_the_top(results.accuracy)[["model", "seed", "norm", "eps", "n", "accuracy", "ci_low", "ci_high"]]
    table = table.assign(claimed=claimed, verdict=np.where(table["ci_high"] < claimed, "refuted", "not refuted"))
    notes = [
        f"{row.model}{f' (seed {row.seed})' if table['seed'].nunique() > 1 else ''}: the claim of {claimed:.1%} at "
        f"ε = {eps_label(row.eps)} is {row.verdict}. The worst case is {row.accuracy:.1%} (95% interval "
        f"{row.ci_low:.1%} to {row.ci_high:.1%}, {row.n} samples)."
        + (" An attack can only refute a claim, never confirm it." if row.verdict != "refuted" else "")
        for row in table.itertuples()
    ]
    return replace(results, claim=table.reset_index(drop=True), notes=(*results.notes, *notes))


def _rejection(records: Sequence[Record], grid: Sequence[Fraction]) -> pd.DataFrame:
    rows = []
    for record in sorted(records, key=lambda record: (record.model, record.seed)):
        if record.wrong_accepted:
            n, right = len(record.labels), (~record.ledger.broken(grid)).sum(0)
            fooled = record.wrong_accepted.broken(grid).sum(0)
            about = {"model": record.model, "seed": record.seed, "eps": np.array(grid, float), "n": n}
            rows.append(pd.DataFrame(about | dict(zip(_OUTCOMES, (right, n - right - fooled, fooled), strict=True))))
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()


def _counts(correct: np.ndarray | int, n: int) -> dict[str, object]:
    low, high = wilson(correct, n)
    return {"n": n, "correct": correct, "accuracy": correct / n, "ci_low": low, "ci_high": high}


def clean_table(dataset: str, records: Sequence[Record]) -> pd.DataFrame:
    rows = [
        {"dataset": dataset, "model": record.model, "seed": record.seed}
        | _counts(int((record.predictions == record.labels).sum()), len(record.labels))
        | {
            "note": COLLAPSED
            if is_collapsed(record.predictions, record.labels)
            else UNFINISHED * bool(record.unfinished)
        }
        | macro_scores(record.predictions, record.labels)
        for record in records
    ]
    return pd.DataFrame(rows).sort_values(["model", "seed"], ignore_index=True)


def _broken(records: Sequence[Record], grid: Sequence[Fraction]) -> Iterator[tuple[Record, str, np.ndarray]]:
    for record in sorted(records, key=lambda record: (record.model, record.seed)):
        broken = {name: found.broken for name, found in record.attacks.items()} | {
            WORST_CASE: record.ledger.broken(grid)
        }
        for name in sorted(broken):
            yield record, name, broken[name]


def tabulate(
    dataset: str,
    norm: str,
    grid: Sequence[Fraction],
    records: Sequence[Record],
    notes: Sequence[str],
    other_costs: Sequence[tuple[Any, ...]] = (),
) -> Results:
    accuracy, classes, samples, cost, flags = [], [], [], [*other_costs], []
    for record, name, broken in _broken(records, grid):
        row = {"model": record.model, "seed": record.seed, "attack": name}
        classes.append(_by_class(row | {"norm": norm}, record, grid, broken))
        balanced = classes[-1].groupby("eps")["accuracy"].mean().round(10).to_numpy()
        correct = CLASSIFICATION.metrics(torch.from_numpy(~broken))["correct"].numpy()
        counts = _counts(correct, len(broken)) | {"balanced_accuracy": balanced}
        if name == WORST_CASE and (certified := record.certified(grid)) is not None:
            counts[CERTIFIED] = certified
        accuracy.append(pd.DataFrame({"dataset": dataset, **row, "norm": norm, "eps": np.array(grid, float), **counts}))
        broken_at = np.where(record.wrong, 0.0, smallest_eps(grid, broken))
        by = np.where(np.isfinite(broken_at) & (broken_at > 0), record.ledger.by if name == WORST_CASE else name, "")
        found: dict[str, Any] = {"index": record.index, "label": record.labels, "prediction": record.predictions}
        found |= {"broken_at": np.where(np.isinf(broken_at), np.nan, broken_at), "broken_by": by}
        found |= {"path": record.paths} if record.paths else {}
        if name in record.attacks and (targets := record.attacks[name].targets) is not None:
            found["target"] = pd.Series(targets, dtype="Int64").mask(targets < 0)
        samples.append(pd.DataFrame({**row, "norm": norm, **found}).sort_values("index"))
        if spent := record.attacks.get(name):
            cost.append((*row.values(), spent.forwards, spent.backwards, round(spent.seconds, 4)))
            flags += [(*row.values(), flag, count) for flag, count in sorted(spent.flags.items()) if count]
    for record in records:
        cost += [
            (record.model, record.seed, name, *spent[:2], round(spent[2], 4))
            for name, spent in record.other_costs.items()
        ]
    flags += [(one.model, one.seed, "clean", "nan_output", one.nan_outputs) for one in records if one.nan_outputs]
    table, clean = pd.concat(accuracy, ignore_index=True), clean_table(dataset, records)
    if cut := {(record.model, record.seed) for record in records if record.unfinished}:
        table[UNFINISHED] = [slot in cut for slot in zip(table["model"], table["seed"], strict=True)]
    return Results(
        table,
        _comparison(table, clean, records),
        pd.concat(samples, ignore_index=True),
        pd.DataFrame(sorted(cost), columns=["model", "seed", "attack", "forwards", "backwards", "seconds"]),
        pd.DataFrame(sorted(flags), columns=["model", "seed", "attack", "flag", "samples"]),
        clean,
        tuple(notes),
        classes=pd.concat(classes, ignore_index=True),
        rejection=_rejection(records, grid),
        unfinished=bool(cut),
        targeted=targeted_table(records, norm, grid),
        untested={
            name: max(one.untested / len(one.labels) for one in records if one.model == name)
            for name in (clean["model"] if grid[-1] else ())
        },
    )


def _by_class(row: dict[str, Any], record: Record, grid: Sequence[Fraction], broken: np.ndarray) -> pd.DataFrame:
    """Of the classes that have test images."""
    groups = pd.DataFrame(~broken).groupby(record.labels)
    correct, n = groups.sum(), groups.size()
    table = {**row, "eps": np.repeat(np.array(grid, float), len(n)), "label": np.tile(n.index, len(grid))}
    table |= {"class": [record.class_names[label] for label in n.index] * len(grid), "n": np.tile(n, len(grid))}
    return pd.DataFrame(table | {"correct": correct.to_numpy().T.flatten()}).eval("accuracy = correct / n")


def _comparison(accuracy: pd.DataFrame, clean: pd.DataFrame, records: Sequence[Record]) -> pd.DataFrame:
    """A row for each model and attack. The standard deviation is the sample's, so one seed leaves it empty."""
    keys = ["dataset", "model", "attack", "norm", "n"]
    moments = accuracy.groupby([*keys, "eps"])["accuracy"].agg(["mean", "std"]).round(10).unstack("eps")
    columns = {
        f"{kind}_{decimal(eps)}": moments[kind, eps] for eps in accuracy["eps"].unique() for kind in ("mean", "std")
    }
    table = pd.DataFrame({"seeds": accuracy.groupby(keys)["seed"].nunique(), **columns}).reset_index()
    checkpoints = pd.Series([r.weights for r in records], [r.model for r in records]).groupby(level=0).nunique()
    spread = np.where(table["model"].map(checkpoints) > 1, "checkpoints", "attack seeds")
    return table.assign(
        note=table["model"].map(clean.groupby("model")["note"].max()), spread=np.where(table["seeds"] > 1, spread, "")
    )
