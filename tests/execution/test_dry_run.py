import shutil
from pathlib import Path

import rsbench


def test_a_dry_run_writes_nothing_and_then_lists_only_what_is_left(cli, project):
    assert "attacks of a shard" in cli(*project, "--dry-run") and not Path("out").exists()
    settings = {"model": "net.py:mine", "weights": "net.pt", "data": "data.npz", "eps": "0:0.2", "out": "out"}
    expected = rsbench.estimate("attack", **settings, queries=100).work["passes"].sum()
    spent = rsbench.attack(**settings, queries=100).cost[["forwards", "backwards"]].to_numpy().sum()
    assert 1 / 3 < expected / spent < 3
    assert "Nothing is left" in cli("attack", "--out", "out", "--dry-run")
    assert "1 attack of a shard" in cli("attack", "--out", "out", "--queries", "50", "--dry-run")
    assert "the checks" in cli("audit", "--out", "out", "--dry-run", "--strict")
    assert "4 scores at 7 ε" in cli("uncertainty", "--out", "out", "--dry-run")


def test_a_dry_run_counts_the_training_and_budgeting_that_a_stage_needs(cli, trained_run):
    work = rsbench.estimate("run", model="rsnn,lb-bnn", epochs=3, limit=8).work
    trained = work[work["stage"] == "train"].set_index("model")["passes"]
    assert sorted(trained.index) == ["cnn", "lb-bnn", "rsnn", "surrogate"] and trained["cnn"] == 2 * 3 * 1295
    assert set(work["stage"]) == {"train", "budget", "attack", "audit", "uncertainty", "report"}
    assert "cnn" in cli("budget", "--dry-run") and not Path("runs").exists()
    shutil.copytree(trained_run, "out")
    assert "Nothing is left" in cli("train", "--out", "out", "--dry-run")
    assert rsbench.estimate("train", out="out", seeds="0,1", model="rsnn").work["seed"].dropna().tolist() == [1]
