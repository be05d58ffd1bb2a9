"""L1, L0 and patches: their geometry, and every attack against the exact answer on linear models."""

import itertools
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from toys import broken_at, correct, linear_problem

import rsbench
from rsbench import InputError
from rsbench.config.settings import Settings
from rsbench.threats import NORMS, ThreatGrid

SPARSE = ["l1", "l0", "patch"]


def most_gain(w, x, norm, eps, low=0.0, high=1.0):
    """Of the linear function w, both (C, H, W), by enumeration."""
    room = np.where(w > 0, high - x, x - low)
    if norm == "l1":
        gain = 0.0
        for slope, width in sorted(zip(np.abs(w).flat, room.flat, strict=True), reverse=True):
            gain, eps = gain + slope * min(width, eps), eps - min(width, eps)
        return gain
    pixels, eps = (np.abs(w) * room).sum(0), int(eps)
    if norm == "l0":
        return np.sort(pixels, None)[::-1][:eps].sum()
    return max(pixels[i : i + eps, j : j + eps].sum() for i, j in np.ndindex(pixels.shape))


def exactly_broken_at(model, x, y, norm, grid, **box):
    weight, scores = model[1].weight.double().numpy(), model(x).double().numpy()
    planes = x.shape[1:] if x.ndim == 4 else (1, 1, *x.shape[1:])[-3:]
    box, found = {name: limit.reshape(planes) for name, limit in box.items()}, np.full(len(x), np.inf)
    for (row, label), target, eps in itertools.product(enumerate(y.tolist()), range(len(weight)), grid):
        w, point = (weight[target] - weight[label]).reshape(planes), x[row].double().numpy().reshape(planes)
        if target != label and most_gain(w, point, norm, eps, **box) >= scores[row, label] - scores[row, target]:
            found[row] = min(found[row], eps)
    return found


def confident(classes, shape, seed):
    """Samples that lie some way from the boundary, and some of whose values are at the limits."""
    model, x, _ = linear_problem(classes, shape, 30, seed)
    weight = model[1].weight[torch.arange(30) % classes].view_as(x)
    x = (x + torch.linspace(0, 0.5, 30).view(-1, *[1] * len(shape)) * weight.sign()).clamp(0, 1)
    return model, x, model(x).argmax(1)


@pytest.mark.parametrize("norm", SPARSE)
@pytest.mark.parametrize(("classes", "shape"), [(2, (3, 5, 6)), (10, (1, 7, 6)), (14, (4, 7))])
def test_no_attack_beats_the_truth_and_adaptive_meets_it(norm, classes, shape):
    (model, x, y), grid = confident(classes, shape, classes), [0.7, 2, 4.5] if norm == "l1" else [1, 2, 4]
    truth = exactly_broken_at(model, x, y, norm, grid)
    assert len({*truth}) > 2
    results = rsbench.evaluate(model, x, y, grid, norm=norm, queries=100, effort="quick", surrogate=model)
    assert (np.asarray(broken_at(results, "adaptive")) == truth).all()
    assert (np.asarray(broken_at(results)) == truth).all() and "outside_threat" not in {*results.flags["flag"]}
    for attack in ("pgd", "square"):
        assert 30 - correct(results, attack)[-1] > 0.5 * np.isfinite(truth).sum(), attack
    sizes = NORMS[norm].distance(results.adversarial().double() - x.double()).numpy()
    assert (sizes <= np.where(np.isinf(truth), 0, truth) + 1e-6).all()


@pytest.mark.parametrize("norm", SPARSE)
def test_bounds_of_each_feature_and_fixed_ones(norm):
    model, x, y = confident(3, (12,), 0)
    high = torch.linspace(1, 3, 12)
    low, grid = -high / 2, [1, 2, 3]
    box = {"low": low.numpy().copy(), "high": high.numpy().copy()}
    x[:, 5] = box["low"][5] = box["high"][5] = 0.5
    y = model(x).argmax(1)
    results = rsbench.evaluate(model, x, y, grid, norm=norm, bounds=(low, high), fixed=[5], attack="adaptive")
    assert (np.asarray(broken_at(results)) == exactly_broken_at(model, x, y, norm, grid, **box)).all()
    assert (results.adversarial()[:, 5] == 0.5).all()


def test_sizes():
    offsets = torch.zeros(3, 3, 6, 8)
    offsets[1, :, 2, 3], offsets[2, 0, 1, 2], offsets[2, 2, 3, 6] = 0.5, -0.25, 1e-9
    sizes = {norm: NORMS[norm].distance(offsets).tolist() for norm in SPARSE}
    assert NORMS["l0"].distance(torch.ones(1, 5, 6)) == 30  # a grey image without its channel
    assert sizes == {"l1": [0, 1.5, 0.25], "l0": [0, 1, 2], "patch": [0, 1, 5]}


def test_the_l1_projection_is_the_nearest_point():
    x = (2 * torch.rand(6, 10) - 0.5).clamp(0, 1)
    wanted = x + torch.randn_like(x)
    found = ThreatGrid(NORMS["l1"], (Fraction(3, 2),)).around(x).project(wanted)
    for origin, aim, ours in zip(x.double().numpy(), wanted.double().numpy(), found.numpy(), strict=True):
        way, room = np.abs(aim - origin), np.where(aim > origin, 1 - origin, origin)
        budget = {"type": "ineq", "fun": lambda sizes: 1.5 - sizes.sum()}
        best = minimize(
            lambda sizes, way=way: ((way - sizes) ** 2).sum(),
            0 * way,
            bounds=[(0, r) for r in room],
            constraints=budget,
        )
        assert np.allclose(ours, origin + np.sign(aim - origin) * best.x, atol=2e-3)


