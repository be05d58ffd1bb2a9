"""Attacks every score on the first OoD images, and ranks the pairs of model and score. It follows the clean run.

The attack needs only the lowest test scores, where it stops. So it is given just those test images, which spares
the attacks on the test samples. Its scores are then set against those of all test images.
"""

import argparse
from pathlib import Path

import pandas as pd

import rsbench
from rsbench.data.load import data_name, load_dataset
from rsbench.uq.metrics import auroc

IMAGES, EPS = 60, "1/255"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--ood", nargs="+", default=["cifar100", "svhn"])
    flags, rows = parser.parse_args(), []
    data, clean, areas = (
        load_dataset(flags.data),
        *(pd.read_csv(flags.run / name) for name in ("scores.csv", "ood.csv")),
    )
    ood = {data_name(one): load_dataset(one, for_training=False).test[:IMAGES].images() for one in flags.ood}
    train = data.for_training()[0]
    for model, own in areas.groupby("model"):
        test = clean[(clean["model"] == model) & (clean["data"] == "test")].reset_index()
        lowest = data.test[test[own["score"].unique()].idxmin().unique()]
        given = {"ood": ood, "train": (train.images(), train.labels), "score": "all", "effort": "quick"}
        network = rsbench.load_model(flags.run, model)
        found = rsbench.uncertainty(network, lowest.images(), lowest.labels, EPS, **given).scores
        for row in own.itertuples():
            measured = {"model": model, "score": row.score, "ood": row.ood, "clean": row.auroc}
            for aim, name in (("clean", "clean_on_those"), ("ood", "attacked")):
                outside = found.loc[(found["data"] == row.ood) & (found["aim"] == aim), row.score]
                area = auroc(test[row.score].to_numpy(), outside.to_numpy())
                measured[name] = area.value
            rows.append(measured | {"attacked_low": area.low, "attacked_high": area.high})
        pd.DataFrame(rows).round(4).to_csv(Path(__file__).with_name("ranking.csv"), index=False)
