from dataclasses import replace

import pytest
import torch
from torch import nn
from toys import Around, broken_at, correct, exact_distance, linear_problem, passes

import rsbench
from rsbench.attacks.adaptive.schedule import SCHEDULES
from rsbench.models.external.wrapper import Wrapped


@pytest.fixture
def unrepaired(monkeypatch):
    monkeypatch.setattr(Wrapped, "trusted_gradients", True)


def adaptive(model, x, y, eps, **settings):
    return rsbench.evaluate(model, x, y, eps, attack="adaptive", **settings)


@pytest.mark.parametrize(("norm", "grid"), [("linf", "0:0.04:0.001"), ("l2", "0:0.2:0.005")])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_samples_smallest_eps_is_exact_for_a_linear_model(norm, grid, classes):
    model, x, y = linear_problem(classes, n=100)
    results = adaptive(model, x, y, grid, norm=norm)
    points = torch.tensor([*results.accuracy["eps"].unique(), torch.inf])
    assert torch.equal(broken_at(results), points[torch.searchsorted(points, exact_distance(model, x, y, norm))])


def test_a_class_that_looks_far_but_is_steep_is_found():
    layer = nn.Linear(2, 3)
    layer.load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 0], [0, 60]]), "bias": torch.tensor([0, -1.5, -35])})
    model, x, y = nn.Sequential(nn.Flatten(), layer), torch.full((1, 1, 1, 2), 0.5), torch.tensor([0])
    results = rsbench.evaluate(model, x, y, "0.1", attack="fgsm,adaptive")
    assert correct(results, "adaptive") == [0]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_top_of_a_curve_is_that_eps_alone_and_the_curve_costs_under_twice_as_much(net, digits, norm):
    eps = {"linf": "0.06", "l2": "0.3"}[norm]
    alone, curve = (adaptive(net, *digits, grid, norm=norm) for grid in (eps, f"0:{eps}"))
    assert torch.equal(broken_at(alone).isinf(), broken_at(curve).isinf())
    assert len(set(correct(curve))) > 4
    assert passes(curve, "adaptive") < 2 * passes(alone, "adaptive")


@pytest.mark.slow
def test_it_matches_autoattack_at_under_a_tenth_of_its_passes(net, digits):
    results = rsbench.evaluate(net, *digits, "0.1", attack="adaptive,torchattacks:AutoAttack")
    assert 0 < correct(results, "adaptive")[0] == correct(results)[0] < 80
    assert 10 * passes(results, "adaptive") < passes(results, "torchattacks:AutoAttack")


def test_a_smooth_model_costs_under_250_passes_a_survivor_in_calls_of_128_samples():
    layer, x, y = linear_problem(10, n=1000)
    sizes = []
    layer.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    eps = round(float(exact_distance(layer, x, y, "linf").quantile(0.6)), 5)
    sizes.clear()
    results = adaptive(layer, x, y, eps, batch_size=512)
    assert passes(results, "adaptive") < 250 * correct(results)[0] and sum(sizes) > 128 * len(sizes)


@pytest.mark.usefixtures("unrepaired")
def test_effort_moves_to_square_when_there_is_no_gradient(net, digits):
    honest = correct(adaptive(net, *digits, "0.1"))[0]
    results = rsbench.evaluate(Around(net, before=torch.Tensor.detach), *digits, "0.1", attack="adaptive,pgd,square")
    assert correct(results, "pgd")[0] > honest + 20
    assert correct(results, "adaptive")[0] <= min(honest + 5, correct(results, "square")[0] + 3)


@pytest.mark.usefixtures("unrepaired")
def test_the_probe_finds_masked_samples_among_honest_ones_that_are_nearer(monkeypatch):
    model, x, y = linear_problem(2, n=400)
    distance = exact_distance(model, x, y, "linf")
    honest, masked = (y == 0) & (distance > 0.02), (y == 1) & (distance < 0.018) & (distance > 0.014)
    # The masked class has far larger margins, so its samples rank last.
    half = Around(model, after=lambda z: z.where(z[:, :1] > z[:, 1:], 1000 * z.detach()))
    x, y = x[honest | masked], y[honest | masked]
    assert correct(adaptive(half, x, y, "0.02")) == [honest.sum()]
    monkeypatch.setitem(SCHEDULES, "standard", replace(SCHEDULES["standard"], probe=0))
    assert correct(adaptive(half, x, y, "0.02")) == [len(x)]


