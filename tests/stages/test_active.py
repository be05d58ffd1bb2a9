import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pretend import pretend

import rsbench
from rsbench.attacks.deployed import DeployedModel
from rsbench.core.compute import Batcher
from rsbench.core.domain import Domain
from rsbench.data.named import load_digits
from rsbench.data.pools import joined, repeated
from rsbench.runners.checkpoints import CheckpointCache
from rsbench.training.registry import COMPETITORS
from rsbench.uq.acquisition import acquire

SMALL = {"backbone": "mlp", "epochs": 10, "learning_rate": 0.01, "budget": 35, "pool": 200, "limit": 100, "out": "out"}


@pytest.fixture
def trainings(monkeypatch):
    """The rows of the data that each training saw."""
    seen, trainer = [], CheckpointCache.trainer

    def watched(self, model, train, *others):
        seen.append(train.index.tolist())
        return trainer(self, model, train, *others)

    monkeypatch.setattr(CheckpointCache, "trainer", watched)
    return seen


def test_every_strategy_that_applies_runs_from_the_same_start(cli):
    flags = [
        part
        for name, value in (SMALL | {"budget": 25, "epochs": 2}).items()
        for part in (f"--{name.replace('_', '-')}", value)
    ]
    assert "vacuity+diverse" in cli("active", *flags, "--dry-run") and not Path("out").exists()
    assert "to 95%" in cli("active", *flags)
    table = pd.read_csv("out/active.csv")
    assert [*table] == ["model", "seed", "strategy", "labels", "accuracy"] and set(table["labels"]) == {20, 25}
    scores = "entropy", "margin", "vacuity", "mutual_information"
    assert set(table["strategy"]) == {"random", *scores, *(f"{name}+diverse" for name in scores)}
    assert table.query("labels == 20")["accuracy"].nunique() == 1


def test_labels_only_grow_and_a_larger_budget_resumes(trainings):
    rsbench.active(**SMALL, strategy="entropy+diverse")
    assert [len(set(rows)) for rows in trainings] == [20, 30, 35] and trainings[2][:30] == trainings[1]
    longer = rsbench.active(**SMALL | {"budget": 50})
    assert [len(rows) for rows in trainings[3:]] == [40, 50]
    assert longer.active.equals(rsbench.active(**SMALL | {"budget": 50, "out": "b"}, strategy="entropy+diverse").active)


def test_the_whole_pool_can_be_labelled():
    result = rsbench.active(**SMALL | {"pool": 33, "budget": 33, "initial": 1}, strategy="margin+diverse")
    assert result.active["labels"].iloc[-1] == 33


def test_focal_sets_and_validation_read_no_label_that_was_not_bought(trainings, monkeypatch):
    assemble, sizes = COMPETITORS["lb-bnn"].assemble, []

    def watched(self, parts, train, validation, batcher):
        sizes.append((len(train), len(validation)))
        assemble(self, parts, train, validation, batcher)

    monkeypatch.setattr(COMPETITORS["lb-bnn"], "assemble", watched)
    result = rsbench.active(**SMALL | {"budget": 20}, model="rsnn,lb-bnn", strategy="credal_width,vacuity")
    assert len({tuple(rows) for rows in trainings}) == 1 and sizes == [(20, 20)]
    assert result.active[["model", "strategy"]].to_numpy().tolist() == [["rsnn", "credal_width"], ["lb-bnn", "vacuity"]]


def test_diversity_passes_over_copies_and_no_strategy_reads_the_pools_labels(trained_run, digits):
    deployed = DeployedModel(rsbench.load_model(trained_run, "cnn"), 1, Batcher(128), digits[0][:4])
    pool = repeated(load_digits().test, 5, Domain())
    plain, diverse = (acquire(deployed, pool, name, 20, 0) for name in ("entropy", "entropy+diverse"))
    assert len((plain // 5).unique()) <= 10 and len((diverse // 5).unique()) >= 19
    entropy = deployed.model.predict(pool.images()).uncertainty["entropy"]
    assert set(plain.tolist()) == set(entropy.topk(20).indices.tolist())
    assert torch.equal(acquire(deployed, replace(pool, labels=0 * pool.labels), "entropy+diverse", 20, 0), diverse)


def test_joined_splits_keep_each_image_with_its_label():
    test, order = load_digits().test, np.array([7, 0, 9, 3, 4])
    both = joined(test[:4], test[4:10])[order]
    assert torch.equal(both.images(), test[order].images() / 255) and torch.equal(both.labels, test[order].labels)


def test_filters_of_pseudo_labels_accept_equal_numbers_and_are_counted_rightly(trainings):
    table = rsbench.active(**SMALL | {"budget": 40, "epochs": 30}, strategy="random", pseudo_labels=True).pseudo_labels
    assert table.groupby("filter")["accepted"].agg(list).to_dict() == {
        "none": [0],
        "top_probability": [48, 96, 144],
        "vacuity": [48, 96, 144],
    }
    table = table[1:]
    assert [len(rows) for rows in trainings[-6:]] == [*(40 + table["accepted"])]
    np.testing.assert_allclose(table["ood_let_in"] * 80, table["ood_among_accepted"] * table["accepted"])
    assert (table["label_accuracy"] > 0.75).all() and Path("out/pseudo_labels.csv").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"budget": 201}, "larger than the pool"),
        ({"budget": 10}, "labels at the start"),
        ({"strategy": "credal_width"}, "strategy for edl"),
        ({"strategy": "vacuity", "model": "edl,cnn"}, "strategy for cnn"),
        ({"model": "net.py:mine"}, "trains its models"),
        ({"model": "cnn", "pseudo_labels": True}, "evidential"),
        ({"pseudo_labels": True, "budget": 200}, "too little of the pool"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, cause):
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.active(**SMALL | change)
    assert not Path("out").exists()


def test_select_lists_the_unclear_images_of_a_folder_once_each(cli, trained_run, digits):
    shutil.copytree(trained_run, "out")
    Path("new/sub").mkdir(parents=True)
    x = digits[0][:, 0]
    images = {f"new/{k}.png": x[k] for k in range(60)} | {
        f"new/sub/blend{k}.png": x[k : k + 9].mean(0) for k in range(5)
    }
    for name, image in images.items():
        Image.fromarray((image * 255).byte().numpy()).save(name)
    table = rsbench.predict(["new", "new/0.png"], out="out", select=5, strategy="entropy", model="edl")
    every = rsbench.predict("new", out="out", model="edl", score="entropy")
    assert [*table["file"]] == [*every.nlargest(5, "entropy")["file"]] and table["file"].str.contains(
        "blend"
    ).sum() >= 3
    listed = [line for line in cli("predict", "new", "--out", "out", "--select", 65).splitlines() if line in images]
    assert sorted(listed) == sorted(images)
    assert "there are 65 samples" in cli("predict", "new", "--out", "out", "--select", 66, status=2)


@pytest.mark.slow
def test_every_competitor_learns_actively_also_on_a_gpu():
    models = [name for name in COMPETITORS if name != "prior-net"]
    settings = SMALL | {"budget": 25, "epochs": 2, "pool": 100, "limit": 20, "draws": 2, "bfloat16": False}
    with pretend():
        result = rsbench.active(**settings, model=models, strategy="margin+diverse", device="cuda")
        filters = rsbench.active(**settings, model="edl", pseudo_labels=True, device="cuda").pseudo_labels
    assert result.active.groupby("model")["labels"].max().to_dict() == dict.fromkeys(models, 25) and len(filters) == 7
