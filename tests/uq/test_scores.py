import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import QUICK
from sklearn.metrics import roc_auc_score
from toys import COMPETITORS, Around

import rsbench
from rsbench.data.dataset import as_pixels
from rsbench.data.named import load_digits
from rsbench.data.protocols import with_long_tail
from rsbench.data.unlabelled import STAND_IN, load_ood
from rsbench.uq import metrics

NEW = ["maxlogit", "knn", "vim", "react", "ash", "rmds"]


@pytest.fixture(scope="module")
def images():
    """(training images, their labels, OoD images)."""
    data = load_digits()
    return as_pixels(data.train.images()), data.train.labels, as_pixels(load_ood(STAND_IN, Path(), data).split.images())


def aurocs(result, eps=0):
    return result.ood[result.ood["eps"] == eps].set_index("score")["auroc"]


def test_each_auroc_is_that_of_pytorch_ood(net, images):
    peer = pytest.importorskip("pytorch_ood.detector")
    (train, labels, ood), test = images, load_digits().test
    x, body, head = as_pixels(test.images()), net[:-1].requires_grad_(False), net[-1].requires_grad_(False)
    features, both = body(train), torch.cat([x, ood])
    maps = {"backbone": lambda x: body(x)[:, :, None, None], "head": lambda maps: head(maps.flatten(1))}
    theirs = {
        "maxlogit": peer.MaxLogit(net),
        "knn": peer.KNN(body).fit_features(features, labels),
        "vim": peer.ViM(body, 108, head.weight, head.bias).fit_features(features, labels),
        "react": peer.ReAct(**maps).fit_feature_maps(features, labels),
        "ash": peer.ASH(**maps),
        "rmds": peer.RMD(lambda x: body(x)).fit_features(features, labels),
    }
    expected = {name: roc_auc_score(torch.arange(len(both)) >= len(x), one(both)) for name, one in theirs.items()}
    for model in (net, Around(net, after=lambda z: z.softmax(1))):
        found = aurocs(rsbench.uncertainty(model, x, test.labels, 0, ood=ood, train=(train, labels), score="all"))
        wanted = {name: area for name, area in expected.items() if model is net or name != "maxlogit"}
        assert found.drop(found.index.difference(NEW)).to_dict() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("score", NEW)
def test_gradients_push_each_score_further_than_a_thousand_queries(net, digits, images, score):
    (train, labels, ood), (x, y) = images, digits
    given = {"ood": ood[:16], "train": (train, labels), "score": score}
    table = rsbench.uncertainty(net, x[:16], y[:16], 0.03, **given).scores.query("data == 'ood'")
    clean, attacked = (table[table["aim"] == aim][score].to_numpy() for aim in ("clean", "ood"))
    corners = ood[:16, None] + 0.03 * torch.randn(16, 1000, 1, 8, 8).sign()
    drawn = rsbench.uncertainty(net, x[:16], y[:16], 0, **given | {"ood": corners.clamp(0, 1).flatten(0, 1)}).scores
    lowest = drawn.query("data == 'ood'")[score].to_numpy().reshape(16, -1).min(1)
    floor = drawn.query("data == 'test'")[score].min()  # an attack stops there
    assert (attacked <= np.maximum(lowest, floor)).all() and (attacked < clean).any()


def test_every_competitor_has_the_scores_of_features_and_the_default_is_unchanged(trained_run):
    shutil.copytree(trained_run, "run")
    assert not {*rsbench.uncertainty(out="run", eps=0).ood["score"]} & {*NEW}
    found = rsbench.uncertainty(out="run", eps=0, score="all", headline_score="vacuity")
    offered = found.ood.groupby("model")["score"].agg(set)
    assert all(offered[name] >= {"knn", "rmds", "mahalanobis", "maxlogit"} for name in COMPETITORS)
    assert all(offered[name] >= {*NEW} for name in ("cnn", "rsnn", "edl")) and "vim" not in offered["ensemble"]
    assert found.ood.query("score == 'mahalanobis'")["auroc"].min() > 0.7
    assert found.ood.groupby("model")["headline"].first()[["cnn", "edl"]].tolist() == ["entropy", "vacuity"]
    assert ["edl", "vacuity"] in (line.split()[:2] for line in str(found).splitlines())


class Centre:
    def fit(self, features, labels):
        self.centre = features.mean(0).numpy()

    def __call__(self, outputs, features):
        return np.linalg.norm(features.numpy() - self.centre, axis=1)


def length(outputs, features):
    return -features.norm(dim=1)


