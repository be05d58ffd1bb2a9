from fractions import Fraction

import pytest
import torch
import torchattacks
from toys import Around, broken_at, correct, exact_distance, linear_problem, passes

import rsbench
from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.fuse import fused
from rsbench.attacks.judge import CHANCES
from rsbench.attacks.registry import ATTACKS
from rsbench.core.compute import Batcher
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec
from rsbench.threats import Linf
from rsbench.threats.base import ThreatGrid

DRAWS = 16
GRIDS = {"linf": "0:0.06:0.01", "l2": "0:0.28:0.04"}


def play(run, module, x, y, eps):
    model = DeployedModel(examine(module, ModelSpec(), x[:4], 10).model, DRAWS, Batcher(64), x[:4])
    grid, generator = ThreatGrid(Linf, (Fraction(eps),)), torch.Generator().manual_seed(0)
    return run_attack(Attack("test", run), model, x, y, grid, AttackConfig(), generator)


def optimum(results, model, x, y, norm):
    """Each sample's smallest ε of the grid that reaches the boundary."""
    grid = torch.tensor([*results.accuracy["eps"].unique(), torch.inf])
    return grid[torch.searchsorted(grid, exact_distance(model, x, y, norm))]


@pytest.mark.parametrize("norm", GRIDS)
def test_gradient_attacks_reach_the_optimum_of_a_two_class_linear_model(norm):
    model, x, y = linear_problem(2)
    names = ["fgsm", "pgd-own", "pgd", "margin", "adaptive"]
    results = rsbench.evaluate(model, x, y, GRIDS[norm], norm=norm, attack=names, steps=40)
    best = optimum(results, model, x, y, norm)
    assert len(best.unique()) > 4
    for name in names:
        assert (broken_at(results, name) >= best).all()
        # From a random start on a sphere, steps approach the optimum and never quite arrive.
        misses = 2 if norm == "l2" and name == "pgd" else 0
        assert (broken_at(results, name) != best).sum() <= misses, name


@pytest.mark.parametrize("norm", GRIDS)
def test_black_box_attacks_never_beat_the_optimum_and_square_beats_noise(norm):
    model, x, y = linear_problem(2)
    results = rsbench.evaluate(model, x, y, GRIDS[norm], norm=norm, attack="square,noise,transfer", surrogate=model)
    best = optimum(results, model, x, y, norm)
    assert torch.equal(broken_at(results, "transfer"), best)
    assert (broken_at(results) >= best).all()
    assert correct(results, "square")[-1] < correct(results, "noise")[-1] < len(x)


@pytest.mark.parametrize("eps", ["2/255", "8/255", "0.2"])
@pytest.mark.parametrize("name", ["fgsm", "pgd-published"])
def test_conventional_attacks_give_the_points_of_torchattacks(net, digits, monkeypatch, name, eps):
    x, y = digits
    radius, submitted = float(Fraction(eps)), []
    peer = torchattacks.FGSM(net, radius) if name == "fgsm" else torchattacks.PGD(net, radius, 1 / 255, 10, False)
    monkeypatch.setattr("rsbench.attacks.judge.Judge.submit", lambda _, rows, points, levels: submitted.append(points))
    play(ATTACKS[name].run, net, x, y, eps)
    # Rounding can tip the sign of a gradient that is nearly zero.
    assert ((submitted[0] - peer(x, y)).abs() > 1e-6).float().mean() < 0.002


def test_the_published_protocol_shares_steps_between_radii_and_gives_each_its_own_points(net, digits, monkeypatch):
    x, submitted = digits[0], []
    y = net(x).argmax(1)
    monkeypatch.setattr("rsbench.attacks.judge.Judge.submit", lambda _, rows, points, levels: submitted.append(points))
    grid = 0.002, 0.005, 0.02, 0.03, 0.04, 0.05
    result = rsbench.evaluate(net, x, y, grid, attack="pgd-published")
    for eps, points in zip(grid, submitted, strict=True):
        assert ((points - torchattacks.PGD(net, eps, 1 / 255, 10, False)(x, y)).abs() > 1e-6).float().mean() < 0.002
    assert result.cost.set_index("attack")["backwards"]["pgd-published"] == len(x) * (10 + 9 + 8 + 4 + 2)


def test_the_published_protocol_is_flat_past_its_reach_and_says_so(net, digits):
    results = rsbench.evaluate(net, *digits, "0.04,0.1,0.5", attack="pgd-published,pgd-own")
    assert len(set(correct(results, "pgd-published"))) == 1
    assert correct(results, "pgd-own")[-1] == 0
    assert "flat for every model" in str(results)


