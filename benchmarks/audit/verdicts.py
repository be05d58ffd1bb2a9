"""The audit's verdicts, over three seeds, on honest networks and on RS-NNs that do and do not saturate."""

from pathlib import Path

import pandas as pd
import torch

import rsbench
from benchmarks.support import harness
from benchmarks.support.harness import Case
from rsbench.data.dataset import as_pixels
from rsbench.models.random_sets import CLIP

HONEST = (
    Case("mnist_wk17a", "linf", "0.1", 500),
    Case("mnist_trades_smallcnn", "linf", "0.3", 200),
    Case("cifar10_cnn_a_adv", "linf", "2/255", 500),
    Case("cifar10_plain", "linf", "1/255", 200),
)
SEEDS, IMAGES, BRIEF_EPOCHS = (0, 1, 2), 200, 2
COLUMNS = ["model", "seed", "eps", "n", "verdict", "cause", "reported_accuracy", "corrected_accuracy"]


class BetP(torch.nn.Module):
    """An RS-NN as a stranger might hand it in. ``clipped`` bounds its beliefs, as the published loss does."""

    def __init__(self, rsnn, clipped):
        super().__init__()
        self.backbone, self.head, self.clipped = rsnn.backbone, rsnn.head, clipped

    def forward(self, x):
        beliefs = self.head(self.backbone(x)).sigmoid()
        masses = self.head.signed_masses(beliefs.clamp(CLIP, 1 - CLIP) if self.clipped else beliefs).relu()
        masses = torch.cat([masses, (1 - masses.sum(1, keepdim=True)).relu()], 1)
        return self.head.pignistic(masses / masses.sum(1, keepdim=True))


def cases(flags):
    for case in HONEST:
        yield case.network, *harness.load(flags, case.network, case.n), case.eps
    test = harness.dataset(flags, "mnist").test[:IMAGES]
    images, brief = (as_pixels(test.images()), test.labels), flags.cache / "brief"
    training = {"data": flags.mnist, "data_root": flags.data_root, "train_limit": 20_000, "epochs": BRIEF_EPOCHS}
    rsbench.train(out=brief, model="rsnn", method="confusion", limit=IMAGES, **training)
    rsnn = rsbench.load_model(flags.run, "rsnn")
    models = {
        "cnn": rsbench.load_model(flags.run, "cnn"),
        "rsnn": rsnn,
        "rsnn as BetP, clipped": BetP(rsnn, clipped=True),
        "rsnn as BetP, unclipped": BetP(rsnn, clipped=False),
        f"rsnn after {BRIEF_EPOCHS} epochs": rsbench.load_model(brief, "rsnn"),
    }
    for name, model in models.items():
        for eps in ("0.12", "0.3"):
            yield name, model, *images, eps


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/mnist"), help="a finished run on MNIST")
    flags, tables = parser.parse_args(), []
    for name, module, x, y, eps in cases(flags):
        audit = rsbench.audit(module, x, y, eps, name=name, seeds=SEEDS, out=flags.cache / "verdicts")
        print(audit, flush=True)
        failed = audit.checks.query("status == 'fail'").groupby("seed")["check"].agg(" ".join)
        tables.append(audit.verdicts[COLUMNS].assign(failed_checks=audit.verdicts["seed"].map(failed)))
    harness.report(flags, "verdicts", pd.concat(tables))
