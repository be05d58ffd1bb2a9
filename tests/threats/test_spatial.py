"""Rotations and shifts: a threat whose parameters are not the point itself."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate
from toys import correct

import rsbench
from rsbench import InputError
from rsbench.threats.spatial import Spatial


@pytest.mark.parametrize("shape", [(32, 32), (20, 32)])
def test_an_angle_turns_as_torchvision_does(shape):
    x = torch.rand(1, 3, *shape)
    turned = Spatial.apply(x, torch.tensor([[25.0, 0, 0]]))
    assert torch.allclose(turned, rotate(x, 25, InterpolationMode.BILINEAR), atol=1e-4)


def test_30_shifts_by_3_pixels_of_32_and_fills_with_0():
    x = torch.rand(2, 1, 32, 32)
    moved, expected = Spatial.apply(x, torch.tensor([[0, 30.0, -30], [0, 0, 0]])), torch.zeros(32, 32)
    expected[:-3, 3:] = x[0, 0, 3:, :-3]
    assert torch.allclose(moved[0, 0], expected, atol=1e-4) and moved[1].equal(x[1])


def test_adaptive_breaks_all_that_the_usual_grid_does_with_fewer_passes(net, digits):
    x, y = digits
    right, shifts = net(x).argmax(1) == y, np.linspace(-12, 12, 5)
    for z in itertools.product(np.linspace(-12, 12, 31), shifts, shifts):
        right &= net(Spatial.apply(x, torch.tensor(z).float().expand(100, 3))).argmax(1) == y
    found = rsbench.perturb(net, x, y, 12, "adaptive", "spatial")
    assert 10 < (~found.success).sum() <= right.sum() < 90 and found.passes < 775 * 100 / 3


def test_an_attack_that_submits_too_large_an_angle_breaks_nothing(net, digits, monkeypatch):
    monkeypatch.setattr(Spatial, "neighbour", lambda self, z, *_: torch.full_like(z, 60))
    found = rsbench.perturb(net, *digits, 30, "adaptive", "spatial", effort="quick")
    assert found.x.equal(digits[0])


def test_a_run_verifies_exports_and_is_reported(cli, project, net):
    cli(*project[:9], "--norm", "spatial", "--eps", "0:30:10", "--save-adversarial")
    worst = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")["correct"].tolist()
    assert worst == sorted(worst, reverse=True) and worst[-1] < worst[0] / 2
    verification = rsbench.verify("out")
    assert verification.ok and len(verification.claims) >= worst[0] - worst[-1]
    saved = np.load(rsbench.export("out")[0])
    assert (net(torch.from_numpy(saved["x_test"])).argmax(1).numpy() == saved["y_test"]).sum() == worst[-1]
    assert "spatial" in Path(rsbench.write_report("out")).read_text(encoding="utf-8")


def test_a_rotation_counts_under_no_norm_that_does_not_hold_it(net, digits):
    rsbench.evaluate(net, *digits, 30, norm="spatial", out="out")
    alone = rsbench.evaluate(net, *digits, 0.02, attack="pgd")
    assert correct(rsbench.evaluate(net, *digits, 0.02, attack="pgd", out="out")) == correct(alone)


def test_what_needs_a_ball_or_an_image_is_refused_by_name(net, digits):
    for call in (rsbench.audit, rsbench.certify, rsbench.uncertainty):
        with pytest.raises(InputError, match="spatial"):
            call(net, *digits, 10, norm="spatial")
    with pytest.raises(InputError, match="pgd"):
        rsbench.evaluate(net, *digits, 10, norm="spatial", attack="pgd")
    with pytest.raises(InputError, match="need images"):
        rsbench.evaluate(torch.nn.Linear(64, 10), digits[0].flatten(1), digits[1], 10, norm="spatial")
