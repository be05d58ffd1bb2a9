from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from graphs import LAYERS, SHAPE, attacked, ball, mlp, network
from scipy.optimize import linprog
from torch import nn

from rsbench.certification import milp
from rsbench.certification.activations import RELU, SIGMOID, ReLU, Sigmoid
from rsbench.certification.branch import Search
from rsbench.certification.crown import Crown
from rsbench.certification.dual import Subproblems, proved_bound, tuned
from rsbench.certification.nodes import Maximum, Nonlinear
from rsbench.certification.problem import reduce
from rsbench.certification.region import Region
from rsbench.certification.trace import trace
from rsbench.core.deadline import Deadline

NEVER = Deadline(None)
ONE = torch.ones(1, 1, dtype=torch.float64)


@cache
def traced(name, seed):
    net = network(name, seed)
    x = (1.4 * torch.rand(1, *SHAPE) - 0.2).clamp(0, 1)
    return net, x, trace(net, x)


def check_bounds(name, seed, norm, eps):
    torch.manual_seed(seed)
    net, x, graph = traced(name, seed)
    (grid, region), weights = ball(x, norm, eps), torch.cat([torch.eye(3), -torch.eye(3)]).double()
    crown, reached = Crown(graph, region, NEVER), attacked(net, x, grid, weights, 10)
    assert (crown.lowest(weights) <= reached).all()

    reduced = reduce(crown, weights)
    search = Search(reduced, lambda _: False)
    search.tighten(NEVER)
    problem, objectives = reduced.problem, (reduced.weights, reduced.constants)
    parts = tuned(problem, *objectives, Subproblems.whole(problem, search.low, search.high, 6), 8, NEVER)[0]
    assert (proved_bound(problem, *objectives, parts) <= reached).all()

    points = grid.around(x.repeat_interleave(6, 0)).random_corner(torch.default_generator)
    v = problem.run((points - x).flatten(1).T.double())
    allowance = net(points).double() @ weights.T - (v.T @ reduced.weights + reduced.constants)
    assert -2e-5 < allowance.min() <= allowance.max() < 0.01
    for layer in problem.layers:
        z = layer.products[0] @ v[: problem.inputs + layer.units.start] + layer.bias
        assert (search.low[layer.units] - 1e-6 <= z.T).all()
        assert (search.high[layer.units] + 1e-6 >= z.T).all()
    for point in points.double():
        for node, value in (values := graph.values(point)).items():
            assert (value.clamp(*crown.bounds[node]) - value).abs().max() < 1e-6
            for sign in (1, -1) if isinstance(node, Nonlinear) else ():
                slope, intercept = node.activation.line(*crown.bounds[node.inputs[0]], sign > 0)
                assert (sign * (value - slope * values[node.inputs[0]] - intercept)).min() > -1e-6


@pytest.mark.parametrize("name", LAYERS)
def test_no_point_of_a_random_graph_is_outside_its_bounds(name):
    check_bounds(name, 0, *(("linf", "0.08"), ("l2", "0.1"))[len(name) % 2])


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_nor_at_other_seeds_and_radii(name):
    for seed, (norm, eps) in product((1, 2), [("linf", "0.002"), ("linf", "0.4"), ("l2", "0.05"), ("l2", "2")]):
        check_bounds(name, seed, norm, eps)