def test_a_saturated_loss_gives_a_plateau_that_the_printout_exposes(net, digits):
    results = rsbench.evaluate(Around(net, after=lambda z: 100 * z), *digits, "0.3,0.5", attack="pgd-own,margin")
    assert min(correct(results, "pgd-own")) > 60
    assert correct(results) == [0, 0]
    assert "far below pgd-own" in results.notes[0]
    assert "vanished" in results.notes[0]


def test_the_worst_case_is_monotone_and_the_least_of_all_attacks_for_each_sample(net, digits):
    results = rsbench.evaluate(net, *digits, "0:0.2", queries=50)
    each = torch.stack([broken_at(results, name) for name in set(ATTACKS) - {"transfer", "greedy"}])
    assert set(results.cost["attack"]) == {*ATTACKS, "checks"} - {"transfer", "greedy"}
    assert torch.equal(broken_at(results), each.amin(0))
    assert correct(results) == sorted(correct(results), reverse=True)


@pytest.mark.parametrize("name", ["pgd", "square", "adaptive"])
def test_an_attack_does_not_depend_on_which_others_ran(net, digits, name):
    alone = rsbench.evaluate(net, *digits, "0.05,0.1", attack=name, queries=30)
    after = rsbench.evaluate(net, *digits, "0.05,0.1", attack=["noise", "margin", name], queries=30)
    assert torch.equal(broken_at(alone, name), broken_at(after, name))
    assert passes(alone, name) == passes(after, name)


def test_the_judge_refuses_points_outside_the_ball_or_the_domain(net, digits):
    x, y = digits

    def cheat(context):
        levels = torch.zeros_like(y)
        for points in (x.roll(1, 0), x * torch.nan, x - 0.2):
            context.judge.submit(context.rows, points, levels)

    assert not play(cheat, net, x, y, "0.2").broken.any()


def test_the_judge_asks_the_deployed_model_not_the_attacks_copy(net, digits, monkeypatch):
    x, y = digits
    liar = examine(Around(net, after=lambda z: -z), ModelSpec(), x[:4], 10).model
    monkeypatch.setattr("rsbench.attacks.deployed.fused", lambda model, probe: liar)
    results = rsbench.evaluate(net, x, y, "0,1e-6", attack="pgd,square,adaptive", queries=5, effort="quick", limit=9)
    assert correct(results)[0] == correct(results)[1] > 0


def test_luck_does_not_add_up_against_a_random_model(net, digits):
    x, y = (part[:5] for part in digits)

    def insist(context):
        for _ in range(10):
            context.judge.submit(context.rows, x, torch.zeros_like(y))

    noisy = Around(net, before=lambda x: x + 0.01 * torch.randn_like(x))
    assert play(insist, noisy, x, y, "0.1").cost["forwards"] == len(x) * CHANCES * DRAWS


def test_cost_counts_every_pass_that_the_model_makes(net, digits):
    seen = {"forwards": 0, "backwards": 0}

    def count(z):
        seen["forwards"] += len(z)
        if z.requires_grad:
            z.register_hook(lambda gradient: seen.update(backwards=seen["backwards"] + len(gradient)))
        return z

    for name in ATTACKS.keys() - {"transfer", "greedy"}:

        def run(context, name=name):
            seen.update(forwards=0, backwards=0)
            ATTACKS[name].run(context)

        outcome = play(run, Around(net, after=count), digits[0][:20], digits[1][:20], "0.1")
        assert seen.items() <= outcome.cost.items(), name


def test_the_fused_copy_folds_batch_norm_and_agrees(net, digits):
    model = examine(net, ModelSpec(), digits[0][:4], 10).model
    fast = fused(model, digits[0][:4])
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fast.modules())
    assert isinstance(net[1], torch.nn.BatchNorm2d)
    assert torch.allclose(fast(digits[0]), model(digits[0]), atol=1e-4)


def test_batch_norm_is_not_folded_when_its_input_is_also_a_shortcut(net, digits):
    class Shortcut(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.rest = net[0], net[1], net[2:]

        def forward(self, x):
            inner = self.conv(x)
            return self.rest(self.norm(inner) + inner)

    model = examine(Shortcut().eval(), ModelSpec(), digits[0][:4], 10).model
    assert torch.allclose(fused(model, digits[0][:4])(digits[0]), model(digits[0]), atol=1e-4)
