"""How much further --effort thorough pushes the uncertainty figures of a run's competitors than standard does."""

import shutil
import tempfile
from pathlib import Path

import rsbench
from benchmarks.support import harness

SETTINGS = {"model": "cnn,rsnn,edl", "score": "entropy", "eps": "0.05,0.1,0.2", "limit": 100}


def measure(out, effort, ood):
    result = rsbench.uncertainty(out=out, effort=effort, ood=ood, **SETTINGS)
    others = result.calibration.query("eps > 0 and metric in ['wrong_accepted:entropy', 'coverage:probability']")
    table = others.pivot_table("value", ["model", "eps"], "metric").join(
        result.ood.set_index(["model", "eps"])["auroc"]
    )
    passes = result.cost.query("aim != 'clean'").groupby("model")[["forwards", "backwards"]].sum().sum(axis=1)
    return table.round(4).join(passes.rename("passes")).reset_index().assign(effort=effort).to_dict("records")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/mnist"), help="a run folder; it is left as it is")
    parser.add_argument("--ood", default="kmnist")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(flags.run, copy, dirs_exist_ok=True)
        rows = [row for effort in ("standard", "thorough") for row in measure(copy, effort, flags.ood)]
    harness.report(flags, "uncertainty_effort", rows)
