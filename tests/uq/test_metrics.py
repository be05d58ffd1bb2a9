"""Each score and metric against a slow, obvious version."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import integrate
from sklearn.covariance import ledoit_wolf
from torch import nn
from toys import COMPETITORS

import rsbench
from rsbench.attacks.deployed import DeployedModel
from rsbench.core.classifier import complement, entropy
from rsbench.core.compute import Batcher
from rsbench.models import dirichlet
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec
from rsbench.uq import metrics
from rsbench.uq.penalty import diagnose
from rsbench.uq.scores import SCORES
from rsbench.uq.scores.function import ScoreFunction, feature_layer, why_unsupported

random = np.random.default_rng


def tied_groups(seed):
    draw = random(seed).integers
    inside, outside = draw(0, 6, draw(2, 40)).astype(float), draw(2, 9, draw(2, 40)).astype(float)
    outside[0] = np.inf
    return inside, outside


def average_precision(positive, negative):
    return np.mean([(positive >= s).sum() / ((positive >= s).sum() + (negative >= s).sum()) for s in positive])


@pytest.mark.parametrize("seed", range(8))
def test_detection_metrics_agree_with_counting_pairs(seed):
    inside, outside = tied_groups(seed)
    wins = (outside[:, None] > inside) + 0.5 * (outside[:, None] == inside)
    assert metrics.auroc(inside, outside).value == pytest.approx(wins.mean())
    expected = average_precision(-inside, -outside), average_precision(outside, inside)
    assert metrics.precisions(inside, outside) == pytest.approx(expected)
    limit = min(t for t in inside if Fraction(int((inside <= t).sum()), len(inside)) >= Fraction(95, 100))
    assert metrics.fpr95(inside, outside) == pytest.approx((outside <= limit).mean())


def test_the_auroc_interval_has_delongs_width_and_covers_the_truth():
    rng, truth = random(0), 0.5 * (1 + math.erf(0.5))
    found = [metrics.auroc(rng.normal(size=80), rng.normal(1, size=30)) for _ in range(300)]
    assert 0.92 <= np.mean([area.low <= truth <= area.high for area in found]) <= 0.98
    inside, outside = rng.integers(0, 6, 900).astype(float), rng.integers(1, 7, 700).astype(float)
    wins = (outside[:, None] > inside) + 0.5 * (outside[:, None] == inside)
    deviation = math.sqrt(wins.mean(0).var(ddof=1) / 900 + wins.mean(1).var(ddof=1) / 700)
    area = metrics.auroc(inside, outside)
    assert area.high - area.low == pytest.approx(2 * 1.96 * deviation, rel=0.01)


def test_one_class_is_undefined_and_a_few_perfect_samples_are_not_certain():
    assert math.isnan(metrics.auroc(np.arange(5.0), np.empty(0)).value)
    assert math.isnan(metrics.share(np.empty(0, bool)).value)
    assert metrics.auroc(np.zeros(5), np.zeros(7)).value == 0.5
    perfect = metrics.auroc(np.arange(100.0), np.array([200.0, 300.0]))
    assert perfect.value == 1 and perfect.low < 0.5
    assert metrics.risk_curve(np.arange(4.0), np.zeros(4, bool)).tolist() == [0] * 4


def test_the_risk_curve_is_the_mean_over_all_orders_of_ties():
    scores, wrong = np.array([2.0, 1, 1, 2, 0, 2]), np.array([1, 0, 1, 0, 0, 1], bool)
    orders = [list(o) for o in itertools.permutations(range(6)) if (np.diff(scores[list(o)]) >= 0).all()]
    expected = np.mean([wrong[order].cumsum() / np.arange(1, 7) for order in orders], axis=0)
    assert metrics.risk_curve(scores, wrong) == pytest.approx(expected)


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (2, 1), (5, 5), (5, 1)])
def test_calibration_agrees_with_its_formulas(classes, present):
    probs, labels = random(0).dirichlet([0.3] * classes, 200), random(1).integers(0, present, 200)
    probs[0] = np.eye(classes)[labels[0]]
    top, right = probs.max(1), probs.argmax(1) == labels
    bins = np.minimum((top * 15).astype(int), 14)
    expected = {
        "ece": sum(abs(top[bins == k].sum() - right[bins == k].sum()) for k in range(15)) / 200,
        "nll": -np.log(probs[np.arange(200), labels]).mean(),
        "brier": ((probs - np.eye(classes)[labels]) ** 2).sum(1).mean(),
    }
    assert metrics.calibration(probs, labels, right) == pytest.approx(expected)


def test_conformal_sets_cover_as_promised_even_with_few_samples():
    rng = random(0)
    covered = [metrics.conformal_limit(rng.uniform(size=19), 0.9) for _ in range(2000)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.005)  # a uniform score is covered with that probability
    assert metrics.conformal_limit(np.arange(8.0), 0.9) == math.inf
    assert metrics.conformal_limit(np.arange(9.0), 0.9) == 8


def test_scores_keep_their_digits_and_gradients_where_probabilities_round_to_one():
    z = torch.tensor([[100.0, 0.0, -torch.inf]], dtype=torch.float64, requires_grad=True)
    assert complement(z.log_softmax(1))[0, 0].item() == pytest.approx(math.exp(-100), rel=1e-9, abs=0)
    doubt = entropy(z.log_softmax(1))
    assert doubt.item() == pytest.approx(101 * math.exp(-100), rel=1e-9, abs=0)
    assert torch.autograd.grad(doubt.log(), z)[0][0].tolist() == pytest.approx([-100 / 101, 100 / 101, 0])
    alpha = torch.tensor([[1e20, 1e18, 1e17]], dtype=torch.float64)
    assert dirichlet.mutual_information(alpha).item() == pytest.approx(1 / alpha.sum().item(), rel=1e-6, abs=0)


def test_mutual_information_of_a_beta_agrees_with_integration():
    from scipy.stats import beta
    from scipy.stats import entropy as shannon

    expected = integrate.quad(lambda p: beta.pdf(p, 2, 5) * shannon([p, 1 - p]), 0, 1)[0]
    found = dirichlet.uncertainty_scores(torch.tensor([[2.0, 5.0]], dtype=torch.float64))
    assert found["expected_entropy"].item() == pytest.approx(expected)
    assert found["mutual_information"].item() == pytest.approx(shannon([2, 5]) - expected)


def test_generic_scores_agree_with_their_papers_formulas(net, digits):
    x, y = digits
    model, features = examine(net, ModelSpec(), x[:4], 10).model, net[:-1](x).detach().double()
    fitted = {"mahalanobis": SCORES["mahalanobis"].fit(features[:70], y[:70])}
    gauge = ScoreFunction(DeployedModel(model, 1, Batcher(32)), fitted, feature_layer(model, x[:4])[0])
    found = gauge.read(["msp", "entropy", "energy", "odin", "mahalanobis"], x, y)[1]
    start = x.clone().requires_grad_()
    z = net(start).double()
    nn.functional.cross_entropy(z / 1000, z.argmax(1)).backward()
    odin = 1 - (net(x - 0.0014 * start.grad.sign()).double() / 1000).softmax(1).amax(1)
    means = torch.stack([features[:70][y[:70] == k].mean(0) for k in range(10)])
    covariance = ledoit_wolf((features[:70] - means[y[:70]]).numpy(), assume_centered=True)[0]
    offsets = features[:, None] - means
    distance = (offsets @ torch.tensor(np.linalg.inv(covariance)) * offsets).sum(2).amin(1)
    spread = torch.distributions.Categorical(logits=z).entropy()
    expected = torch.stack([1 - z.softmax(1).amax(1), spread, -z.logsumexp(1), odin, distance], 1)
    assert torch.allclose(found, expected, rtol=1e-4, atol=1e-9)
    assert torch.allclose(found[:, 3], odin, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", COMPETITORS)
def test_every_score_is_higher_on_a_blend_of_two_classes(trained_run, digits, name):
    (x, y), model = digits, rsbench.load_model(trained_run, name)
    names = [score for score, why in why_unsupported(model, x[:2], 4, False).items() if not why and score != "ash"]
    blends = ((x + x.roll(1, 0)) / 2)[y != y.roll(1)]
    sure, unsure = (
        ScoreFunction(DeployedModel(model, 4, Batcher(128))).read(names, part, y[: len(part)])[1].T
        for part in (x, blends)
    )
    areas = {
        score: metrics.auroc(*pair).value for score, *pair in zip(names, sure.numpy(), unsure.numpy(), strict=True)
    }
    assert {"msp", "entropy"} <= areas.keys() and min(areas.values()) > 0.6, areas


def test_one_less_plausibility_is_the_nonconformity_of_random_sets(trained_run, digits):
    model = rsbench.load_model(trained_run, "rsnn")
    raw = model.predict(digits[0]).raw
    found = model.nonconformity(raw)
    assert torch.allclose(found["plausibility"], 1 - model.head.plausibility(model.head.masses(raw)), atol=1e-12)
    assert torch.allclose(found["probability"], 1 - model.log_probs(raw).exp(), atol=1e-12)


@pytest.mark.parametrize(
    ("on_right", "on_wrong", "errors", "verdict"),
    [
        (0.1, 0.8, 10, "sound"),
        (0.6, 0.9, 10, "suppressed"),
        (0.3, 0.3, 10, "ranking-failed"),
        (0.1, 0.8, 0, "inconclusive"),
    ],
)
def test_the_over_penalty_verdict_and_joint_score(on_right, on_wrong, errors, verdict):
    right = np.arange(100) >= errors
    found = diagnose(np.where(right, on_right, on_wrong), right, [0.7, 0.9], 0.5, 0.95, (2, 3, 5))
    accepted = ((100 - errors) * (on_right < 0.5) + errors * (on_wrong < 0.5)) / 100
    assert found.verdict == verdict
    assert found.joint_score == pytest.approx(2 * (on_right < 0.5) + 3 * 0.8 - 5 * abs(accepted - 0.95))
