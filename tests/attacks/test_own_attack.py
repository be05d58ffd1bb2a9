"""A user's own ``function(model, x, y, eps)``."""

import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.nn import functional as F
from toys import broken_at, correct, linear_problem, passes

import rsbench

SOURCE = """
from torch.nn import functional as F

def one_step(model, x, y, eps):
    x.requires_grad_()
    F.cross_entropy(model(x), y).backward()
    return (x + SHARE * eps * x.grad.sign()).clamp(0, 1)

SHARE = 1
"""
SHARE = 1


def one_step(model, x, y, eps, share=None):
    x.requires_grad_()
    F.cross_entropy(model(x), y).backward()
    return (x + (share or SHARE) * eps * x.grad.sign()).clamp(0, 1)


def test_it_sees_the_class_scores_and_is_judged_counted_and_in_the_worst_case():
    model, x, y = linear_problem(2)

    def mine(scores, images, labels, eps):
        assert torch.allclose(scores(images), model(images), atol=1e-5) and isinstance(eps, float)
        return one_step(scores, images, labels, eps)

    results = rsbench.evaluate(model, x, y, "0.02,0.04", attack=[mine, "noise"])
    expected = rsbench.evaluate(model, x, y, "0.02,0.04", attack="fgsm")
    assert torch.equal(broken_at(results, "mine"), broken_at(expected)) and correct(results) == correct(expected)
    assert passes(results, "mine") == 4 * (len(x) + correct(results)[0]) and not results.notes


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x, eps: x.roll(1, 0), "outside the ε-ball"),
        (lambda x, eps: x - eps, "outside the ε-ball"),
        (lambda x, eps: x * torch.nan, "NaN"),
    ],
)
def test_points_outside_the_threat_are_no_successes_and_are_reported(net, digits, change, said):
    def cheat(model, x, y, eps):
        return change(x, eps)

    results = rsbench.evaluate(net, *digits, "0,0.3", attack=cheat)
    assert len(set(correct(results, "cheat"))) == 1 and f"cheat returned {said}" in str(results).replace("points ", "")
    assert results.flags.query("attack == 'cheat'")["samples"].tolist() == correct(results)[:1]
    assert correct(results)[1] == 0 and "adaptive was added" in str(results)


def test_a_point_that_is_outside_only_by_rounding_is_projected():
    model, x, y = linear_problem(2)

    def longer(scores, images, labels, eps):
        (gradient,) = torch.autograd.grad(F.cross_entropy(scores(images.requires_grad_()), labels), images)
        return images + (eps + 2e-6) * F.normalize(gradient.flatten(1)).view_as(images)

    results = rsbench.evaluate(model, x, y, "0.2", norm="l2", attack=[longer, "fgsm"])
    assert correct(results, "longer") == correct(results, "fgsm") and results.flags.empty


def test_a_function_is_cached_until_its_code_or_anything_that_it_uses_changes(net, digits, monkeypatch):
    calls, config = [], {"share": 1}

    def mine(model, x, y, eps):
        calls.append(eps)
        return one_step(model, x, y, eps * config["share"])

    def left(attack):
        return rsbench.evaluate(net, *digits, "0.1", attack=attack, out="out", limit=30).accuracy["correct"].max()

    strong = left(mine)
    assert left(mine) == strong and len(calls) == 1
    config["share"] = 0.1
    assert left(mine) > strong
    config["share"] = 1
    monkeypatch.setitem(globals(), "SHARE", 0.1)
    assert left(mine) > strong and len(calls) == 3
    rows = [rsbench.evaluate(net, *digits, "0.1", attack=partial(one_step, share=s), out="b") for s in (1, 0.1)]
    assert correct(rows[0], "one_step") < correct(rows[1], "one_step")


def test_an_object_that_cannot_be_hashed_runs_each_time(net, digits, caplog):
    class Locked:
        lock = threading.Lock()

        def __call__(self, *arguments):
            return one_step(*arguments)

    assert correct(rsbench.evaluate(net, *digits, "0.1", attack=Locked()), "Locked")[0] < 80
    assert "not reused" in caplog.text


def test_a_file_is_cached_until_it_is_edited_stays_in_the_table_and_verifies(project, cli, monkeypatch, tmp_path):
    Path("mine.py").write_text(SOURCE)
    assert "Attacking" in cli(*project, "--attack", "mine.py:one_step", "--save-adversarial")
    table = pd.read_csv("out/accuracy.csv").set_index("attack")["correct"]
    assert table["one_step"].tolist() == table["fgsm"].tolist()
    assert "one_step" in set(rsbench.verify("out").claims.query("status == 'holds'")["attack"])
    monkeypatch.chdir(tmp_path / "out")
    assert "Attacking" not in cli("attack", "--out", ".")
    (tmp_path / "mine.py").write_text(SOURCE.replace("SHARE = 1", "SHARE = 0.1"))
    assert "Attacking" in cli("attack", "--out", ".")
    assert "one_step" in cli("attack", "--out", ".", "--attack", "noise")


def test_the_commands_take_a_function_too(project):
    settings = {"model": "net.py:mine", "weights": "net.pt", "data": "data.npz", "eps": "0.1", "out": "out"}
    assert correct(rsbench.attack(**settings, attack=one_step), "one_step")[0] < 30
    with pytest.raises(rsbench.InputError, match="passed from Python"):
        rsbench.attack(out="out")
    with pytest.raises(rsbench.InputError, match=r"FILE\.py:function"):
        rsbench.attack(**settings, attack=one_step, workers=2)


def named(name, function=one_step):
    copy = partial(function)
    copy.__name__ = name
    return copy


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        (named("pgd"), "is taken"),
        ([named("a"), named("a")], "share the row"),
        ([one_step, one_step], "twice"),
        (lambda *_: None, "Define it with def"),
        (named("pair", lambda model, x, y, eps: (x, y)), "returned a tuple"),
        (named("flat", lambda model, x, y, eps: x.flatten(1)), r"returned shape \(\d+, 64\)"),
        (named("broken", lambda model, x, y, eps: 1 / 0), r"test_own_attack.py, line \d+ \(ZeroDivisionError"),
        ("absent.py:f", "does not exist"),
    ],
)
def test_a_bad_attack_is_refused(net, digits, attack, cause):
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.evaluate(net, *digits, "0.1", attack=attack)


def test_a_files_attack_goes_in_a_list_and_follows_a_helper_on_the_search_path(project, cli, monkeypatch, tmp_path):
    Path("lib").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "lib")
    Path("lib/shares.py").write_text("SHARE = 1")
    Path("mine.py").write_text(SOURCE.replace("SHARE = 1", "from shares import SHARE"))
    flags = [*project, "--attack", "mine.py:one_step,fgsm"]
    assert "one_step" in cli(*flags) and "Attacking" not in cli(*flags)
    Path("lib/shares.py").write_text("SHARE = 0.5")
    assert "Attacking" in cli(*flags)
