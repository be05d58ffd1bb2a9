from contextlib import nullcontext

import pytest
import torch
from torch import nn

import rsbench
from rsbench.attacks.repair.taps import Taps
from rsbench.core import dense

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture(autouse=True)
def _with_onednn(_own_folder_and_seed, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)


@pytest.mark.parametrize(("learns", "bias"), [(False, True), (True, True), (True, False)])
def test_values_and_gradients_agree_and_interceptors_still_see_the_layer(learns, bias):
    layer, x = nn.Linear(300, 400, bias).requires_grad_(learns), torch.randn(5, 300, requires_grad=True)
    with dense.fastest_kernels(CPU)(), Taps(5) as taps:
        found = layer(x)
    assert found.grad_fn.name() != layer(x).grad_fn.name() and taps.features is not None
    torch.testing.assert_close(found, layer(x))
    inputs = [x, *layer.parameters()] if learns else x
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, layer(x))))


def test_an_operator_that_gives_other_values_is_not_used(monkeypatch):
    monkeypatch.setattr(dense, "_is_sound", dense._is_sound.__wrapped__)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, weight, *_: x @ weight.T)
    assert dense.fastest_kernels(CPU) is nullcontext


@pytest.mark.parametrize("name", ["cnn", "bnn"])
def test_training_differs_only_by_rounding(name, digits, monkeypatch):
    found = []
    for is_sound in (True, False):
        monkeypatch.setattr(dense, "_is_sound", lambda is_sound=is_sound: is_sound)
        rsbench.train(model=name, epochs=1, train_limit=256, limit=8, device="cpu", out=str(is_sound))
        found.append(rsbench.load_model(str(is_sound), name, device="cpu").predict(digits[0]).log_probs)
    torch.testing.assert_close(*found, atol=0.01, rtol=0)
