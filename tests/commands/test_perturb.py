"""rsbench.perturb: an attack as a plain call."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Around, broken_at, exact_distance, linear_problem

import rsbench
from rsbench import InputError
from rsbench.attacks.registry import ATTACKS
from rsbench.threats import NORMS

FEW = {"steps": 5, "queries": 20, "effort": "quick"}


@pytest.fixture
def no_disk(monkeypatch):
    monkeypatch.setattr("tempfile.mkdtemp", lambda *_, **__: pytest.fail("It made a temporary folder"))
    yield
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("attack", sorted(ATTACKS.keys() - {"greedy"}))
def test_every_attack_gives_allowed_points_and_success_is_the_models_own_answer(attack, net, digits):
    x, y = digits
    found = rsbench.perturb(net, x, y, 0.1, attack, surrogate=net, **FEW)
    assert found.x.shape == x.shape and not found.x.requires_grad and found.passes > 0
    assert (found.x.double() - x.double()).abs().max() <= 0.1 + 1e-6 and 0 <= found.x.min() <= found.x.max() <= 1
    assert found.success.equal(net(found.x).argmax(1) != y)
    wrong = net(x).argmax(1) != y
    assert wrong.any() and found.x[wrong].equal(x[wrong])


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.4), ("l1", 1.5), ("l0", 2), ("patch", 2), ("spatial", 30)])
def test_every_threat(norm, eps, net, digits):
    x, y = digits
    found = rsbench.perturb(net, x, y, eps, "adaptive", norm, effort="quick")
    assert found.success.equal(net(found.x).argmax(1) != y) and found.success.sum() > 10
    if norm != "spatial":
        assert NORMS[norm].distance(found.x.double() - x.double()).max() <= eps + 1e-5


def test_a_sample_that_is_not_broken_gets_its_strongest_point():
    model, x, y = linear_problem(2)
    found, direction = (
        rsbench.perturb(model, x, y, 0.01, "margin"),
        (model[1].weight[1 - y] - model[1].weight[y]).sign(),
    )
    left = exact_distance(model, x, y, "linf") > 0.01
    assert found.success.equal(~left) and 0 < left.sum() < len(x)
    assert torch.allclose(found.x[left], (x + 0.01 * direction.view_as(x))[left], atol=1e-6)


def test_it_breaks_what_evaluate_breaks_and_a_seed_repeats(net, digits):
    first, again, other = (rsbench.perturb(net, *digits, 0.08, seed=seed, steps=2) for seed in (1, 1, 2))
    assert first.x.equal(again.x) and not first.x.equal(other.x)
    exact = rsbench.perturb(net, *digits, 0.08, "fgsm")
    assert exact.success.equal(broken_at(rsbench.evaluate(net, *digits, 0.08, attack="fgsm"), "fgsm") <= 0.08)


def test_in_a_training_loop_it_leaves_no_trace(net, digits, capfd, no_disk):
    model = nn.Sequential(net, nn.Dropout(0.5)).train()
    model(digits[0]).sum().backward()
    before = [one.clone() for one in (*model.state_dict().values(), *(weight.grad for weight in model.parameters()))]
    generator = torch.get_rng_state()
    with torch.no_grad():
        assert rsbench.perturb(model, *digits, 0.2).success.float().mean() > 0.5
    after = (*model.state_dict().values(), *(weight.grad for weight in model.parameters()))
    assert all(map(torch.equal, before, after)) and generator.equal(torch.get_rng_state())
    assert all(part.training for part in model.modules()) and all(one.requires_grad for one in model.parameters())
    assert capfd.readouterr() == ("", "")


def test_evaluate_without_out_touches_no_disk_either(net, digits, no_disk):
    assert rsbench.evaluate(net, *digits, 0.1, attack="pgd").adversarial().shape == digits[0].shape


def test_toward_a_target(net, digits):
    x, y = digits
    found = rsbench.perturb(net, x, y, 0.25, toward="next")
    assert found.success.equal(net(found.x).argmax(1) == (y + 1) % 10) and found.success.sum() > 30


def test_standardised_inputs_come_back_standardised(net, digits):
    x, y = (digits[0] - 0.3) / 0.5, digits[1]
    model = Around(net, lambda x: 0.5 * x + 0.3)
    found = rsbench.perturb(model, x, y, 0.1, mean=0.3, std=0.5, standardised=True)
    assert (found.x - x).abs().max() == pytest.approx(0.2, abs=1e-5)
    assert found.success.equal(model(found.x).argmax(1) != y)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eps": "0:0.1"}, "one ε"),
        ({"attack": "pgd,fgsm"}, "one attack"),
        ({"attack": "transfer"}, "surrogate"),
        ({"step": 3}, "steps"),
        ({"out": "run"}, "keyword"),
        ({"eps": 8}, "8/255"),
    ],
)
def test_refusals(settings, words, net, digits):
    with pytest.raises(InputError, match=words):
        rsbench.perturb(net, *digits, **{"eps": 0.1} | settings)


def test_a_loader_is_refused(net, digits):
    with pytest.raises(InputError, match="one batch"):
        rsbench.perturb(net, DataLoader(TensorDataset(*digits)), None, 0.1)
