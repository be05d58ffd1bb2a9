"""The audit's tables and its printout."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import pandas as pd

from rsbench.core.intervals import wilson
from rsbench.masking.evidence import Evidence
from rsbench.masking.verdict import Verdict
from rsbench.report.notes import repair_note
from rsbench.report.results import Results, tabulate, with_claim
from rsbench.report.tables import CERTIFIED, NORM_NAMES, WIDTH, bullets, csv_bytes, eps_label

TO_TRAIN = "To train a robust version, run:"
_DIGITS = 10
VERDICTS = {
    "masked": "PGD's figure is too high, because the gradients are masked",
    "weak-attack": "PGD's figure is too high, because PGD is too weak",
    "no-evidence": "PGD's figure holds",
    "inconclusive": "PGD's figure could not be judged",
}


@dataclass(frozen=True)
class ModelAudit:
    model: str
    seed: int
    verdict: Verdict
    evidence: Evidence | None = None
    """None if the model could not be audited."""
    cost: tuple[int, int, float] = (0, 0, 0.0)
    """Forwards, backwards and seconds, beyond those of the attacks in the tables."""


@dataclass(frozen=True, repr=False)
class Audit:
    """``verdicts.csv`` and ``checks.csv`` as data frames. Printing it gives the verdicts in words."""

    verdicts: pd.DataFrame
    checks: pd.DataFrame
    attacks: Results | None
    """The tables of the audit's attacks, or None if no model could be attacked."""
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Every verdict is ``no-evidence``."""
        return bool((self.verdicts["verdict"] == "no-evidence").all())

    def files(self) -> dict[str, bytes]:
        tables = {f"audit/{name}": content for name, content in self.attacks.files().items()} if self.attacks else {}
        return {"verdicts.csv": csv_bytes(self.verdicts), "checks.csv": csv_bytes(self.checks), **tables}

    def __repr__(self) -> str:
        paragraphs = ["\n".join(self._paragraph(row)) for _, row in self.verdicts.iterrows()]
        return "\n\n".join(filter(None, [*paragraphs, "\n".join(bullets(self.notes))]))

    def _paragraph(self, row: pd.Series) -> Iterator[str]:
        name = row["model"] + (f" (seed {row['seed']})" if self.verdicts["seed"].nunique() > 1 else "")
        yield f"{name}: {VERDICTS[row['verdict']]}. Verdict: {row['verdict']}" + (
            f" ({row['cause']})" if row["cause"] else ""
        )
        if pd.notna(row["reported_accuracy"]):
            yield _line("Result", result_sentence(row))
        for title, column in (("Why", "explanation"), ("Repair", "repair")):
            if row[column]:
                yield _line(title, row[column])
        own = self.checks[(self.checks["model"] == row["model"]) & (self.checks["seed"] == row["seed"])]
        for check in own[own["status"] == "fail"].itertuples():
            yield _line("Failed" if row["verdict"] == "masked" else "Warning", f"{check.check}: {check.detail}.")
        words, introduction, command = row["remedy"].partition(TO_TRAIN)
        yield _line("To do", words + introduction)
        if command:  # on one line, so that it can be copied
            yield " " * 10 + command


def verdict_sentence(row: Any) -> str:
    """A verdict is about PGD's figure at one ε, and is no grade of the model."""
    cause = f" ({row.cause})" if isinstance(row.cause, str) and row.cause else ""
    if pd.isna(row.reported_accuracy):
        return f"{VERDICTS[row.verdict]}{cause}."
    figures = f"at ε = {eps_label(row.eps)} it reports {row.reported_accuracy:.1%}, and the truth is at most"
    return f"{VERDICTS[row.verdict]}{cause}: {figures} {row.corrected_accuracy:.1%}."


def result_sentence(row: Any) -> str:
    found = f"PGD reports {row.reported_accuracy:.1%}, and the true accuracy is at most {row.corrected_accuracy:.1%}"
    low, high = wilson(round(row.corrected_accuracy * row.n), row.n)
    setting = f"{NORM_NAMES[row.norm]} ε = {eps_label(row.eps)}, {row.n} samples"
    proved = getattr(row, CERTIFIED, 0)
    bound = f" For these samples it is proved to be {'exactly' if proved == row.corrected_accuracy else 'at least'}"
    return f"{found} ({setting}; 95% interval {low:.1%} to {high:.1%})." + (
        f"{bound} {proved:.1%}." if proved > 0 else ""
    )


def _line(title: str, text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=f"  {title:9}", subsequent_indent=" " * 11, break_on_hyphens=False)


def tabulate_audit(
    dataset: str,
    norm: str,
    grid: Sequence[Fraction],
    n: int,
    findings: Sequence[ModelAudit],
    notes: Sequence[str],
    claimed: float | None = None,
) -> Audit:
    verdicts, checks, records, costs = [], [], [], []
    for finding in sorted(findings, key=lambda finding: (finding.model, finding.seed)):
        who, verdict, repair = {"model": finding.model, "seed": finding.seed}, finding.verdict, ""
        if finding.evidence:
            records.append(finding.evidence.attacked.record)
            costs.append((*who.values(), "checks", *finding.cost[:2], round(finding.cost[2], 4)))
            repair = repair_note(records[-1:])
        verdicts.append(
            who
            | {
                "eps": float(grid[finding.evidence.attacked.level if finding.evidence else -1]),
                "verdict": verdict.word,
                "cause": verdict.cause,
            }
            | {"reported_accuracy": verdict.reported, "corrected_accuracy": verdict.corrected, "norm": norm, "n": n}
            | {"explanation": verdict.why, "repair": repair, "remedy": verdict.remedy}
            | ({CERTIFIED: verdict.proved} if pd.notna(verdict.proved) else {})
        )
        checks += [who | {"check": name} | check._asdict() for name, check in verdict.checks.items()]
    attacks, table = (
        with_claim(tabulate(dataset, norm, grid, records, (), costs), claimed) if records else None,
        pd.DataFrame(verdicts),
    )
    table["ci_low"], table["ci_high"] = wilson((table["corrected_accuracy"] * n).round().to_numpy(), n)
    table = table[sorted(table, key=CERTIFIED.__eq__)]
    return Audit(table, pd.DataFrame(checks).round(_DIGITS), attacks, (*notes, *(attacks.notes if attacks else ())))
