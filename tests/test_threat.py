from fractions import Fraction

import pytest
import torch

from rsbench import InputError
from rsbench.core.grid import parse_grid
from rsbench.core.threat import Threat


def test_a_range_is_the_published_grid():
    assert parse_grid("0:0.05") == tuple(map(Fraction, ["0", ".005", ".01", ".02", ".03", ".04", ".05"]))


def test_values_lists_and_steps_are_exact():
    assert parse_grid("8/255") == (Fraction(8, 255),)
    assert parse_grid(" 0.3, 0:0.3:0.1 ") == tuple(Fraction(k, 10) for k in range(4))
    assert parse_grid("8", "l2") == (8,)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8", "8/255"),
        ("-0.1", "negative.*8/255"),
        ("0.05:0", "reversed.*8/255"),
        ("1/0", "zero"),
        ("nan", "Cannot read"),
        ("", "Cannot read"),
        ("0:1:0", "step"),
        ("0:1:1e-9", "limit"),
    ],
)
def test_bad_grids_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_grid(text)


def test_rounding_is_inside_and_anything_more_is_outside():
    x, threat = torch.arange(248.0).view(-1, 1, 1, 1) / 255, Threat("linf", Fraction(8, 255))
    assert threat.contains((x + 8 / 255).clamp(0, 1), x).all()
    assert not threat.contains(x + 8 / 255 + 1e-5, x).any()
    assert not threat.contains(x[:1] - 0.01, x[:1]).any()
    assert not threat.contains(x * torch.nan, x).any()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_projection_lands_inside_and_keeps_what_is_inside(norm, scale):
    x, threat = (2 * torch.rand(50, 3, 9, 7) - 0.5).clamp(0, 1), Threat(norm, Fraction(3, 10))
    projected = threat.project(x + scale * torch.randn_like(x), x)
    assert threat.contains(projected, x).all()
    assert torch.allclose(threat.project(projected, x), projected, atol=1e-5)


def test_l2_projection_loses_no_length_to_a_black_background():
    x = torch.zeros(20, 1, 8, 8)
    lengths = Threat("l2", Fraction(1)).project(torch.randn_like(x), x).flatten(1).norm(dim=1)
    assert lengths.min() > 0.999
