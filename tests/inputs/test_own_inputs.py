"""Inputs of any shape and range, models of any kind, and loaders."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import correct

import rsbench
from benchmarks.strength.trees_and_loaders import exact_for_tree

QUICK = {"attack": "adaptive", "effort": "quick"}


def linear_case(shape, n=40):
    """Features of many sizes, some near their bounds. The first has equal bounds, and the second is named as fixed."""
    size = int(np.prod(shape))
    low, high = -5 - 10 * torch.rand(size), 5 + 100 * torch.rand(size)
    x = torch.randn(n, size).mul(6).clamp(low, high)
    low[0] = high[0] = 0
    model = nn.Sequential(nn.Flatten(), nn.Linear(size, 3)).requires_grad_(False)
    return model, x.view(n, *shape), model(x).argmax(1), low.view(shape), high.view(shape)


def exact(model, x, y, low, high, eps, norm):
    """The best step against a linear margin: the corner in L∞, and in L2 the clipped ray, by bisection."""
    x, weights = x.flatten(1).double(), model[1].weight.double()
    room = [(limit.flatten() - x)[:, None].index_fill(2, torch.tensor([0, 1]), 0) for limit in (low, high)]
    towards, scores = weights - weights[y][:, None], model(x.float()).double()
    step = (eps * towards.sign()).clamp(*room)
    if norm == "l2":
        least, most = torch.zeros(len(x), 3, 1).double(), torch.full((len(x), 3, 1), 1e6).double()
        for _ in range(60):
            step = (towards * (middle := (least + most) / 2)).clamp(*room)
            is_long = step.norm(dim=2, keepdim=True) > eps
            least, most = least.where(is_long, middle), middle.where(is_long, most)
    return int((((towards * step).sum(2) + scores - scores.gather(1, y[:, None])).amax(1) <= 0).sum())


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("shape", [(9,), (2, 12), (1, 4, 5), (2, 2, 3, 3)])
def test_linear_models_of_each_shape_give_the_closed_form(shape, norm):
    model, x, y, low, high = linear_case(shape)
    grid = [0.3, 1.5] if norm == "linf" else [1.5, 5]
    results = rsbench.evaluate(model, x, y, grid, bounds=(low, high), fixed=[1], norm=norm.title(), attack="adaptive")
    assert correct(results) == [exact(model, x, y, low, high, eps, norm) for eps in grid]
    assert correct(results)[0] > correct(results)[1] and "feature 0, feature 1" in str(results)
    points = results.adversarial()
    assert torch.equal(points.flatten(1)[:, :2], x.flatten(1)[:, :2])
    assert (model(points).argmax(1) == y).float().mean() == pytest.approx(results.robust_accuracy)
    assert int((model(results.adversarial(grid[0])).argmax(1) == y).sum()) == correct(results)[0]


@pytest.mark.parametrize("unit", [1e-7, 1e4])
def test_the_figure_does_not_depend_on_the_unit(unit):
    model, x, y, *_ = linear_case((9,))
    plain = rsbench.evaluate(model, x, y, 1, bounds="-inf,inf", **QUICK)
    scaled = rsbench.evaluate(lambda z: model(z / unit), x * unit, y, unit, bounds=(None, None), **QUICK)
    assert correct(plain) == correct(scaled) and (scaled.adversarial() - x * unit).abs().max() <= unit * 1.00001


def test_every_attack_and_stage_runs_on_signals_and_verifies():
    model, x, y, low, high = linear_case((2, 12), 12)
    shared = {"bounds": (low, high), "fixed": 1, "effort": "quick", "out": "out", "save_adversarial": True}
    libraries = ["art:PGD(max_iter=10)", "torchattacks:PGD"]
    results = rsbench.evaluate(model, x, y, 1, attack=["pgd", "square", "noise", *libraries], queries=9, **shared)
    best = exact(model, x, y, low, high, 1, "linf")
    assert all(best <= correct(results, name)[0] <= best + 1 < 12 for name in libraries)
    assert rsbench.audit(model, x, y, 1, queries=9, **shared).verdicts["corrected_accuracy"].item() == best / 12
    assert len(rsbench.uncertainty(model, x, y, 1, ood=x.flip(2) * 0.1, score="entropy", **shared).ood) == 2
    assert rsbench.verify("out", model).ok
    narrower = rsbench.evaluate(model, x, y, 1, attack="pgd", **shared | {"fixed": range(23)})
    assert correct(narrower)[0] > best  # no break of another domain counts


def test_a_decision_tree_gives_the_answer_of_walking_it():
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.min(0)) / np.ptp(x, axis=0)
    model = DecisionTreeClassifier(random_state=0).fit(x[150:], y[150:])
    results = rsbench.evaluate(model, x[:100], y[:100], [0.02, 0.06], attack="adaptive")
    assert correct(results) == [exact_for_tree(model.tree_, x[:100], y[:100], eps) for eps in (0.02, 0.06)]
    assert "black box" in str(results)


def test_an_estimators_own_labels_and_columns_are_followed():
    table, y = load_wine(return_X_y=True, as_frame=True)
    table, names = table / table.max(), np.array(["red", "amber", "white"])[y]
    model = LogisticRegression(C=100, max_iter=500).fit(table, names)
    assert correct(rsbench.evaluate(model, table, names, 0)) == [round(178 * model.score(table, names))]
    assert correct(rsbench.evaluate(model, table.iloc[:, ::-1], names, 0)) == [round(178 * model.score(table, names))]
    with pytest.raises(rsbench.InputError, match="The model has the columns"):
        rsbench.evaluate(model, table.rename(columns={"ash": "dust"}), names, 0)
    with pytest.raises(rsbench.InputError, match="classes are amber"):
        rsbench.evaluate(model, table, y, 0)


def test_functions_of_tensors_keep_their_gradients_and_those_of_arrays_are_black_boxes():
    model, x, y, *_ = linear_case((5,), 20)
    weights, bias, shared = model[1].weight.numpy(), model[1].bias.numpy(), {"bounds": (-20, 200), **QUICK}
    white = rsbench.evaluate(lambda z: model(z), x, y, 2, **shared)
    black = rsbench.evaluate(lambda z: z.astype(np.float32) @ weights.T + bias, x.numpy(), y, 2, **shared)
    assert correct(white) == correct(black) and "black box" in str(black) and "black box" not in str(white)


@pytest.fixture
def table():
    """A model that reads a column of codes exactly, and expects a column that is constant."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.uniform(20, 80, 60), "code": random.integers(0, 11, 60) * 7, "one": 1.0})
    frame["y"] = (frame["age"] > 50).astype(int)
    frame.to_csv("t.csv", index=False)
    Path("m.py").write_text(
        "import torch\n"
        "def f(x):\n"
        "    return (x[:, 0] - 50) * x[:, 2] - 1e3 * (x[:, 1] % 7 != 0)\n"
        "def build():\n"
        "    return f\n"
    )
    return frame, ["--model", "m.py:build", "--data", "t.csv", "--target", "y", "--fixed", "code", "--out", "out"]


