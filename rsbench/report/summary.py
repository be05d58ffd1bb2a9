"""The one table that ends ``rsbench run`` and opens its report; and any result as JSON."""

import json
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.masking.evidence import CONVENTIONAL
from rsbench.report.layout import bracket_column, by_eps, eps_title, over_seeds
from rsbench.report.results import Results
from rsbench.report.tables import NORM_NAMES, bullets, eps_label
from rsbench.report.uncertainty_text import headline

_MOST_EPS = 7
_OF_EACH_SAMPLE = ("samples", "classes", "rows", "scores")


def summary(
    accuracy: pd.DataFrame, clean: pd.DataFrame, verdicts: pd.DataFrame, ood: pd.DataFrame
) -> tuple[str, pd.DataFrame]:
    """(its caption, a row of texts for each model). The last two tables may be empty."""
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
    if len(verdicts):
        table["Audit"] = verdicts.groupby("model")["verdict"].agg(lambda words: ", ".join(dict.fromkeys(words)))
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


def run_printout(result: Results, where: str) -> str:
    """Each attack's row, each verdict that calls for attention, and last the summary."""
    audit, scores, none = result.audit, result.uncertainty, pd.DataFrame()
    caption, table = summary(
        result.accuracy, result.clean, audit.verdicts if audit else none, scores.ood if scores else none
    )
    others = [note for part in (audit, scores) if part for note in part.notes if note not in result.notes]
    more = "'rsbench audit' and 'rsbench uncertainty' print their own tables, from the stored work."
    parts = [str(result), *filter(None, [audit and audit.briefly(), "\n".join(bullets(others))]), f"{where}. {more}"]
    shown = table.rename_axis(index=None, columns=None).to_string()
    return "\n\n".join([*parts, "\n".join(line[2:] for line in bullets([caption])[0].splitlines()), shown])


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