@pytest.mark.parametrize("norm", SPARSE)
def test_every_move_stays_inside_with_an_eps_for_each_sample(norm):
    x, generator = (2 * torch.rand(30, 3, 7, 9) - 0.5).clamp(0, 1), torch.Generator().manual_seed(0)
    grid, levels = ThreatGrid(NORMS[norm], (Fraction(1), Fraction(3), Fraction(7))), torch.arange(30) % 3
    threat = grid.around(x, levels)
    points = [
        threat.project(x + 5 * torch.randn_like(x)),
        threat.random_point(generator),
        threat.square_start(generator),
    ]
    for side in (6, 3, 1, 1, 2, 1):
        points.append(threat.square_step(points[-1], side, generator))
        assert (points[-1] != points[-2]).flatten(1).any(1).float().mean() > 0.5
    for size in (1.0, 0.3, 0.01):
        threat, moved = threat.advance(points[-1], torch.randn_like(x), size)
        points += [threat.step(points[-1], torch.randn_like(x), size), moved]
    for point in points:
        assert grid.contains(point, x, levels).all() and torch.allclose(threat.project(point), point, atol=1e-5)
        assert not grid.contains(point, x, 0)[levels == 2].all()


@pytest.mark.parametrize(
    ("norm", "eps", "cause"),
    [
        ("l0", "8/255", "no whole number.*1 to 50"),
        ("l0", 65, "more than the 64.*1 to 50"),
        ("patch", 9, "more than the 8.*2 to 8 of 32"),
        ("patch", "0:2:0.5", "no whole number"),
        ("l1", 100, "more than 64.*1 to 25"),
    ],
)
def test_a_senseless_eps_is_refused_with_the_usual_range(net, digits, norm, eps, cause):
    with pytest.raises(InputError, match=cause):
        rsbench.evaluate(net, *digits, eps, norm=norm)


def test_a_range_of_counts_has_whole_points():
    assert Settings(norm="patch").grid("0:5").eps == (0, 1, 2, 3, 4, 5)


def test_inputs_whose_pixels_cannot_be_counted_are_refused():
    model, x, y = linear_problem(3, (6, 6, 3))
    with pytest.raises(InputError, match="channels last"):
        rsbench.evaluate(model, x, y, 2, norm="l0", bounds=(0, 1))
    with pytest.raises(InputError, match="finite `bounds`"):
        rsbench.evaluate(model, x.flatten(1), y, 2, norm="l0", bounds=(0, None))


def test_a_tables_features_stay_in_their_training_range():
    values = np.random.RandomState(0).rand(120, 4)
    pd.DataFrame(values * 50, columns=[*"abcd"]).assign(kind=values[:, :3].sum(1) > 1.5).to_csv("t.csv", index=False)
    settings = {"data": "t.csv", "target": "kind", "model": "cnn", "epochs": 30, "out": "run", "effort": "quick"}
    results = rsbench.attack(**settings, norm="l0", eps="0:3", attack="adaptive", save_adversarial=True)
    clean, one, *_, three = correct(results)
    assert clean > one > three == 0 and rsbench.verify("run").ok
    saved = np.load(rsbench.export("run")[0])
    assert (saved["x_test"] >= 0).all() and (saved["x_test"] <= 50).all()
    with pytest.raises(InputError, match="a table has none"):
        rsbench.attack(**settings, norm="patch", eps=2)


@pytest.mark.parametrize(
    ("attack", "norms"),
    [
        ("torchattacks:PGD", "linf l2"),
        ("torchattacks:FAB", "linf l2 l1"),
        ("torchattacks:EADL1", "l1"),
        ("torchattacks:OnePixel", "l0"),
        ("torchattacks:GN", ""),
        ("art:PGD", "linf l2 l1"),
        ("art:Square", "linf l2"),
        ("autoattack", "linf l2 l1"),
    ],
)
def test_a_library_attack_is_taken_under_its_own_norms_only(attack, norms):
    from rsbench.attacks.registry import find_attack

    for name, norm in NORMS.items():
        if name in norms.split():
            assert find_attack(attack, norm).name == attack
        else:
            with pytest.raises(InputError, match="does not attack in"):
                find_attack(attack, norm)


@pytest.mark.slow
@pytest.mark.parametrize(("attack", "norm"), [("art:PGD(max_iter=10)", "l1"), ("torchattacks:OnePixel(steps=2)", "l0")])
def test_library_attacks_break_samples_in_the_sparse_norms(net, digits, attack, norm):
    results = rsbench.evaluate(net, digits[0][:20], digits[1][:20], [0, 6], norm=norm, attack=attack)
    assert correct(results)[1] < correct(results)[0]


@pytest.mark.parametrize("norm", SPARSE)
def test_the_other_stages_work_and_verify(net, digits, norm):
    (x, y), settings = digits, {"norm": norm, "effort": "quick", "out": "run", "save_adversarial": True}
    scores = rsbench.uncertainty(net, x[:20], y[:20], 3, ood=x[20:40].flip(2), score="entropy", **settings)
    assert scores.ood["auroc"].iloc[1] < scores.ood["auroc"].iloc[0] - 0.1
    audit = rsbench.audit(net, x[:20], y[:20], 3, queries=20, **settings)
    assert audit.verdicts["verdict"].item() != "masked" and audit.verdicts["corrected_accuracy"].item() < 0.9
    assert rsbench.verify("run", net).ok and f"{NORMS[norm].symbol} ε" in rsbench.write_report("run").read_text()
