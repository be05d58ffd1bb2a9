"""Checks the run's AUROC under attack with Square, which asks only for the entropy and takes no gradient."""

import argparse
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

import rsbench
from rsbench.data.dataset import as_pixels
from rsbench.data.load import data_name, load_dataset

IMAGES, QUERIES, EPS = 500, 2000, 0.3


def entropy(model, x):
    return model.predict(torch.as_tensor(x)).uncertainty["entropy"]


def least_entropy(model, x):
    """To Square this is a model with two classes, whose lead of the first, 1 + the entropy, it tries to close."""

    def two_classes(points):
        lead = 1 + entropy(model, points)
        return torch.stack([lead, 0 * lead], dim=1).numpy()

    labels = torch.zeros(len(x), dtype=torch.long)
    return entropy(model, rsbench.perturb(two_classes, x, labels, EPS, "square", queries=QUERIES, output="logits").x)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--ood", nargs="+", default=["fashion-mnist", "kmnist"])
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    flags, rows = parser.parse_args(), []
    images = {
        data_name(source): as_pixels(load_dataset(source, flags.data_root, False).test[:IMAGES].images())
        for source in ("mnist", *flags.ood)
    }
    for row in pd.read_csv(flags.run / "ood.csv").query("eps == @EPS and score == 'entropy'").itertuples():
        model = rsbench.load_model(flags.run, row.model)
        scores = torch.cat([entropy(model, images["mnist"]), least_entropy(model, images[row.ood])])
        auroc = roc_auc_score(torch.arange(2 * IMAGES) >= IMAGES, scores)
        rows.append({"model": row.model, "ood": row.ood, "eps": EPS, "auroc": row.auroc, "black_box": round(auroc, 6)})
    pd.DataFrame(rows).to_csv(Path(__file__).with_name("black_box.csv"), index=False)
