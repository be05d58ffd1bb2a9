"""Does the epistemic variance shrink as the data grow? On y = x³ + N(0, 3²), with x uniform in [−4, 4]."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.support import harness
from rsbench.core.seeds import seeded
from rsbench.pipeline.planning import open_request
from rsbench.regression.competitors import REGRESSORS
from rsbench.regression.training import RegressionRecipe, fit
from rsbench.report.figures import canvas, rendered

SIZES, MODELS, NOISE = (100, 1000, 10_000), ("nig", "ensemble"), 3.0
GRID = torch.linspace(-4, 4, 161)[:, None]


def variances(name, n, seed):
    """At each point of the grid, in the target's units: the two variances, and the squared error of the mean."""
    kind, defaults = REGRESSORS[name], vars(open_request("regress", forget=True).settings)
    with seeded(seed):
        x = 8 * torch.rand(n, 1) - 4
        y = x[:, 0] ** 3 + NOISE * torch.randn(n)
        model = kind(1, kind.options_type())
        recipe = RegressionRecipe(None, defaults["train_batch_size"], defaults["learning_rate"])
        fit(model, x, (y - y.mean()) / y.std(), recipe)
    found = model.predictive(model(GRID).double())
    error = (found.mean * y.std() + y.mean() - GRID[:, 0] ** 3).square()
    return {"epistemic": found.epistemic * y.var(), "aleatoric": found.aleatoric * y.var(), "squared_error": error}


def figure(table):
    titles = {"epistemic": "epistemic variance", "aleatoric": "aleatoric variance (true: 9)"}
    with canvas(9, 3.4) as page:
        axes = page.subplots(1, 3, sharey=True)
        for axis, (column, title) in zip(axes, (titles | {"squared_error": "(mean − x³)²"}).items(), strict=True):
            for place, (model, rows) in enumerate(table.groupby("model")):
                axis.scatter(rows["n"] * (1 + 0.06 * place), rows[column], s=8, alpha=0.5)
                axis.plot(rows.groupby("n")[column].median(), label=model)
            axis.set(xscale="log", yscale="log", xlabel="training points", title=title)
            axis.xaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_major_formatter("{x:g}")
            axis.grid(alpha=0.25)
        axes[1].axhline(NOISE**2, color="black", linewidth=0.8, linestyle=":")
        page.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=2)
        page.suptitle("Medians over x in [−4, 4]; a dot for each seed, and a line through their median")
        return rendered(page)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.set_defaults(out=Path("results/uci-regression"))
    flags = parser.parse_args()
    rows = [
        {"model": name, "n": n, "seed": seed}
        | {kind: float(np.median(values)) for kind, values in variances(name, n, seed).items()}
        for name in MODELS
        for n in SIZES
        for seed in range(flags.seeds)
    ]
    harness.report(flags, "cubic", rows)
    (flags.out / "cubic.png").write_bytes(figure(pd.DataFrame(rows)))
