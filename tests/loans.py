"""A small table with every kind of column, and the enumeration of its possible rows."""

from itertools import product

import numpy as np
import pandas as pd

WORDS = ["job", "region"]


def loans(n=400, classes=2, seed=0):
    random = np.random.RandomState(seed)
    table = pd.DataFrame(
        {
            "loans held": random.randint(0, 6, n),
            "rate": (4 * random.rand(n)).round(3),
            "years": np.where(random.rand(n) < 0.15, np.nan, random.randint(0, 9, n)),
            "job": pd.Series(random.choice(["clerk", "nurse", "=cook<b>"], n)).mask(random.rand(n) < 0.1),
            "region": pd.Categorical(random.choice(["west", "north", "south"], n), ["west", "south", "north"]),
            "owner": random.rand(n) < 0.5,
        }
    )
    score = table["loans held"] - table["rate"] + 0.4 * table["years"].fillna(7) + 1.5 * (table["job"] == "clerk")
    score += (table["region"] == "west") - 1.0 * table["owner"] + 0.7 * random.randn(n)
    return table.set_axis(table.index * 2 + 5), pd.qcut(score, classes, labels=False).to_numpy()


def possible_rows(table, place, reach, swaps, rates, only_up=()):
    """All within ``reach`` of each number, and within 0 to 9. ``rates`` are the real values that are worth trying."""
    row, choices = table.iloc[place], {}
    for name, cell in row.items():
        if pd.isna(cell):
            choices[name] = [cell]
        elif name in ("job", "region", "owner"):
            choices[name] = table[name].dropna().unique().tolist() if swaps else [cell]
        else:
            values = np.r_[rates, cell - reach, cell, cell + reach].clip(0, 9) if name == "rate" else np.arange(10)
            choices[name] = np.unique(
                values[(abs(values - cell) <= reach + 1e-9) & ((values >= cell) | (name not in only_up))]
            )
    rows = pd.DataFrame(product(*choices.values()), columns=table.columns).astype(table.dtypes)
    changed = sum((rows[name] != row[name]) & rows[name].notna() for name in ("job", "region", "owner"))
    return rows[changed <= swaps]


def survivors(model, table, labels, count, *threat, keep=lambda rows, row: rows, **more):
    parts = [keep(possible_rows(table, k, *threat, **more), table.iloc[k]) for k in range(count)]
    answers = np.split(model.predict(pd.concat(parts)), np.cumsum([len(part) for part in parts])[:-1])
    return [bool((own == label).all()) for own, label in zip(answers, labels, strict=False)]


def unbroken(samples, eps):
    rows = samples[samples["attack"] == "worst-case"]
    return (~(rows.sort_values("index")["broken_at"] <= eps)).tolist()
