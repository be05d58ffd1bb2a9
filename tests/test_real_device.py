"""What only real kernels can show. These run on the machine's GPU, and on its CPU if it has none."""

import copy

import pytest
import torch
from toys import correct, exact_distance, linear_problem, tables

import rsbench
from rsbench.core.compute import resolve_device

DEVICE = resolve_device("auto")


def test_adaptive_finds_the_exact_figure_of_a_linear_model():
    model, x, y = linear_problem(10)
    exact = int((exact_distance(model, x, y, "linf") > 0.02).sum())
    assert correct(rsbench.evaluate(model.to(DEVICE), x, y, "0.02", attack="adaptive")) == [exact] and 0 < exact < len(
        x
    )


def test_examples_made_on_the_device_hold_on_the_cpu_and_a_rerun_gives_the_same_bytes(net, digits, tmp_path):
    settings = {"attack": "pgd,square,adaptive", "effort": "quick", "queries": 20, "save_adversarial": True}
    for out in ("first", "second"):
        found = rsbench.evaluate(copy.deepcopy(net).to(DEVICE), *digits, "0.1", out=out, **settings)
    assert rsbench.verify("first", net, device="cpu").ok and tables(tmp_path / "first") == tables(tmp_path / "second")
    assert correct(found) == pytest.approx(correct(rsbench.evaluate(net, *digits, "0.1", out="cpu", **settings)), abs=1)


def test_a_random_competitor_answers_alike_on_both(digits):
    rsbench.train(model="bnn", backbone="mlp", epochs=2, train_limit=200, limit=8, device=DEVICE.type, out="run")
    here, there = (rsbench.load_model("run", "bnn", device=kind) for kind in ("cpu", DEVICE.type))
    expected = here.predict(digits[0]).log_probs
    assert torch.allclose(there.predict(digits[0].to(DEVICE)).log_probs.cpu(), expected, atol=1e-4)
