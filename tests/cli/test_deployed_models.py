"""What the owner of a model in use needs: ONNX files, a cap on queries, and a gate between releases."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from sklearn.linear_model import LogisticRegression

import rsbench
from rsbench.data.dataset import as_pixels
from rsbench.data.named import load_digits

EPS = 0.05


@pytest.fixture(scope="module")
def linear():
    """(the estimator, 60 test images, their labels)."""
    data = load_digits()
    fitted = LogisticRegression(max_iter=300).fit(as_pixels(data.train.images()).flatten(1), data.train.labels)
    return fitted, as_pixels(data.test[:60].images()), data.test[:60].labels


def survivors(fitted, x, y):
    """The closed form for a linear model."""
    weights, biases, x = torch.tensor(fitted.coef_).double(), torch.tensor(fitted.intercept_), x.flatten(1).double()
    leads = weights[y, None] - weights
    worst = (x[:, None] - EPS * leads.sign()).clamp(0, 1)
    return int((((leads * worst).sum(2) + biases[y, None] - biases > 0).sum(1) == 9).sum())


def save_onnx(fitted, shape, last="Identity", inputs=("x",)):
    constants = {"w": fitted.coef_.T.astype("float32"), "b": fitted.intercept_.astype("float32")}
    constants["flat"] = np.array([shape[0] if isinstance(shape[0], int) else -1, 64])
    nodes = [
        helper.make_node("Reshape", ["x", "flat"], ["rows"]),
        helper.make_node("Gemm", ["rows", "w", "b"], ["z"]),
        helper.make_node(last, ["z"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in inputs],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [shape[0], 10])],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), "net.onnx")


@pytest.mark.parametrize("shape", [["n", 1, 8, 8], [1, 64, 1], [7, 8, 8, 1]])
def test_an_onnx_file_is_settled_exactly_whatever_batch_and_layout_it_declares(linear, shape):
    save_onnx(linear[0], shape)
    row = rsbench.certify(model="net.onnx", limit=60, eps=EPS, effort="quick", out="out").certified.iloc[-1]
    assert row["certified"] == survivors(*linear) < 60 and row["undecided"] == 0


def test_a_copy_that_disagrees_is_dropped_and_onnx_runtime_still_answers(linear, cli, monkeypatch):
    save_onnx(linear[0], [1, 64])
    monkeypatch.setattr("onnx2torch.convert", lambda _: torch.nn.Linear(64, 10))
    flags = "--model", "net.onnx", "--limit", 60, "--eps", f"0,{EPS}", "--out", "out"
    assert "does not agree" in cli("attack", *flags, "--attack", "square", "--queries", 100, "--save-adversarial")
    clean, worst = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")["correct"]
    assert clean == (linear[0].predict(linear[1].flatten(1)) == linear[2].numpy()).sum() > worst >= survivors(*linear)
    assert "none false" in cli("verify", "--out", "out") and "outside PyTorch" in cli("certify", *flags, status=2)


def test_an_onnx_file_that_cannot_serve_is_refused_with_the_cause(linear, cli):
    def refusal():
        return " ".join(cli("attack", "--model", "net.onnx", "--limit", 5, "--out", "out", status=2).split())

    assert "does not exist" in refusal()
    save_onnx(linear[0], [1, 64], inputs=("x", "mask"))
    assert "one input of floats" in refusal()
    save_onnx(linear[0], [1, 3, 32, 32])
    assert "declares inputs of shape (3, 32, 32)" in refusal()
    Path("net.onnx").write_bytes(Path("net.onnx").read_bytes()[:200])
    assert "Cannot load" in refusal()


class Remote:
    def __init__(self, fitted):
        self.fitted, self.classes_, self.n_features_in_, self.queries = fitted, fitted.classes_, 64, 0

    def predict_proba(self, rows):
        self.queries += len(rows)
        return self.fitted.predict_proba(rows)

    def predict(self, rows):
        self.queries += len(rows)
        return self.fitted.predict(rows)


def test_no_command_passes_its_cap_on_queries_and_later_ones_go_on(linear):
    fitted, x, y = linear
    settings = {"attack": "square", "queries": 60, "shard_size": 10, "out": "out"}
    with pytest.raises(rsbench.InputError, match="The 100 queries of `max_queries` ran out"):
        rsbench.evaluate(model := Remote(fitted), x, y, EPS, max_queries=100, **settings)
    assert 0 < model.queries <= 100
    rounds = []
    while not rounds or rounds[-1].unfinished:
        rounds.append(rsbench.evaluate(model := Remote(fitted), x, y, EPS, max_queries=4000, **settings))
        assert model.queries <= 4000 and len(rounds) < 10
    figures = [one.robust_accuracy for one in rounds]
    assert len(rounds) > 1 and figures == sorted(figures, reverse=True) and "UNFINISHED" in str(rounds[0])
    audit = rsbench.audit(model := Remote(fitted), x, y, EPS, max_queries=3000)
    assert model.queries <= 3000 and audit.verdicts["verdict"].item() == "inconclusive"


def test_the_runs_of_a_grid_share_one_cap(cli, project):
    flags = *project[:-1], "square", "--queries", 30, "--norm", "linf,l2", "--eps", "linf=0.01;l2=0.01"
    cli(*flags, "--max-queries", 2500, status=(0, 2))
    spent = sum(pd.read_csv(path)["forwards"].sum() for path in Path("out/cells").glob("*/cost.csv"))
    assert 1000 < spent <= 2500


def test_the_gate_between_releases_fails_only_a_model_that_is_surely_worse(linear, cli):
    fitted, x, y = linear

    def attack(folder, name, shift=0.0, **more):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        model[1].weight.data, model[1].bias.data = (
            torch.tensor(one).float() for one in (fitted.coef_, fitted.intercept_)
        )
        model[1].bias.data[:5] += shift
        rsbench.evaluate(model, x, y, [0, EPS], name=name, out=folder, **{"attack": "margin"} | more)

    attack("old", "v1")
    attack("same", "v2", 0.05)
    attack("biased", "v1", 4.0, expect_clean=0.75)
    attack("spared", "v1", attack="fgsm")
    assert "v2 is not shown to be worse" in cli("report", "old", "same", "--fail-if-worse")
    assert "The new v1 is worse than v1 of old" in cli(
        "report", "old", "biased", "--fail-if-worse", "--out", "both", status=3
    )
    assert Path("both/report.html").exists()
    cli("report", "biased", "old", "--fail-if-worse")
    assert "Use the same attacks" in cli("report", "old", "spared", "--fail-if-worse", status=2)
    assert "two run folders" in cli("report", "old", "--fail-if-worse", status=2)
