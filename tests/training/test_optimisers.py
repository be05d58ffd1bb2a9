import copy

import pytest
import torch
from torch import nn

import rsbench
from rsbench.core.compute import Batcher
from rsbench.data.named import load_digits
from rsbench.models.competitor import Blueprint, Options
from rsbench.models.competitors.cnn import CNN
from rsbench.training.loop import Recipe, Trainer
from rsbench.training.optimisers import build_optimisers, orthogonalised


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape) * torch.linspace(1, 5, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(inner, inner.diag().diag(), atol=1e-3)
    assert inner.diag().min() > 0.6 and inner.diag().max() < 1.3


def test_muon_keeps_the_norm_of_a_convolution_and_leaves_a_zero_one_to_adam():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    nn.init.zeros_(net[1].weight)
    before, optimisers = net[0].weight.clone(), build_optimisers("muon", net, 0.02, 0)
    for _ in range(2):
        net(torch.rand(5, 1, 8, 8)).sum().backward()
        for optimiser in optimisers:
            optimiser.step()
    assert torch.isclose(net[0].weight.norm(), before.norm()) and not torch.allclose(net[0].weight, before)
    assert net[1].weight.any()


@pytest.mark.parametrize("name", ["muon", "sgd"])
def test_training_learns_and_resumes_to_the_same_weights(name, digits):
    data, recipe = load_digits(), Recipe(3, 32, 0.02, 1, 0, "none", name)
    whole, resumed = (
        Trainer(
            CNN(Blueprint("tiny-cifar", data.shape, 10), Options()),
            data.train[:400],
            recipe,
            0,
            Batcher(32),
            data.domain,
        )
        for _ in range(2)
    )
    first, *_ = (copy.deepcopy(whole.state()) for _ in whole.epochs("whole"))
    resumed.resume(first)
    assert len(list(resumed.epochs("resumed"))) == 2
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)
    assert (whole.model.predict(digits[0]).classes == digits[1]).sum() >= 85


@pytest.mark.parametrize("bfloat16", [False, True])
def test_bfloat16_applies_to_training_alone(bfloat16):
    data, seen = load_digits(), []
    model = CNN(Blueprint("mlp", data.shape, 10), Options())
    model.backbone.register_forward_hook(lambda _, __, features: seen.append(features.dtype))
    recipe = Recipe(1, 32, 0.001, 1, 0, "none", bfloat16=bfloat16)
    list(Trainer(model, data.train[:32], recipe, 0, Batcher(32), data.domain).epochs("one step"))
    model.predict(torch.zeros(1, *data.shape))
    assert seen == [torch.bfloat16 if bfloat16 else torch.float32, torch.float32]


def test_muon_without_convolutions_is_refused():
    with pytest.raises(rsbench.InputError, match="has none"):
        rsbench.train(model="cnn", backbone="mlp", optimiser="muon", out="out")
