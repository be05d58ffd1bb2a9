from fractions import Fraction

import pytest
import torch

from rsbench import InputError
from rsbench.attacks import registry
from rsbench.attacks.attack import run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.config.settings import Settings
from rsbench.core.classifier import Classifier
from rsbench.core.compute import Batcher
from rsbench.core.domain import Domain
from rsbench.core.grid import parse_grid
from rsbench.threats import NORMS, find_norm
from rsbench.threats.base import ThreatGrid


def at(norm, eps, **domain):
    return ThreatGrid(NORMS[norm], (Fraction(eps),), Domain(**domain))


def test_a_range_is_the_published_grid():
    assert parse_grid("0:0.05") == tuple(map(Fraction, ["0", ".005", ".01", ".02", ".03", ".04", ".05"]))


def test_values_lists_and_steps_are_exact():
    assert parse_grid("8/255") == (Fraction(8, 255),)
    assert parse_grid(" 0.3, 0:0.3:0.1 ") == tuple(Fraction(k, 10) for k in range(4))
    assert Settings(norm="l2").grid("8").eps == (8,)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8", "8/255"),
        ("-0.1", "negative.*8/255"),
        ("0.05:0", "reversed.*8/255"),
        ("1/0", "zero"),
        ("nan", "Cannot read"),
        ("", "Cannot read"),
        ("0:1:0", "step"),
        ("0:1:1e-9", "limit"),
    ],
)
def test_bad_grids_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Settings().grid(text)


def test_rounding_is_inside_and_anything_more_is_outside():
    x, threat = torch.arange(248.0).view(-1, 1, 1, 1) / 255, at("linf", "8/255")
    assert threat.contains((x + 8 / 255).clamp(0, 1), x).all()
    assert not threat.contains(x + 8 / 255 + 1e-5, x).any()
    assert not threat.contains(x[:1] - 0.01, x[:1]).any()
    assert not threat.contains(x * torch.nan, x).any()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_projection_lands_inside_and_keeps_what_is_inside(norm, scale):
    x, threat = (2 * torch.rand(50, 3, 9, 7) - 0.5).clamp(0, 1), at(norm, "0.3")
    projected = threat.around(x).project(x + scale * torch.randn_like(x))
    assert threat.contains(projected, x).all()
    assert torch.allclose(threat.around(x).project(projected), projected, atol=1e-5)


def test_l2_projection_loses_no_length_to_a_black_background():
    x = torch.zeros(20, 1, 8, 8)
    lengths = at("l2", 1).around(x).project(torch.randn_like(x)).flatten(1).norm(dim=1)
    assert lengths.min() > 0.999


class Linear(Classifier):
    n_classes = 2

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x, draws=()):
        score = ((x - 0.5) * self.weight).flatten(1).sum(1)
        return torch.stack([-score, score], dim=1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("shape", [(12,), (2, 6), (1, 3, 4), (2, 1, 2, 3)])
def test_attacks_take_any_shape_and_a_domain_for_each_feature(norm, shape):
    x, weight, free = 0.2 + 0.6 * torch.rand(40, *shape), torch.randn(shape), torch.arange(12).view(shape) % 3 > 0
    x[:, ~free] = 0.5
    grid = at(norm, "0.06", low=torch.where(free, 0.0, 0.5), high=torch.where(free, 1.0, 0.5))
    model, scores = DeployedModel(Linear(weight), 1, Batcher(64)), Linear(weight)(x)
    breakable = scores[:, 1].abs() < 0.06 * weight[free].norm(p=1 if norm == "linf" else 2)
    assert 0 < breakable.sum() < 40
    for attack in registry.find_attacks(None, NORMS[norm]):
        arguments = x, scores.argmax(1), grid, AttackConfig(queries=50), torch.Generator().manual_seed(0), model
        result = run_attack(attack, model, *arguments)
        assert (result.judge.witnesses[:, 0, ~free] == 0.5).all() and (result.broken[:, 0] <= breakable).all()
        assert not result.judge.counter.flags["outside_threat"].any()
        assert attack.name not in ("fgsm", "adaptive") or torch.equal(result.broken[:, 0], breakable)
        assert attack.name != "square" or result.broken.sum() > breakable.sum() / 2


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_step_from_a_large_feature_is_not_lost_to_rounding(norm):
    """At 100, float32 rounds x + ε to a value beyond the judge's tolerance."""
    grid = ThreatGrid(find_norm(norm), (Fraction(1, 20),), Domain.of("table"))
    x = 100 + torch.rand(50, 1, 1, 3)
    stepped = grid.around(x).step(x, torch.ones_like(x), 1.0)
    points, inside = grid.rounded_inward(stepped, x, torch.zeros(50, dtype=torch.long))
    assert inside.all() and grid.contains(points, x).all() and torch.allclose(points, stepped, rtol=0, atol=2e-5)
    assert not grid.rounded_inward(x + 0.051, x, torch.zeros(50, dtype=torch.long))[1].any()