@pytest.mark.parametrize("bounds", [[], ["--bounds", "0:120,0:70,1:1"]])
def test_a_trained_model_gets_a_csv_files_own_values(cli, table, bounds):
    (frame, flags), eps = table, 6 if bounds else 0.1
    reach = eps if bounds else eps * np.ptp(frame["age"])
    cli("attack", *flags, *bounds, "--eps", f"0,{eps}", "--attack", "margin,art:FGSM", "--save-adversarial")
    found = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")["correct"].tolist()
    assert found == [60, ((frame["age"] - 50).abs() > reach).sum()] and "none false" in cli("verify", "--out", "out")
    saved = np.load(cli("export", "--out", "out").strip())
    np.testing.assert_allclose(saved["x_clean"], frame.iloc[:, :3], rtol=1e-6)
    assert ((saved["x_test"][:, 0] > 50) == saved["y_test"]).sum() == found[1]
    assert (saved["x_test"][:, 1:] == frame.iloc[:, 1:3].to_numpy()).all()
    assert rsbench.predict("t.csv", out="out", score="entropy")["class"].astype(int).tolist() == frame["y"].tolist()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bounds", "0,100", "--eps", "1", "--model", "cnn"], "would mean something else"),
        (["--bounds", "0,100"], "has no default"),
        (["--bounds", "0,70", "--eps", "1"], "in 'age', outside its --bounds"),
        (["--bounds", "0:1,0:1", "--eps", "1"], "2 values"),
        (["--bounds", "5,1", "--eps", "1"], "lower bound above"),
        (["--bounds", "1,2,3", "--eps", "1"], "LOW,HIGH"),
        (["--bounds", "0,100", "--eps", "1e-6"], "cannot resolve"),
        (["--fixed", "aeg"], "Did you mean 'age'"),
        (["--fixed", "age"], "no feature that may move"),
    ],
)
def test_bad_bounds_are_refused_before_any_work(cli, table, flags, cause):
    assert cause in " ".join(cli("attack", *table[1], *flags, status=2).split()) and not Path("out").exists()


