"""The parts that keep batches full and work on the device, each against a slow and obvious version."""

import pytest
import torch
from torch import nn
from toys import correct, passes

import rsbench
from rsbench.attacks.best import Best
from rsbench.attacks.observers import BestOfSeveral
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.soft_relu import SoftReLUs
from rsbench.core import noise
from rsbench.core.compute import Batcher
from rsbench.core.seeds import make_generator

CPU = torch.device("cpu")


def test_the_best_of_repeated_rows_is_that_of_a_loop():
    best, values, tags = Best(torch.full((7,), -1)), [-torch.inf] * 7, [-1] * 7
    for start in range(0, 200, 10):
        rows, found = torch.randint(6, (10,)), torch.randint(12, (10,)).float()
        found[found == 11] = torch.nan
        best.update(rows, found, torch.arange(start, start + 10))
        for tag, (row, value) in enumerate(zip(rows.tolist(), found.tolist(), strict=True), start):
            if value > values[row]:
                values[row], tags[row] = value, tag
        assert (best.values.tolist(), best.tables[0].tolist()) == (values, tags)


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), torch.relu, torch.Tensor.relu_])
def test_soft_relus_keep_the_values_and_change_the_slopes(relu):
    x = torch.randn(5, 8, requires_grad=True)
    with SoftReLUs(0.5):
        y = relu(1 * x)
    y.sum().backward()
    assert torch.equal(y, x.relu())
    assert torch.allclose(x.grad, (x / (0.5 * x.abs().mean(1, keepdim=True))).sigmoid())


def test_a_gradient_that_the_model_takes_itself_stays_exact():
    x = torch.randn(5, 8, requires_grad=True)
    with SoftReLUs(0.5):
        (inner,) = torch.autograd.grad(x.relu().sum(), x)
    assert torch.equal(inner, (x > 0).float())


@pytest.mark.parametrize(("is_normal", "draw"), [(True, torch.randn), (False, torch.rand)])
def test_deployed_draws_are_those_of_format_1(is_normal, draw):
    draws, shapes, generator = noise.Draws(is_normal), [(3, 40), (7,)], make_generator(4)
    expected = [draw(shape, generator=generator) for shape in shapes]
    assert all(map(torch.equal, draws(4, shapes, CPU), expected))
    assert draws(4, shapes, CPU)[0] is draws(4, shapes, CPU)[0]
    assert not torch.equal(draws(5, shapes, CPU)[0], draws(7, shapes, CPU)[0])


def test_an_attacks_draws_are_normal_and_uncorrelated_for_a_layer_of_any_size():
    shapes = [(500, 40), (1500, 1000)]
    for first, second in zip(*(noise.Draws(True)(seed, shapes, CPU) for seed in (5, 7)), strict=True):
        moments = first.mean(), first.std(), (first * second).mean()
        assert first.shape in shapes and moments == pytest.approx((0, 1, 0), abs=0.03)


def test_noise_from_the_table_is_uniform_and_differs_between_samples():
    values = noise.uniform((600, 3, 32, 32), make_generator(0), CPU).flatten(1)
    assert (values.histc(10, 0, 1) / values.numel()).tolist() == pytest.approx([0.1] * 10, abs=0.003)
    assert (values.corrcoef().triu(1).abs() > 0.1).sum() < 0.001 * 600 * 599 / 2  # two windows may coincide


def test_the_best_of_several_queries_is_passed_on_with_its_point():
    margins, seen = torch.randn(8, 6), []
    observe = BestOfSeveral(lambda _, points, response: seen.append((points[:, 0], response.margin)), 8, 3)
    for margin in margins:
        observe(torch.arange(6), 10 * margin[:, None], Response(margin, None, None))
    for (point, margin), part in zip(seen, margins.split([1, 3, 3, 1]), strict=True):
        assert torch.equal(margin, part.amax(0)) and torch.equal(point, 10 * margin)


def test_square_gives_up_only_on_samples_that_are_out_of_reach(net, digits, monkeypatch):
    found = rsbench.evaluate(net, *digits, "0.05", attack="square", queries=400)
    monkeypatch.setattr("rsbench.attacks.observers._FEWEST_COMPARED", 1000)
    every_query = rsbench.evaluate(net, *digits, "0.05", attack="square", queries=400)
    assert correct(found) == pytest.approx(correct(every_query), abs=1)
    assert passes(found, "square") < 0.7 * passes(every_query, "square")


@pytest.mark.parametrize(("width", "stretches", "largest"), [(64, True, 512), (64, False, 128), (784, True, 128)])
def test_only_tiny_inputs_exceed_the_default_batch(width, stretches, largest):
    x, sizes = torch.rand(600, width), []
    (found,) = Batcher(128, stretches=stretches).map(lambda part: (sizes.append(len(part)) or part,), x)
    assert torch.equal(found, x) and max(sizes) == largest


def test_successes_on_a_random_competitor_are_tried_in_bulk_at_no_loss(trained_run, digits, monkeypatch):
    model, sizes, query = rsbench.load_model(trained_run, "bnn"), [], ModelOracle.query

    def recorded(self, x, rows, loss=None, draws=None):
        sizes.append(len(draws or ()))
        return query(self, x, rows, loss, draws)

    def attacked():
        sizes.clear()
        return correct(rsbench.evaluate(model, *digits, "0.1", attack="adaptive", effort="quick")), sizes.count(16)

    monkeypatch.setattr(ModelOracle, "query", recorded)
    left, trials = attacked()
    monkeypatch.setattr("rsbench.attacks.adaptive.phases._TRIED_EVERY", 1)
    left_by_each, each_trial = attacked()
    assert left == pytest.approx(left_by_each, abs=1) and 0 < left[0] < 80 and 0 < trials < each_trial / 2
