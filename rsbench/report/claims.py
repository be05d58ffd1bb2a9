"""Setting the breaks that a run's tables claim against what its witnesses show."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE
from rsbench.report.tables import read_table

BORDER = 1e-4  # in log-probability: two machines' rounding can move a margin by less than this
STATUSES = ("holds", "borderline", "false", "missing")
_SAMPLE = ["model", "seed", "index", "label"]
_ROW = ["model", "seed", "attack"]
_LISTED = 20
_ROUNDING = 1 + 1e-9  # of an ε that has been through a spreadsheet


@dataclass(frozen=True, repr=False)
class Verification:
    claims: pd.DataFrame
    """model, seed, attack, index, broken_at, status, lead, stage: one row for each claimed break."""
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """No claim is false or lacks a witness, and nothing was changed. Borderline claims do not fail."""
        return not self.problems and not self.claims["status"].isin(["false", "missing"]).any()

    def __repr__(self) -> str:
        counts = pd.crosstab([self.claims[key] for key in ("stage", "model", "seed")], self.claims["status"])
        parts = (
            [counts.reindex(columns=STATUSES, fill_value=0).reset_index().to_string(index=False)] if len(counts) else []
        )
        for status, title in (
            ("borderline", "Borderline: so near the boundary that rounding decides"),
            ("false", "False: outside the threat, or answered rightly"),
            ("missing", "Missing: claimed without a witness"),
        ):
            rows = self.claims[self.claims["status"] == status].drop(columns="status")
            if len(rows):
                more = f"\n... and {len(rows) - _LISTED} more" if len(rows) > _LISTED else ""
                parts.append(f"{title}\n{rows.head(_LISTED).to_string(index=False)}{more}")
        verdict = f"Verified: {len(self.claims)} claimed breaks, none false." if self.ok else "Verification FAILED."
        return "\n\n".join([*parts, *self.problems, verdict])


def settle(
    folder: Path, evidence: Sequence[pd.DataFrame], problems: Sequence[str], follows_ledger: bool
) -> Verification:
    """Each claim gets the status of its best witness. A clean image is the witness of a claim at ε = 0."""
    columns = {"model": str, "seed": int, "attack": str, "index": int, "label": int, "broken_at": float}
    samples = read_table(folder / "samples.csv", **columns)[[*columns]]
    accuracy = read_table(folder / "accuracy.csv", model=str, seed=int, attack=str, eps=float, n=int, correct=int)
    claims = samples.dropna(subset="broken_at").reset_index(drop=True).assign(status="missing", lead=float("nan"))
    problems = [*problems, *_disagreements(samples, accuracy)]
    if evidence:
        found = pd.concat(evidence, ignore_index=True)
        numbered = claims.drop(columns=["status", "lead"]).reset_index(names="claim")
        pairs = numbered.merge(found, on=_SAMPLE, suffixes=("", "_by"))
        clean = pairs["attack_by"] == ""
        theirs = (pairs["attack_by"] == pairs["attack"]) | (pairs["attack"] == WORST_CASE)
        pairs = pairs[
            (clean & (pairs["broken_at"] == 0)) | (~clean & theirs & (pairs["eps"] <= pairs["broken_at"] * _ROUNDING))
        ]
        best = pairs.sort_values("status", key=lambda column: column.map(STATUSES.index), kind="stable")
        claims.update(best.drop_duplicates("claim").set_index("claim")[["status", "lead"]])
        problems += _unclaimed(samples, found, accuracy["eps"].unique()) if follows_ledger else []
        if false := ((found["attack"] != "") & (found["status"] == "false")).sum():
            problems.append(f"False witnesses in the store: {false}.")
    return Verification(claims.drop(columns="label"), tuple(problems))


def _unclaimed(samples: pd.DataFrame, found: pd.DataFrame, grid: np.ndarray) -> list[str]:
    """The tables must hold every break that the store shows, and no sample that it lacks."""
    grid, found = np.sort(grid), found[found["index"] >= 0]
    shown = found[(found["status"] == "holds") & (found["eps"] <= grid[-1] * _ROUNDING)]
    shown = shown.assign(due=grid[np.searchsorted(grid * _ROUNDING, shown["eps"])])
    own = shown[shown["sole"]].merge(samples[_ROW].drop_duplicates())
    due = pd.concat([shown.assign(attack=WORST_CASE), own]).merge(samples, "left", [*_SAMPLE, "attack"])
    late = due[~(due["broken_at"] <= due["due"] * _ROUNDING)].groupby(_ROW)["index"].nunique()
    problems = [
        f"samples.csv leaves out {count} stored breaks of {model} (seed {seed}), {attack}."
        for (model, seed, attack), count in late.items()
    ]
    listed = samples[_SAMPLE].merge(found[_SAMPLE].drop_duplicates(), "left", indicator=True)
    strangers = listed[(listed["_merge"] != "both") & listed["model"].isin(found["model"])]
    if len(strangers) or samples.duplicated([*_ROW, "index"]).any():
        problems.append("samples.csv has rows that are of no stored sample.")
    return problems[:_LISTED]


def _disagreements(samples: pd.DataFrame, accuracy: pd.DataFrame) -> list[str]:
    """An attack whose ε stand alone may break fewer at an ε than it has broken below it, but never more."""
    groups = dict(iter(samples.groupby(_ROW)["broken_at"]))
    wrong = []
    for row in accuracy.itertuples():
        broken_at = groups.get((row.model, row.seed, row.attack), pd.Series(dtype=float))
        survivors = len(broken_at) - (broken_at <= row.eps * _ROUNDING).sum()
        at_most = len(broken_at) - ((broken_at == 0) | np.isclose(broken_at, row.eps, _ROUNDING - 1, 0)).sum()
        fits = survivors <= row.correct <= (survivors if row.attack == WORST_CASE else at_most)
        if not (fits and row.n == len(broken_at) and abs(row.accuracy * row.n - row.correct) < 0.5):
            wrong.append(f"accuracy.csv disagrees with samples.csv for {row.model}, {row.attack} at ε = {row.eps:g}.")
    return wrong[:_LISTED]