def test_the_first_score_is_the_headline_and_a_reversed_one_is_named(net, digits):
    def confidence(outputs):
        return outputs.softmax(1).amax(1)

    x, y = digits
    labels = y.where(net(x).softmax(1).amax(1).argsort().argsort() >= 10, (y + 1) % 10)
    found = rsbench.uncertainty(net, x, labels, 0, ood=1 - x, score=["msp", confidence])
    assert set(found.ood["headline"]) == {"msp"}
    assert sum("confidence is lower on wrong answers" in note for note in found.notes) == 1


def test_a_users_scores_join_those_of_competitors_and_verify(trained_run):
    shutil.copytree(trained_run, "run")
    own = [lambda outputs: -outputs.amax(1), length, Centre]
    settings = {"model": "rsnn,bnn", "eps": 0.05, "limit": 8, "effort": "quick", "save_adversarial": True}
    found = rsbench.uncertainty(out="run", score=["maxlogit", *own], headline_score="Centre", **settings)
    table = found.scores.set_index(["aim", "data"]).sort_index()
    assert np.allclose(table.loc["clean", "score"], table.loc["clean", "maxlogit"])
    for name in ("score", "length", "Centre"):
        assert table.loc["ood", name].mean() < table.loc[("clean", STAND_IN), name].mean()
    assert set(found.ood["headline"]) == {"Centre"} and len(pd.read_csv("run/scores.csv")) == len(table)
    assert rsbench.verify("run", score=own).ok
    with pytest.raises(rsbench.InputError, match="passed from Python"):
        rsbench.uncertainty(out="run")


def test_a_users_model_takes_several_scores_and_an_edited_one_is_measured_again(net, digits, images):
    x, y = digits
    given = {"ood": images[2][:50], "train": images[:2], "out": "out"}
    found = rsbench.uncertainty(net, x, y, 0, score=[lambda z: -z.amax(1), lambda z: z.amax(1), length], **given)
    assert aurocs(found)["score"] == pytest.approx(1 - aurocs(found)["score_2"])
    assert np.allclose(found.scores.query("data == 'test'")["score_2"], net(x).amax(1).detach(), atol=1e-4)
    for sign in (1, -1):
        score = aurocs(
            rsbench.uncertainty(net, x, y, 0, score=lambda z, features, s=sign: s * features.norm(dim=1), **given)
        )
        assert (score["score"] == pytest.approx(aurocs(found)["length"])) == (sign < 0)


def test_oscr_is_the_area_under_its_curve():
    inside, outside = np.random.default_rng(0).normal([[0], [1]], size=(2, 200))
    right = np.arange(200) % 4 > 0
    curve = [(right & (inside < limit)).mean() for limit in outside]
    assert metrics.oscr(inside, right, outside) == pytest.approx(np.mean(curve))


def test_unknown_classes_are_in_no_training_and_a_long_tail_is_reported_by_thirds(cli):
    settings = QUICK | {"model": "rsnn", "limit": 90, "eps": "0,0.05", "attack": "margin", "skip": "audit"}
    found = rsbench.run(unknown=[0, 9], imbalance=20, effort="quick", score="entropy", out="out", **settings)
    assert rsbench.load_model("out", "rsnn").n_classes == 8 and {*found.classes["class"]} == {*"12345678"}
    ood = found.uncertainty.ood
    assert (
        {*ood["ood"]} == {"unknown-classes"}
        and (ood["oscr"] < ood["auroc"] + 0.1).all()
        and "OSCR" in str(found.uncertainty)
    )
    clean, scores = found.long_tail.query("eps == 0").set_index("group"), found.uncertainty.long_tail.query("eps == 0")
    assert clean["n"].sum() == 90 and clean["accuracy"]["frequent"] > clean["accuracy"]["rare"] + 0.1
    assert scores["accuracy"].tolist() == clean["accuracy"].tolist()
    assert all(word in Path("out/report.html").read_text() for word in ("OSCR", "frequent"))
    assert "Unknown class for --unknown 'ten'" in cli("train", "--unknown", "ten", status=2)
    assert "two known classes" in cli("train", "--unknown", "0,1,2,3,4,5,6,7,8", status=2)
    assert "no training sample of the class '8'" in cli("train", "--imbalance", 500, status=2)


def test_the_classes_thin_out_exponentially():
    train = load_digits().train
    counts = with_long_tail(train, train, [*"0123456789"], 100)[0].labels.bincount()
    largest = int(train.labels.bincount().max())
    assert counts[1:].tolist() == [int(largest * 100 ** (-k / 9)) for k in range(1, 10)]
