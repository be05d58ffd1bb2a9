"""The result tables. Their columns are a contract with outside scripts: add, but never rename or remove."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE, Record, smallest_eps
from rsbench.attacks.registry import ATTACKS
from rsbench.attacks.threats import NORMS
from rsbench.core.errors import InputError, summary
from rsbench.core.intervals import wilson
from rsbench.report.statistics import is_collapsed, macro_scores

COLLAPSED = "collapsed"
NORM_NAMES = {name: norm.symbol for name, norm in NORMS.items()}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_WORDS = ("dataset", "model", "attack", "ood", "class", "note", "explanation", "remedy")
WIDTH = 100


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

    def files(self) -> dict[str, bytes]:
        return {
            f"{name}.csv": csv_bytes(table) for name, table in vars(self).items() if isinstance(table, pd.DataFrame)
        }

    def __repr__(self) -> str:
        first = self.accuracy.iloc[0]
        title = f"Accuracy in % on {first['n']} test samples of {first['dataset']}, by {NORM_NAMES[first['norm']]} ε"
        cells = {}
        for eps in self.accuracy["eps"].unique():
            means, spreads = (100 * self.comparison[f"{kind}_{decimal(eps)}"] for kind in ("mean", "std"))
            cells[eps] = [*map(with_spread, means, spreads)]
        table = pd.DataFrame(cells).set_axis([f"{eps:.4g}" for eps in cells], axis=1)
        names = self.comparison["model"] + self.comparison["note"].map(lambda note: note and f" ({note})")
        table.index = pd.MultiIndex.from_arrays([names, self.comparison["attack"]])
        table = table.iloc[np.lexsort([self.comparison["attack"].map(attack_order), names.factorize()[0]])]
        notes = bullets(self.notes)
        kinds = self.comparison.query("seeds > 1").groupby(["seeds", "spread"])["model"].unique()
        over = [f"{n} {kind}" + f" ({', '.join(models)})" * (len(kinds) > 1) for (n, kind), models in kinds.items()]
        spread = f"\nMean ± standard deviation over {' or '.join(over)}" * bool(over)
        return "\n".join([title + spread, "", table.rename_axis([None, None]).to_string(), *[""][: len(notes)], *notes])


def attack_order(name: str) -> int:
    """For people: ours from the registry, then the libraries', and the worst case last."""
    return list(ATTACKS).index(name) if name in ATTACKS else len(ATTACKS) + (name == WORST_CASE)


def bullets(notes: Sequence[str]) -> list[str]:
    return [textwrap.fill(note, WIDTH, initial_indent="- ", subsequent_indent="  ") for note in notes]


def with_spread(mean: float, spread: float, digits: int = 1, sign: str = "±") -> str:
    return f"{mean:.{digits}f}" + f"{sign}{spread:.{digits}f}" * pd.notna(spread)


def decimal(eps: float) -> str:
    return np.format_float_positional(eps, trim="-")


def as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


def csv_bytes(table: pd.DataFrame) -> bytes:
    table = table.copy()
    for column in table.columns.intersection(["dataset", "model", "ood", "file", "class", "path"]):
        table[column] = table[column].map(as_text)
    for column in table.columns.intersection(["eps", "broken_at"]):
        table[column] = table[column].map({eps: decimal(eps) for eps in table[column].dropna().unique()})
    return table.to_csv(index=False, lineterminator="\n").encode()


def read_table(path: Path, **columns: type) -> pd.DataFrame:
    """Undoes `csv_bytes`. The named ``columns`` must be there, with these types."""
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(_WORDS, str), keep_default_na=False, na_values=[""])
        for name in table.columns.intersection(_WORDS):
            table[name] = [
                text[1:] if text == as_text(text[1:]) != text[1:] else text for text in table[name].fillna("")
            ]
        return table.astype(columns)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {path} ({summary(error)}). Repeat the command that wrote it.") from error


def _counts(correct: np.ndarray | int, n: int) -> dict[str, object]:
    low, high = wilson(correct, n)
    return {"n": n, "correct": correct, "accuracy": correct / n, "ci_low": low, "ci_high": high}


def clean_table(dataset: str, records: Sequence[Record]) -> pd.DataFrame:
    rows = [
        {"dataset": dataset, "model": record.model, "seed": record.seed}
        | _counts(int((record.predictions == record.labels).sum()), len(record.labels))
        | {"note": COLLAPSED if is_collapsed(record.predictions, record.labels) else ""}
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
        counts = _counts((~broken).sum(0), len(broken)) | {"balanced_accuracy": balanced}
        accuracy.append(pd.DataFrame({"dataset": dataset, **row, "norm": norm, "eps": np.array(grid, float), **counts}))
        broken_at = np.where(record.wrong, 0.0, smallest_eps(grid, broken))
        by = np.where(np.isfinite(broken_at) & (broken_at > 0), record.ledger.by if name == WORST_CASE else name, "")
        found: dict[str, Any] = {"index": record.index, "label": record.labels, "prediction": record.predictions}
        found |= {"broken_at": np.where(np.isinf(broken_at), np.nan, broken_at), "broken_by": by}
        found |= {"path": record.paths} if record.paths else {}
        samples.append(pd.DataFrame({**row, "norm": norm, **found}).sort_values("index"))
        if spent := record.attacks.get(name):
            cost.append((*row.values(), spent.forwards, spent.backwards, round(spent.seconds, 4)))
            flags += [(*row.values(), flag, count) for flag, count in sorted(spent.flags.items()) if count]
    flags += [(one.model, one.seed, "clean", "nan_output", one.nan_outputs) for one in records if one.nan_outputs]
    by_eps, clean = pd.concat(accuracy, ignore_index=True), clean_table(dataset, records)
    return Results(
        by_eps,
        _comparison(by_eps, clean, records),
        pd.concat(samples, ignore_index=True),
        pd.DataFrame(sorted(cost), columns=["model", "seed", "attack", "forwards", "backwards", "seconds"]),
        pd.DataFrame(sorted(flags), columns=["model", "seed", "attack", "flag", "samples"]),
        clean,
        tuple(notes),
        classes=pd.concat(classes, ignore_index=True),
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
    over_seeds = accuracy.groupby([*keys, "eps"])["accuracy"].agg(["mean", "std"]).round(10).unstack("eps")
    columns = {
        f"{kind}_{decimal(eps)}": over_seeds[kind, eps] for eps in accuracy["eps"].unique() for kind in ("mean", "std")
    }
    table = pd.DataFrame({"seeds": accuracy.groupby(keys)["seed"].nunique(), **columns}).reset_index()
    checkpoints = pd.Series([r.weights for r in records], [r.model for r in records]).groupby(level=0).nunique()
    spread = np.where(table["model"].map(checkpoints) > 1, "checkpoints", "attack seeds")
    return table.assign(
        note=table["model"].map(clean.groupby("model")["note"].max()), spread=np.where(table["seeds"] > 1, spread, "")
    )
