"""The attack on each OoD score beside 1,000 queries of Square, on a network of a run folder.

    python -m benchmarks.strength.scores runs/cifar10-scores --ood svhn

``gradients`` is the attack without its own phases of random search. Lower is stronger.
"""

from unittest import mock

import rsbench
from benchmarks.support import harness
from rsbench.attacks.square import WHOLE
from rsbench.data.dataset import as_pixels
from rsbench.data.load import load_dataset
from rsbench.uq.attack import ScoreAttack

SCORES, QUERIES, TRAINING = ["maxlogit", "knn", "vim", "react", "ash", "rmds"], 1000, 10_000


def square_alone(self, classes):
    if self.goal.aim.name == "ood":
        for search, rows, columns in self._on_scores(self._open()):
            self._submit(rows, search.square(None, QUERIES, WHOLE), columns)


def only(**methods):
    nothing = {"_probe": lambda _: None, "_leave_local_optima": lambda _: None}
    return mock.patch.multiple(ScoreAttack, **nothing | methods)


def main():
    flags = harness.parser(__doc__)
    flags.add_argument("run")
    flags.add_argument("--model", default="cnn")
    flags.add_argument("--ood", default="svhn")
    flags.add_argument("--eps", default="1/255")
    flags.add_argument("--count", type=int, default=40)
    flags = flags.parse_args()
    data, model = load_dataset(flags.cifar10, flags.data_root), rsbench.load_model(flags.run, flags.model)
    ood = as_pixels(load_dataset(flags.ood, flags.data_root, False).test[: flags.count].images())
    test, train = data.test[: flags.count], data.train[:TRAINING]
    given = {"ood": ood, "train": (train.images(), train.labels), "score": SCORES}
    no_ascent = mock.patch("rsbench.uq.attack._Search.ascend", lambda search, start, *_: start)
    with only():
        gradients = rsbench.uncertainty(model, test.images(), test.labels, flags.eps, **given)
    with only(_follow_classes=square_alone), no_ascent:
        square = rsbench.uncertainty(model, test.images(), test.labels, flags.eps, **given)
    rows = []
    for score in SCORES:
        ours, theirs = (found.ood[found.ood["score"] == score]["auroc"] for found in (gradients, square))
        values = [found.scores.query("aim == 'ood'")[score].to_numpy() for found in (gradients, square)]
        row = {"model": flags.model, "score": score, "eps": flags.eps, "n": flags.count, "clean": ours.iloc[0]}
        row |= {"gradients": ours.iloc[1], "square": theirs.iloc[1]}
        rows.append(row | {"samples_where_square_wins": int((values[1] < values[0]).sum())})
    print(harness.write(flags, "scores", rows))


if __name__ == "__main__":
    main()
