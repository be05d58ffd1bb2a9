import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import COMPETITORS, broken_at, correct, exact_distance, linear_problem, passes

import rsbench
from rsbench import InputError

SHORT = [
    "torchattacks:PGD",
    "torchattacks:APGD(steps=10)",
    "torchattacks:Square(n_queries=60)",
    "art:PGD(max_iter=10)",
    "art:Square(max_iter=60)",
    "art:HopSkipJump(max_iter=2,max_eval=20,init_eval=10,init_size=20)",
]


@pytest.mark.parametrize("model", COMPETITORS)
@pytest.mark.slow
def test_library_attacks_break_every_competitor_with_witnesses_that_hold(trained_run, tmp_path, model):
    out = shutil.copytree(trained_run, tmp_path / "run")
    attacks = [*SHORT, "torchattacks:AutoAttack"]
    results = rsbench.attack(out=out, model=model, attack=attacks, eps="0,0.6", limit=4, save_adversarial=True)
    assert len(results.cost) == len(attacks)
    for name in results.cost["attack"]:
        if not (model == "bnn" and "HopSkipJump" in name):  # two rounds on noisy labels may well break none
            assert correct(results, name)[1] < correct(results, name)[0], name
    assert rsbench.verify(out).ok


def test_hopskipjump_repeats(net, digits):
    first, second = (rsbench.evaluate(net, *digits, "0.1:0.6:0.02", attack=SHORT[-1], limit=3) for _ in range(2))
    assert first.samples.equals(second.samples) and first.cost["forwards"].equals(second.cost["forwards"])


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 3])
def test_few_classes_and_oblong_images_and_no_break_nearer_than_the_boundary(norm, classes):
    model, x, y = linear_problem(classes, (3, 6, 9), n=8)
    distance = exact_distance(model, x, y, norm)
    eps = round(1.1 * float(distance.median()), 4)
    attacks = [*SHORT, "torchattacks:APGDT"]
    results = rsbench.evaluate(model, x, y, [0, eps], norm=norm, attack=attacks)
    assert torch.equal(broken_at(results).isfinite(), distance < eps)


def test_the_step_follows_eps_unless_it_is_given(net, digits):
    results = rsbench.evaluate(net, *digits, "0.3", attack=["torchattacks:PGD", "torchattacks:PGD(alpha=1/255)"])
    _, default, given = results.cost["attack"]
    assert correct(results, default)[0] == 0 < correct(results, given)[0]


def test_options_reach_the_library_and_passes_are_counted(net, digits):
    results = rsbench.evaluate(net, *digits, "0,1e-5", attack="torchattacks:PGD(steps=7)")
    assert passes(results, "torchattacks:PGD(steps=7)") == correct(results)[0] * (2 * 7 + 1)


def test_the_model_and_the_global_generators_are_left_alone_and_results_repeat(net, digits):
    torch_state, numpy_state, mean = torch.get_rng_state(), np.random.get_state()[1].copy(), net[1].running_mean.clone()
    first, second = (rsbench.evaluate(net.train(), *digits, "0.15", attack=SHORT, limit=6) for _ in range(2))
    assert first.samples.equals(second.samples)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()
    assert torch.equal(mean, net[1].running_mean)
    assert all(weights.grad is None for weights in net.parameters())


@pytest.mark.slow
def test_importing_art_touches_neither_home_nor_logging(tmp_path):
    script = (
        "import logging; handler = logging.StreamHandler(); logging.getLogger().addHandler(handler)\n"
        "from rsbench.attacks.libraries.art import import_art; import_art()\n"
        "assert logging.getLogger().handlers == [handler] and logging.getLogger('art').level == 0"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HOME": str(tmp_path)})
    assert not (tmp_path / ".art").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("torchattacks:PDG", "Unknown torchattacks attack"),
        ("torchattacks:PGD(step=3)", "Did you mean 'steps'"),
        ("torchattacks:PGD(eps=0.5)", "sets eps itself"),
        ("torchattacks:PGDL2", "does not attack in L∞"),
        ("art:PGD(max_iter=print(1))", "Cannot read the attack"),
        ("art:PGD(max_iter=-1)", "max_iter"),
        ("torchattacks:APGD(loss=hinge)", "hinge"),
        ("art:SimBA", "Unknown ART attack"),
    ],
)
def test_bad_calls_are_refused(net, digits, name, cause):
    with pytest.raises(InputError, match=cause):
        rsbench.evaluate(net, *digits, "0.1", attack=name)


@pytest.mark.parametrize(("name", "norm"), [("Pixle", "linf"), ("EADL1", "linf"), ("CW", "linf"), ("BIM", "l2")])
def test_an_attack_of_another_norm_is_refused(net, digits, name, norm):
    with pytest.raises(InputError, match="does not attack in L"):
        rsbench.evaluate(net, *digits, "0.1", attack=f"torchattacks:{name}", norm=norm)


def test_an_attack_for_colour_images_is_refused_before_training():
    with pytest.raises(InputError, match="3 channels"):
        rsbench.attack(model="cnn", attack="torchattacks:TIFGSM", out="out")
    assert not Path("out/store/checkpoints").exists()


def test_spsa_takes_steps_that_suit_eps_and_an_attack_weaker_than_fgsm_gets_a_note(net, digits):
    names = ["torchattacks:SPSA(nb_sample=32)", "torchattacks:PGD(alpha=0.0001,random_start=False)"]
    results = rsbench.evaluate(net, *digits, "0.4", attack=names, limit=12)
    assert correct(results, names[0])[0] <= 3
    (note,) = [note for note in results.notes if "one fgsm step" in note]
    assert "torchattacks:PGD" in note