@pytest.mark.usefixtures("unrepaired")
@pytest.mark.slow
def test_more_effort_spends_more_and_finds_no_less(net, digits):
    masked = Around(net, before=lambda x: (x * 8).round() / 8)
    runs = [adaptive(masked, *digits, "0.1", effort=effort, limit=12) for effort in SCHEDULES]
    assert passes(runs[0], "adaptive") < passes(runs[1], "adaptive") < passes(runs[2], "adaptive")
    assert correct(runs[0]) >= correct(runs[1]) >= correct(runs[2])


@pytest.mark.usefixtures("unrepaired")
def test_only_quick_stops_while_samples_still_break_and_says_so(net, digits, monkeypatch):
    masked, short = Around(net, before=torch.Tensor.detach), {"max_passes": 1, "passes_per_success": 0, "probe": 1}
    for effort in ("quick", "standard"):
        monkeypatch.setitem(SCHEDULES, effort, replace(SCHEDULES[effort], **short, square=20))
    quick, standard = (adaptive(masked, *digits, "0.1", effort=effort) for effort in ("quick", "standard"))
    assert "still breaking" in " ".join(quick.notes) and "still breaking" not in " ".join(standard.notes)
    assert correct(standard)[0] < correct(quick)[0] - 10


def unequal_classes(classes, seed):
    """(model, x, y, the exact survivors at an ε): weights of very unequal size and sparsity, and a box in the way."""
    generator = torch.Generator().manual_seed(seed)
    x, layer = torch.rand(30, 1, 8, 8, generator=generator), nn.Linear(64, classes).requires_grad_(False)
    size, density = torch.rand(2, classes, 1, generator=generator)
    weight = layer.weight.normal_(generator=generator).mul_(0.2 + 3 * size**2)
    weight.mul_(torch.rand(classes, 64, generator=generator) < 0.1 + density)
    layer.bias.copy_(-0.5 * weight.sum(1) - 0.6 * weight.norm(dim=1))
    model = nn.Sequential(nn.Flatten(), layer)
    y = model(x).argmax(1)

    def survivors(eps):
        corners = (x.flatten(1)[:, None] + eps * (weight - weight[y][:, None]).sign()).clamp(0, 1)
        return (layer(corners).argmax(2) == y[:, None]).all(1)

    return model, x, y, survivors


@pytest.mark.parametrize(
    ("classes", "seed"),
    [(11, 0), (100, 1), (1000, 2), *(pytest.param(1000, seed, marks=pytest.mark.slow) for seed in range(3, 15))],
)
def test_a_linear_model_of_many_unequal_classes_is_exact(classes, seed):
    model, x, y, survivors = unequal_classes(classes, seed)
    eps = next(eps / 500 for eps in range(1, 500) if survivors(eps / 500).sum() <= 12)
    assert torch.equal(broken_at(adaptive(model, x, y, eps)).isinf(), survivors(eps))


def test_among_a_thousand_classes_nearly_as_near_the_nearest_is_found_or_the_notes_say_that_some_were_not_tried():
    model, x, _ = linear_problem(1000, shape=(1, 16, 16), n=12)
    model[1].weight[0], model[1].bias[0] = 0, 25
    x, y = 0.5 + (x - 0.5) / 10, torch.zeros(12, dtype=torch.long)
    distance = exact_distance(model, x, y, "linf")
    eps = round(float(distance.quantile(0.5)), 6)
    results = adaptive(model, x, y, eps)
    assert torch.equal(broken_at(results).isinf(), distance > eps) and "never tried" not in " ".join(results.notes)
    assert "never tried" in " ".join(adaptive(model, x, y, eps, effort="quick").notes)
