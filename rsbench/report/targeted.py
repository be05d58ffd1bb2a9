"""The success rates of targeted attacks."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import Record
from rsbench.core.intervals import wilson
from rsbench.report.layout import by_eps

SUCCESS_RATES = "Driven to the target, in % of the samples that are right when clean and not of that class"


def targeted_table(records: Sequence[Record], norm: str, grid: Sequence[Fraction]) -> pd.DataFrame:
    rows = []
    for record in sorted(records, key=lambda record: (record.model, record.seed)):
        for name, found in sorted(record.attacks.items()):
            if found.targets is not None and (n := int((found.targets >= 0).sum())):
                reached = found.broken[found.targets >= 0].sum(0)
                low, high = wilson(reached, n)
                about = {"model": record.model, "seed": record.seed, "attack": name, "norm": norm}
                counts = {"n": n, "reached": reached, "success_rate": reached / n, "ci_low": low, "ci_high": high}
                rows.append(pd.DataFrame(about | {"eps": np.array(grid, float)} | counts))
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()


def success_rates(targeted: pd.DataFrame) -> pd.DataFrame:
    return by_eps(targeted, ["model", "attack"], "success_rate")
