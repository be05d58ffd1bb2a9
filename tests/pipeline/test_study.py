"""Grids of settings, and repeated splits."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import rsbench
from rsbench.config.axes import combinations_of

SMALL = 'backbone = "mlp"\nepochs = 2\ntrain-limit = 200\nmethod = "confusion"\nlimit = 40\nlearning-rate = 0.01\n'


@pytest.mark.draws
def test_lists_make_a_grid_that_shares_its_work_and_gives_one_table(cli):
    Path("grid.toml").write_text(SMALL + 'model = ["cnn", "rsnn"]\nsets = [0, 3]\n[options.rsnn]\nalpha = [0, 0.5]')
    trained = re.findall(r"Training (\S+) \(", cli("train", "--config", "grid.toml", "--out", "out"))
    assert sorted(trained) == ["cnn", *["rsnn"] * 4] and Path("out/figures/ablation.png").exists()

    printed = cli("attack", "--out", "out", "--eps", "0,0.1", "--attack", "fgsm", "--save-adversarial")
    assert "Training" not in printed and printed.count("Attacking cnn") == 1
    table = pd.read_csv("out/ablation.csv").query("metric == 'accuracy:worst-case' and model == 'rsnn' and eps > 0")
    assert table[["sets", "rsnn.alpha"]].to_numpy().tolist() == [[0, 0], [0, 0.5], [3, 0], [3, 0.5]]
    cell = "out/cells/sets=3,rsnn.alpha=0.5"
    assert "none false" in cli("verify", "--out", cell) and "Training" not in cli("train", "--out", cell)
    assert "grid of runs" in cli("verify", "--out", "out", status=2)

    settings = {"sets": 3, "options": {"rsnn": {"alpha": 0.5}}, "eps": "0,0.1", "attack": "fgsm", "model": "rsnn"}
    alone = rsbench.attack(config="grid.toml", out="alone", **settings)
    assert table["mean"].iloc[-1] == pytest.approx(alone.accuracy["accuracy"].iloc[-1])


def test_a_grid_of_attacks_shows_each_runs_own_worst_case_in_any_order(project):
    settings = {"model": "net.py:mine", "weights": "net.pt", "data": "data.npz", "eps": "0.2", "out": "out"}
    rsbench.attack(**settings, attack="pgd")
    table = rsbench.attack(**settings, attack=[["pgd"], ["noise"]]).table.set_index(["metric", "attack"])["mean"]
    assert table["accuracy:worst-case", "noise"] == table["accuracy:noise", "noise"] > table["accuracy:pgd", "pgd"]
    assert not Path("out/accuracy.csv").exists()
    torch.save({name: 0 * value for name, value in torch.load("net.pt").items()}, "blank.pt")
    found = rsbench.attack(**settings | {"weights": ["net.pt", "blank.pt"]}, attack="noise")
    assert "blank.pt, mine: collapsed in 1 of 1" in str(found)


def test_splits_give_a_mean_and_a_deviation():
    Path("small.toml").write_text(SMALL)
    study = rsbench.uncertainty(config="small.toml", model="edl", splits=3, eps=0, out="out")
    each = [pd.read_csv(f"out/cells/split={k}/evidence.csv")["ood_auroc"].item() for k in range(3)]
    row = study.table.query("metric == 'ood_auroc:stand-in-letters:vacuity'").iloc[0]
    assert len(set(each)) == 3 and "±" in str(study)
    assert (row["runs"], row["mean"], row["std"]) == pytest.approx((3, pd.Series(each).mean(), pd.Series(each).std()))
    assert len(rsbench.estimate("train", out="out", splits=4).work.query("stage == 'train'")) == 1


@pytest.mark.parametrize(
    ("settings", "choices"),
    [
        ({"seeds": [0, 1], "eps": [0.1, 0.2], "add_set": [["a", "b"]], "resize": [32, 64]}, [{}]),
        ({"attack": [["pgd"], ["fgsm", "noise"]]}, [{"attack": ["pgd"]}, {"attack": ["fgsm", "noise"]}]),
        ({"options": {"rsnn": [{"alpha": 1}, {"beta": 1}]}}, [{"rsnn": {"alpha": 1}}, {"rsnn": {"beta": 1}}]),
    ],
)
def test_a_setting_that_takes_a_list_needs_a_list_of_lists(settings, choices):
    assert [cell.choice for cell in combinations_of(settings)] == choices


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"epochs": [1, 0]}, "`epochs` cannot be 0"),
        ({"epochs": [1, 1]}, "twice"),
        ({"options": {"rsnn": {"alpha": [1, -1]}}}, "alpha cannot be -1"),
        ({"options": {"rsnn": {"alpha": []}}}, "combinations"),
        ({"epochs": list(range(1, 50)), "sets": list(range(50))}, "to 1000 combinations"),
        ({"model": "cnn", "options": {"rsnn": {"alpha": [1, 2]}}}, "does not name"),
        ({"splits": 10**9}, "equal to 1000"),
        ({"splits": 2, "data": "data.npz", "model": "net.py:mine"}, "has a test split of its own"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(project, settings, cause):
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.attack(**settings)
    assert not Path("runs").exists()