def test_uninitialised_memory_stays_out_of_the_graph():
    net, x = LAYERS["circular"](), torch.rand(1, *SHAPE)
    torch.use_deterministic_algorithms(True)  # which fills it with NaN
    try:
        graph = trace(net, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(value.isfinite().all() for value in graph.values(x.double()).values())
    assert torch.allclose(graph(x.double()).float(), net(x).flatten(), atol=1e-6)


@pytest.mark.parametrize("activation", [RELU, SIGMOID])
def test_every_allowed_line_bounds_its_activation(activation):
    ends = (torch.randn(2, 3000) * 10 ** torch.empty(3000).uniform_(-3, 2.5)).double()
    ends[0, :100], ends[1, 50:150] = 0, 0
    low, high = ends.aminmax(dim=0)
    z = torch.lerp(low, high, torch.linspace(0, 1, 201).double()[:, None])
    for below, place in product((True, False), (0, 0.3, 1)):
        slope = torch.lerp(*activation.slopes(low, high, below), place)
        touch = activation.touch(slope, low, high, torch.tensor(below))
        gap = activation(z) - activation(touch) - slope * (z - touch)
        assert (gap if below else -gap).min() > -1e-12


def test_the_bound_over_a_ball_in_a_box_is_the_true_minimum():
    x, columns = (2 * torch.rand(1, 30) - 0.5).clamp(0, 1), torch.randn(30, 20).double()
    for eps in ("0.01", "0.8", "9"):
        region = ball(x, "l2", eps)[1]
        bound, offsets = region.minimise(columns)
        assert offsets.norm(dim=0).max() <= region.radius * (1 + 1e-9)
        assert torch.allclose(bound, (columns * offsets).sum(0), rtol=0.01)


def by_brute_force(net, region):
    """The least output of a network with two hidden layers, from a linear program for each pattern of signs."""
    (w1, b1), (w2, b2), (w3, b3) = ((one.weight.double().numpy(), one.bias.double().numpy()) for one in net[1::2])
    b1, least = b1 + w1 @ (region.centre[0].numpy() - 0.5), np.inf
    for on1, on2 in product(*(map(np.array, product((0, 1), repeat=len(b))) for b in (b1, b2))):
        w, b, signs = w2 * on1 @ w1, w2 * on1 @ b1 + b2, 1 - 2 * np.r_[on1, on2]
        limits = [*zip(region.low, region.high, strict=True)]
        found = linprog((w3 * on2 @ w)[0], signs[:, None] * np.r_[w1, w], -signs * np.r_[b1, b], bounds=limits)
        least = min(least, found.fun + (w3 * on2 @ b + b3)[0]) if found.success else least
    return least


def decisions(net, region, least, step):
    """For limits just under and just over the least output: what each solver says of staying above."""
    reduced = reduce(Crown(trace(net, region.centre.float()), region, NEVER), ONE)
    for limit in (least - step, least + step):
        shifted = replace(reduced, constants=reduced.constants - limit)
        search = Search(shifted, lambda offset, limit=limit: bool(net(region.point(offset).float()) <= limit))
        search.tighten(NEVER)
        search.branch(Deadline(20))
        yield not len(search.constants), milp.solve(shifted, 0, 20) if milp.suits(shifted) else None


@pytest.mark.parametrize("seed", range(4))
def test_both_solvers_are_exact_beside_brute_force(seed):
    net = mlp(seed, widths=(4, 3, 3, 1))
    region = ball(torch.rand(1, 4), "linf", "0.4")[1]
    least = by_brute_force(net, region)
    (proves, solved), (overclaims, refuted) = decisions(net, region, least, 0.01)
    assert (proves, overclaims, solved[0], refuted[0]) == (True, False, True, False)
    assert float(net(region.point(refuted[1]).float())) == pytest.approx(least, abs=1e-3)


@pytest.mark.parametrize("scale", [1e-9, 1e10])
def test_milp_is_exact_in_any_units(scale):
    net, x = mlp(0, widths=(4, 3, 3, 1)), torch.rand(1, 4)
    region = ball(x, "linf", "0.4")[1]
    scaled = Region(scale * region.centre, scale * region.low, scale * region.high, scale * region.radius, True)
    reduced = reduce(Crown(trace(lambda x: net(x / scale), scale * x), scaled, NEVER), ONE)
    limits = by_brute_force(net, region) + np.array([-0.01, 0.01])
    assert [milp.solve(replace(reduced, constants=reduced.constants - one), 0, 20)[0] for one in limits] == [
        True,
        False,
    ]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("activation", "width"), [(nn.ReLU, 8), (nn.Sigmoid, 8), (nn.Tanh, 3)])
def test_branching_closes_in_on_the_least_value_of_a_dense_grid(activation, width, norm):
    net, x = mlp(3, activation, (2, width, width, 1)), torch.tensor([[0.3, 0.9]])
    grid, region = ball(x, norm, "0.25")
    points = torch.cartesian_prod(*[torch.linspace(0, 1, 401)] * 2)
    least = float(net(points[grid.contains(points, x)]).min())
    assert [proves for proves, _ in decisions(net, region, least, 0.03)] == [True, False]


def _shrunk(region, columns, minimise=Region.minimise):
    return minimise(replace(region, radius=0.2 * region.radius), columns)


PLANTED = {
    "an upper line through the origin": (ReLU, "touch", lambda _, slope, low, high, below: 0 * low, "relu", "linf"),
    "a sigmoid taken as monotone": (Sigmoid, "touch", lambda _, s, low, high, b: low.where(b, high), "tanh", "linf"),
    "a maximum bounded by one side": (Maximum, "interval", lambda _, b, excess, a: a, "max pool", "linf"),
    "half the radius": (Region, "minimise", _shrunk, "conv", "l2"),
}


@pytest.mark.parametrize("error", PLANTED)
def test_a_planted_error_fails_the_property(error, monkeypatch):
    *patch, layer, norm = PLANTED[error]
    check_bounds(layer, 0, norm, "0.1")
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        check_bounds(layer, 0, norm, "0.1")