def test_a_loader_a_dataset_and_standardised_images_give_what_tensors_give(net, digits, monkeypatch):
    monkeypatch.setattr("rsbench.data.loaders._PART_BYTES", 1000)
    (x, y), shared = digits, {"eps": [0, 0.1], "attack": "margin", "limit": 45}
    x = torch.cat([x[:30], 0.999 * x[30:]])  # some batches are whole grey levels, and some are not
    expected = rsbench.evaluate(net, x, y, **shared).samples
    for source in (DataLoader(TensorDataset(x, y), 7), TensorDataset(x, y), iter([{"image": x, "label": y}])):
        assert rsbench.evaluate(net, source, **shared, device="cpu").samples.equals(expected)
    scaled, given = (x - 0.3) / 0.2, {"mean": 0.3, "std": 0.2, "standardised": True}
    results = rsbench.evaluate(lambda z: net(z * 0.2 + 0.3), scaled, y, **shared, **given)
    assert results.samples["broken_at"].equals(expected["broken_at"])
    change = (pickle.loads(pickle.dumps(results)).adversarial() - scaled[:45]).flatten(1).abs().amax(1)
    assert change.max() == pytest.approx(0.1 / 0.2, abs=1e-4) and (change == 0).sum() >= correct(results)[1]
    with pytest.raises(rsbench.InputError, match=r"Check `mean` and `std`"):
        rsbench.evaluate(net, scaled, y, **shared, **given | {"std": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_whole_models_load_from_their_files_and_no_pickle_does(cli, project, net, digits):
    shared = {"data": "data.npz", "eps": 0.1, "attack": "margin"}
    expected = correct(rsbench.attack(model="net.py:mine", weights="net.pt", **shared))
    torch.jit.script(net).save("scripted.pt")
    torch.export.save(torch.export.export(net, (digits[0],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), "e.pt2")
    for file in ("scripted.pt", "e.pt2"):
        assert correct(rsbench.attack(model=file, **shared)) == expected
    Path("model.pkl").write_bytes(pickle.dumps(net))
    for file in ("net.pt", "model.pkl"):
        assert "unpickles nothing" in " ".join(cli("attack", "--model", file, "--data", "data.npz", status=2).split())


def test_a_factory_inside_a_package_works_from_any_folder(project, monkeypatch):
    Path("repo/lab/zoo").mkdir(parents=True)
    for name in ("repo/lab/__init__.py", "repo/lab/zoo/__init__.py"):
        Path(name).touch()
    Path("net.py").rename("repo/lab/layers.py")
    Path("repo/lab/zoo/build.py").write_text("from ..layers import mine\nimport lab.layers\n")
    results = rsbench.attack(
        model="repo/lab/zoo/build.py:mine", weights="net.pt", data="data.npz", eps=0, attack="fgsm"
    )
    assert results.robust_accuracy > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_files_have_exact_gradients_with_channels_last_and_lambda_layers_are_refused(suffix, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((5, 6, 3)), keras.layers.Flatten(), keras.layers.Dense(4)])
    model.save(f"m{suffix}")
    twin, x = nn.Linear(90, 4), torch.rand(30, 5, 6, 3)
    twin.weight.data, twin.bias.data = (torch.tensor(part.T) for part in model.get_weights())
    np.savez("d.npz", x_test=x, y_test=(y := twin(x.flatten(1)).argmax(1)))
    shared = {"eps": [0, 0.01, 0.03], "attack": "fgsm"}
    expected = correct(rsbench.evaluate(nn.Sequential(nn.Flatten(), twin), x, y, **shared))
    assert correct(rsbench.attack(model=f"m{suffix}", data="d.npz", **shared, save_adversarial=True)) == expected
    assert correct(rsbench.evaluate(model, x, y, **shared)) == expected and rsbench.verify("runs/d").ok
    keras.Sequential([keras.Input((5, 6, 3)), keras.layers.Lambda(lambda z: z[:, 0, 0])]).save(f"l{suffix}")
    with pytest.raises(rsbench.InputError, match="Lambda layers"):
        rsbench.attack(model=f"l{suffix}", data="d.npz")


@pytest.mark.slow
def test_autoattack_itself_reaches_the_closed_form_on_rows_with_three_classes():
    pytest.importorskip("pyautoattack")
    model, x, y, low, high = linear_case((9,), 10)
    results = rsbench.evaluate(model, x, y, 2, bounds=(low, high), fixed=[1], attack="autoattack")
    assert 0 <= correct(results)[0] - exact(model, x, y, low, high, 2, "linf") <= 1
