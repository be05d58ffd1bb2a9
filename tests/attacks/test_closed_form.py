"""Every attack against the exact answer, on random linear models. Each seed draws a problem of its own."""

import random

import pytest
import torch
from torch import nn
from toys import broken_at, exact_distance, linear_problem

import rsbench
from rsbench.attacks.registry import ATTACKS
from rsbench.threats import NORMS

PRECISION = {torch.float64: 2**-23, torch.float32: 2**-23, torch.float16: 2**-10, torch.bfloat16: 2**-7}
"""Inputs are held as float32, whatever the model's type."""


def check(seed):
    draw = random.Random(seed)
    norm, dtype = ("linf", "l2")[seed % 2], [*PRECISION][seed // 2 % 4]
    model, x, _ = linear_problem(draw.choice([2, 3, 5, 10]), (1, draw.randint(2, 5), draw.randint(2, 5)), 24, seed)
    layer, scale = model[1], 10 ** draw.uniform(-2, 2)
    layer.weight.mul_(scale * 10 ** torch.empty(layer.in_features).uniform_(-draw.choice([0, 1, 3]), 0))
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    exact = nn.Sequential(nn.Flatten(), nn.Linear(layer.in_features, layer.out_features)).double()
    exact.load_state_dict(model.to(dtype).state_dict())  # with the weights as that type holds them
    exact.requires_grad_(False)
    y = exact(x.double()).argmax(1)
    distance = exact_distance(exact, x.double(), y, norm)
    grid = sorted({round(min(0.29, float(distance.quantile(share))), 4) for share in (0.2, 0.5, 0.8)})

    weight = exact[1].weight
    dual = (weight[y][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    size = weight.abs().sum(1) + exact[1].bias.abs()
    rounding = (2 * PRECISION[dtype] * (size[y][:, None] + size) / dual).nan_to_num(0, 0).amax(1)
    gap = distance - rounding, distance + rounding + 1e-4 * distance

    settings = {"norm": norm, "steps": 5, "queries": 20, "effort": "quick", "output": "logits"}
    attacks = [name for name, attack in ATTACKS.items() if issubclass(NORMS[norm], attack.threat)]
    results = rsbench.evaluate(model, x, y, grid, surrogate=exact, **settings)
    assert set(results.accuracy["attack"]) == {*attacks, "worst-case"}
    for attack in attacks:
        assert (broken_at(results, attack) >= gap[0]).all(), attack
    for eps in grid:
        assert (broken_at(results, "adaptive")[gap[1] <= eps] <= eps).all()
    return float(((gap[0] > grid[1 % len(grid)]) | (gap[1] <= grid[1 % len(grid)])).double().mean())


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))])
def test_no_attack_beats_the_truth_and_adaptive_meets_it(seed):
    share_decided = check(seed)
    assert share_decided > 0.9 or seed // 2 % 4 > 1  # rounding leaves more open in the 16-bit types
