import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from toys import Around, broken_at, correct, linear_problem

import rsbench
from rsbench import InputError


@pytest.mark.parametrize(
    ("norm", "eps"), [("linf", "0:0.06:0.02"), ("l2", "0:0.3:0.1"), ("l1", "0:0.6:0.2"), ("l0", 1), ("patch", 1)]
)
def test_with_two_classes_targeted_equals_untargeted(norm, eps):
    model, x, y = linear_problem(2, n=30)
    x = (x + torch.linspace(0, 0.2, 30).view(-1, 1, 1, 1) * model[1].weight[y].view_as(x).sign()).clamp(0, 1)
    y = model(x).argmax(1)
    results = rsbench.evaluate(model, x, y, eps, norm=norm, toward="next", attack="fgsm,adaptive", effort="quick")
    assert 0 < correct(results)[-1] < 30
    for attack in ("fgsm", "adaptive"):
        assert correct(results, f"{attack}@toward-next") == correct(results, attack)


def least_eps(model, x, target):
    """In L∞, by a linear program."""
    w, b, d = model[1].weight.double().numpy(), model[1].bias.double().numpy(), x.numel()
    x, eye, ones = x.flatten().double().numpy(), np.eye(d), np.ones((d, 1))
    rows = np.block([[w - w[target], np.zeros((len(w), 1))], [eye, -ones], [-eye, -ones]])
    return linprog([0] * d + [1], rows, [*(b[target] - b), *x, *-x], bounds=(0, 1)).fun


def test_only_the_target_is_a_success_and_adaptive_nears_the_truth():
    model, x, y = linear_problem(6, n=40)
    grid = [0.03, 0.06, 0.12]
    results = rsbench.evaluate(
        model, x, y, grid, toward=2, queries=50, surrogate=model, out="run", save_adversarial=True
    )
    truth = np.array([np.inf if label == 2 else least_eps(model, one, 2) for one, label in zip(x, y, strict=True)])
    names = {*results.targeted["attack"]}
    assert names == {
        f"{name}@toward-2" for name in ("fgsm", "pgd", "margin", "square", "transfer", "noise", "adaptive")
    }
    for name in names:
        found = np.asarray(broken_at(results, name))
        assert (found >= truth).all() and (np.asarray(broken_at(results)) <= found).all()
    found, rates = np.asarray(broken_at(results, "adaptive@toward-2")), results.targeted.set_index(["attack", "eps"])
    for eps in grid:
        assert (found[truth < 0.98 * eps] <= eps).all()
        assert [*rates.loc[("adaptive@toward-2", eps), ["n", "reached"]]] == [(y != 2).sum(), (found <= eps).sum()]
    assert rates.loc[("pgd@toward-2", 0.12), "reached"] > 0.7 * (truth < 0.12).sum() > 5
    assert "not robust accuracy" in " ".join(results.notes) and "Driven to the target" in str(results)
    assert rsbench.verify("run", model).ok and "Driven to the target" in rsbench.write_report("run").read_text()
    pd.testing.assert_frame_equal(pd.read_csv("run/targeted.csv"), results.targeted, check_dtype=False)


def test_a_random_target_is_wrong_and_the_same_in_any_shard_or_seed(net, digits):
    settings = {"toward": "random", "attack": "fgsm"}
    whole, parts = (
        rsbench.evaluate(net, *digits, 0.1, **settings, **own).samples.dropna(subset="target")
        for own in ({}, {"shard_size": 30, "seeds": 3})
    )
    assert [*whole["target"]] == [*parts["target"]] and len(whole) > 90
    assert {*(whole["target"] - whole["label"]) % 10} == {*range(1, 10)}


def test_masked_gradients_are_repaired_on_the_way_to_the_target(net, digits):
    masked = Around(net, after=lambda logits: (1000 * logits).softmax(1))
    x, y, settings = digits[0][:30], digits[1][:30], {"toward": "next", "attack": "adaptive", "effort": "quick"}
    honest, repaired = (
        rsbench.evaluate(one, x, y, 0.25, **settings).targeted["reached"].item() for one in (net, masked)
    )
    assert repaired >= honest - 1 > 10


def test_next_passes_over_a_reject_class():
    model, x, _ = linear_problem(4)
    y = model(x)[:, :3].argmax(1)
    samples = rsbench.evaluate(model, x, y, 0.2, toward="next", attack="margin", reject_class=3).samples.dropna(
        subset="target"
    )
    assert [*samples["target"]] == [*(samples["label"] + 1) % 3] and samples["broken_at"].notna().any()


def test_a_class_goes_by_its_name(cli, project):
    data = dict(np.load("data.npz"))
    np.savez("data.npz", **data, class_names=[*"abcdefghij"])
    printed = cli(*project, "--toward", "d")
    assert "margin@toward-3" in printed and "the class d" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"toward": "cat"}, "Unknown class"),
        ({"toward": 10}, "never answers with class 10"),
        ({"toward": 1, "attack": "pgd-own"}, "can aim none"),
        ({"attack": "pgd-own@toward-1"}, "There is no attack"),
    ],
)
def test_bad_targets_are_refused(net, digits, settings, cause):
    with pytest.raises(InputError, match=cause):
        rsbench.evaluate(net, *digits, 0.1, **settings)
