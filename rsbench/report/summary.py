"""The one table that ends ``rsbench run`` and opens its report; and any result as JSON."""

import json
import textwrap
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.masking.evidence import CONVENTIONAL
from rsbench.report.audit import verdict_sentence
from rsbench.report.layout import bracket_column, by_eps, eps_title, over_seeds
from rsbench.report.results import Results
from rsbench.report.tables import NORM_NAMES, WIDTH, bullets, eps_label
from rsbench.report.uncertainty_text import headline

_MOST_EPS, _MOST_LINES, _OTHER_LINES = 7, 32, 6  # a run also logs a few lines
_URGENT = ("UNFINISHED", "is left out", "collapsed", "may be far lower", "probably lower", "NaN", "the claim of")
_OF_EACH_SAMPLE = ("samples", "classes", "rows", "scores")


def summary(accuracy: pd.DataFrame, clean: pd.DataFrame, ood: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """(its caption, a row of texts for each model). The last table may be empty."""
    first, top = accuracy.iloc[0], accuracy["eps"].max()
    table = by_eps(accuracy[accuracy["attack"] == WORST_CASE], ["model"], "accuracy")
    table = table.iloc[:, np.unique(np.linspace(0, table.shape[1] - 1, _MOST_EPS).round().astype(int))]
    table = table.rename(columns=eps_title).assign(**bracket_column(accuracy))
    caption = f"Worst-case accuracy in % on {first['n']} test samples of {first['dataset']}, "
    caption += f"by {NORM_NAMES[first['norm']]} ε."
    usual = accuracy[accuracy["attack"].isin(CONVENTIONAL) & (accuracy["eps"] == top)]
    if len(usual) and top:
        table["PGD alone"] = over_seeds(usual.groupby(["model", "seed"])[["accuracy"]].max(), ["model"], "accuracy")
        caption += f" PGD alone is the higher of pgd and pgd-own at {eps_label(top)}."
    if len(ood):
        each = headline(ood[ood["eps"] == 0]).groupby(["model", "seed"])[["auroc"]].mean()
        table["OoD AUROC"] = over_seeds(each, ["model"], "auroc")
        caption += (
            " The AUROC is of clean samples"
            + (", and a mean over the OoD sets" if ood["ood"].nunique() > 1 else "")
            + "."
        )
    if (notes := clean.groupby("model")["note"].max()).any():
        table["Note"] = notes
    return caption, table.fillna("")


def run_printout(result: Results, folder: Path, is_verbose: bool) -> str:
    """The summary, what needs attention as far as it fits, and where the report is."""
    audit, scores = result.audit, result.uncertainty
    caption, table = summary(result.accuracy, result.clean, scores.ood if scores else pd.DataFrame())
    shown = f"{textwrap.fill(caption, WIDTH)}\n\n{table.rename_axis(index=None, columns=None).to_string()}"
    where = f"The report is {folder / 'report.html'}, and the CSV files are beside it."
    if is_verbose:
        return "\n\n".join([*(str(part) for part in (result, scores, audit) if part), shown, where])
    items, lines = bullets(_in_order_of_need(result)), list[str]()
    room = _MOST_LINES - shown.count("\n") - _OTHER_LINES
    while items and (not lines or room > items[0].count("\n")):
        room -= items[0].count("\n") + 1
        lines.append(items.pop(0))
    more = f"--verbose prints every table{f', and {len(items)} more notes' if items else ''}."
    return "\n\n".join(
        filter(None, [shown, "\n".join(["Needs attention:", *lines] if lines else []), f"{more}\n{where}"])
    )


def _in_order_of_need(result: Results) -> list[str]:
    """What makes a figure of the summary wrong or missing comes first, and then the verdicts."""
    verdicts, sentences = result.audit.verdicts if result.audit else pd.DataFrame(), []
    notes = [note for part in (result, result.audit, result.uncertainty) if part for note in part.notes]
    if len(verdicts):
        gaps = (verdicts["reported_accuracy"] - verdicts["corrected_accuracy"]).fillna(1)
        rows = verdicts.loc[gaps.sort_values(ascending=False, kind="stable").index].query("verdict != 'no-evidence'")
        sentences = [f"{row.model}: {verdict_sentence(row)}" for row in rows.drop_duplicates("model").itertuples()]
        notes = [note for note in notes if "overstates its robustness" not in note]  # as a verdict says
    urgent = [note for note in notes if any(words in note for words in _URGENT)]
    return [*urgent, *sentences, *notes]


def as_json(result: Any) -> str:
    return json.dumps(_plain(result), indent=1, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """Tables become lists of rows, with null for a missing value. Those of single samples stay in their files."""
    if isinstance(value, pd.DataFrame):
        return json.loads(value.to_json(orient="records", double_precision=15))
    if not is_dataclass(value):
        return value
    found = {
        name: _plain(part) for name, part in vars(value).items() if name not in _OF_EACH_SAMPLE and not callable(part)
    }
    if attacked := value if hasattr(value, "worst_case") else getattr(value, "attacks", None):
        worst = attacked.worst_case.to_dict()
        return {"robust_accuracy": min(worst.values()), "worst_case": worst, **found}
    return found
