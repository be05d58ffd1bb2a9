from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pretend import pretend

import rsbench
from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.core.compute import Batcher
from rsbench.core.domain import Domain
from rsbench.data.regression import load_regression
from rsbench.regression.attack import deviate
from rsbench.regression.competitors import REGRESSORS
from rsbench.tasks import REGRESSION
from rsbench.threats import Linf, ThreatGrid

SMALL = {"data": "line.csv", "target": "y", "splits": 1, "epochs": 40, "eps": 0, "steps": 4, "out": "out"}


@pytest.fixture(autouse=True)
def line():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.uniform(0, 10, 400), "b": random.uniform(-1, 1, 400)})
    table["y"] = 1e4 + 30 * table["a"] - 100 * table["b"] + random.normal(0, 5, 400)
    table.to_csv("line.csv", index=False)
    return table


def measured(result):
    return result.regression.set_index(["metric", "eps", "model"])["value"].sort_index()


def test_every_model_finds_the_noise_in_the_targets_units_and_the_attack_finds_the_slope():
    result = rsbench.regress(**SMALL | {"eps": "0.1", "test_share": 0.5, "epochs": 150})
    found = measured(result)
    assert [*pd.read_csv("out/regression.csv")] == ["dataset", "model", "split", "eps", "metric", "value"]
    assert found["rmse", 0].between(4.3, 6.5).all() and found["coverage95", 0].between(0.85, 1).all()
    assert found["nll", 0].between(2.9, 3.6).all()  # log(5·√(2πe)) = 3.03
    assert found["rmse", 0.1].between(51, 57).all()  # 0.1·(30·10 + 100·2), and the mean absolute noise
    assert (found["coverage95", 0.1] < 0.05).all()
    rows = result.rows.query("model == 'nig'")
    assert np.sqrt(((rows["mean"] - rows["target"]) ** 2).mean()) == pytest.approx(found["rmse", 0, "nig"])
    assert rows["target"].between(rows["low95"], rows["high95"]).mean() == found["coverage95", 0, "nig"]


@pytest.mark.parametrize("name", REGRESSORS)
def test_the_attack_reaches_what_a_dense_search_does(name):
    kind, x, y = REGRESSORS[name], torch.rand(30, 2), torch.randn(30).double()
    deployed = DeployedModel(kind(2, kind.options_type()).eval(), 1, Batcher(8192))
    goal, grid = REGRESSION.goal(deployed, x, y), ThreatGrid(Linf, (Fraction(1, 2),), Domain.of("table"))
    arguments = grid, AttackConfig(20), torch.Generator().manual_seed(0)
    found = run_attack(Attack("deviate", deviate, goal=goal), deployed, x, y, *arguments).values[:, 0]
    offsets = torch.cartesian_prod(*2 * [torch.linspace(-0.5, 0.5, 21)])
    dense = goal.evaluate(deployed, (x + offsets[:, None]).flatten(0, 1), y.repeat(len(offsets)), (0, 1))
    ratios = found / dense.view(-1, 30, 2).amax(0)
    assert ratios.mean(0).min() > 0.995 and ratios.max() < 1.02


def test_the_splits_are_the_standard_ones():
    np.random.seed(1)
    orders = [np.random.choice(range(400), 400, replace=False) for _ in range(3)]
    assert load_regression("line.csv", "y", (), None).split(2, 0.1).test_rows.tolist() == orders[2][360:].tolist()


def test_no_test_row_reaches_the_training_and_stored_weights_are_not_trained_again(line, monkeypatch):
    first = rsbench.regress(**SMALL, model="nig")
    line.loc[first.rows["index"], "y"] += 1000
    line.to_csv("line.csv", index=False)
    monkeypatch.setattr("rsbench.stages.regress.fit", None)
    again = rsbench.regress(**SMALL | {"eps": 0.01})
    assert again.rows["mean"].equals(first.rows["mean"]) and measured(again)["rmse", 0, "nig"] > 900
    assert "Nothing is left" in str(rsbench.estimate("regress", out="out"))


def test_bare_it_takes_the_diabetes_data_and_a_settings_file_has_the_flags_names(cli):
    Path("s.toml").write_text('model = ["nig"]\nsplits = 2\nepochs = 5\n[options.nig]\npenalty = 0.1\n')
    assert "2 splits" in cli("regress", "--config", "s.toml", "--dry-run") and not Path("runs").exists()
    assert "standard error of 2 splits" in cli("regress", "--config", "s.toml", "--eps", "0.1", "--norm", "l2")
    assert set(pd.read_csv("runs/diabetes/regression.csv")["eps"]) == {0, 0.1}
    assert "Traceback" not in cli("report", "runs/diabetes", status=2)


def test_a_grid_of_settings_gives_an_ablation():
    study = rsbench.regress(**SMALL | {"model": "gaussian", "epochs": [1, 40]})
    rmse = study.table.query("metric == 'rmse'").set_index("epochs")["mean"]
    assert rmse["40"] < rmse["1"] / 3 and "rmse" in str(study)


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({"y": "cat"}, {}, "holds text"),
        ({"y": lambda t: t["y"].mask(t.index == 5)}, {}, "row 7, column 'y'.*missing"),
        ({"a": lambda t: t["a"].mask(t.index == 5)}, {}, "row 7, column 'a'.*missing"),
        ({"y": 3.0}, {}, "is constant"),
        ({"y": lambda t: (t.index == 0) * 1.0}, {"splits": 40}, "constant in the training rows of split"),
        ({}, {"target": None}, "`target`"),
        ({}, {"data": "diabetes"}, "Give that as `data`"),
        ({}, {"model": "edl"}, "Choose from nig"),
        ({}, {"splits": 0}, "^`splits`"),
        ({}, {"test_share": 0.999}, "`test_share` leaves"),
        ({}, {"backbone": "mlp"}, "setting of regress"),
        ({}, {"options": {"nig": {"lambda": 1}}}, "options.nig.lambda"),
    ],
)
def test_bad_input_is_refused_before_any_work(line, change, settings, cause):
    line.assign(**change).to_csv("line.csv", index=False)
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.regress(**SMALL | settings)
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_it_runs_on_a_gpu(device):
    settings = SMALL | {"epochs": 2, "eps": 0.1}
    with pretend(device):
        found = measured(rsbench.regress(**settings, device=device))
    np.testing.assert_allclose(found, measured(rsbench.regress(**settings | {"out": "cpu"})), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.draws
def test_workers_give_the_same_table():
    settings = SMALL | {"model": "nig", "splits": 2, "epochs": 2, "eps": 0.1}
    spread = rsbench.regress(**settings, workers=2)
    assert spread.regression.equals(rsbench.regress(**settings | {"out": "alone"}).regression)
    assert Path("out/figures/regression_by_eps.png").stat().st_size


def test_whole_numbers_stay_whole_unless_they_are_freed():
    rooms = np.arange(60) % 6
    pd.DataFrame({"rooms": rooms, "price": 2 * rooms + np.arange(60) / 600}).to_csv("flats.csv", index=False)
    settings = {"data": "flats.csv", "target": "price", "model": "nig", "epochs": 5, "splits": 1, "eps": "0.1,0.2"}
    whole, real = (
        rsbench.regress(**settings, real=real).regression.query("metric == 'rmse'")["value"].tolist()
        for real in ((), "rooms")
    )
    assert whole[0] == whole[1] < whole[2] and real[0] == whole[0] < real[1]
