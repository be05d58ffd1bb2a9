"""Which model is surely better than which: paired tests of the worst case, on the same samples."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
import pandas as pd

from rsbench.attacks.ledger import WORST_CASE

LEVEL = 0.05
COLUMNS = ["eps", "model", "other", "difference", "p_samples", "p_seeds", "p_adjusted", "better", "note"]


def paired_tests(
    samples: pd.DataFrame, grid: list[float], is_tested: Callable[[set[str]], bool], retrained: set[str]
) -> pd.DataFrame:
    """A row for each ε and each pair that ``is_tested``, with the more accurate one as ``model``.

    A difference must hold over the samples and, if both models are among the ``retrained`` (several checkpoints),
    over those too. Holm's method adjusts for all the rows together.
    """
    attacks = samples.groupby("model")["attack"].agg(set)
    worst = samples[samples["attack"] == WORST_CASE].fillna({"broken_at": np.inf})
    broken_at = {
        str(model): rows.pivot(index="seed", columns="index", values="broken_at").to_numpy()
        for model, rows in worst.groupby("model")
    }
    rows = []
    for eps in grid:
        unbroken = {model: values > eps for model, values in broken_at.items()}
        for pair in combinations(sorted(unbroken), 2):
            if not is_tested({*pair}):
                continue
            model, other = sorted(pair, key=lambda name: -unbroken[name].mean())
            ours, theirs = unbroken[model], unbroken[other]
            over_seeds = _over_seeds(ours, theirs) if retrained.issuperset(pair) else np.nan
            spared = sorted(attacks[other] - attacks[model]) if eps else []
            note = f"only the other faced {', '.join(spared)}" if spared else ""
            rows.append((eps, model, other, ours.mean() - theirs.mean(), _over_samples(ours, theirs), over_seeds, note))
    table = pd.DataFrame(rows, columns=[*COLUMNS[:6], "note"])
    adjusted = holm(np.fmax(table["p_samples"].to_numpy(float), table["p_seeds"].to_numpy(float)))
    return table.assign(p_adjusted=adjusted, better=(adjusted < LEVEL) & (table["note"] == ""))[COLUMNS]


def _over_samples(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Of [seeds, n] each: McNemar's exact test, or if seeds disagree, a paired t-test of each sample's mean."""
    from scipy import stats

    gaps = ours.mean(0) - theirs.mean(0)
    sizes = np.unique(np.abs(gaps[gaps != 0]).round(9))
    if len(sizes) > 1:
        return float(stats.ttest_1samp(gaps, 0).pvalue)
    return float(stats.binomtest(int((gaps > 0).sum()), int((gaps != 0).sum())).pvalue) if len(sizes) else 1.0


def _over_seeds(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Welch's test, since two models' seeds have nothing in common."""
    from scipy import stats

    counts = [unbroken.sum(1) for unbroken in (ours, theirs)]
    if not any(np.ptp(each) for each in counts):
        return float(counts[0][0] == counts[1][0])
    summaries = [value for each in counts for value in (each.mean(), each.std(ddof=1), len(each))]
    return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)


def holm(p: np.ndarray) -> np.ndarray:
    order, adjusted = p.argsort(), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted
