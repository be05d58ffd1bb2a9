from itertools import combinations

import pytest
import torch
from torch import nn

from rsbench import BeliefHead, FocalSets, InputError, MassHead

NOT_CLOSED = FocalSets(4, [(0, 1), (1, 2), (0, 1, 2), (1, 2, 3)])  # (0, 2) and (2, 3) are missing


def power_set(n):
    return [frozenset(members) for size in range(1, n + 1) for members in combinations(range(n), size)]


def over_power_set(family, masses):
    given = dict(zip(map(frozenset, family.with_full_set().sets), masses.tolist(), strict=True))
    return {members: given.get(members, 0.0) for members in power_set(family.n_classes)}


def test_the_worked_example():
    head = BeliefHead(1, FocalSets(3, [(1, 2)]))
    beliefs = torch.tensor([[0.6, 0.0, 0.0, 0.3]], dtype=torch.float64)  # cat, dog, rabbit, {dog, rabbit}
    masses = head.masses(beliefs.logit())
    assert masses[0].tolist() == pytest.approx([0.6, 0, 0, 0.3, 0.1])
    assert head.pignistic(masses)[0].tolist() == pytest.approx([0.633, 0.183, 0.183], abs=1e-3)
    scores = head.uncertainty(beliefs.logit())
    assert float(scores["credal_width"]) == pytest.approx(0.1)
    assert float(scores["top_two"]) == pytest.approx(1 - 0.45)


@pytest.mark.parametrize("kind", [BeliefHead, MassHead])
@pytest.mark.parametrize("family", [NOT_CLOSED, FocalSets(3), FocalSets(2, [(0, 1)]), FocalSets(3, [(0, 1, 2)])])
def test_betp_and_plausibility_agree_with_enumeration(kind, family):
    head = kind(1, family)
    masses = head.masses(3 * torch.randn(20, len(family), dtype=torch.float64))
    assert (masses >= 0).all()
    assert torch.allclose(masses.sum(1), torch.ones(20).double())
    for row, betp, plausibility in zip(masses, head.pignistic(masses), head.plausibility(masses), strict=True):
        m = over_power_set(family, row)
        for y in range(family.n_classes):
            assert float(betp[y]) == pytest.approx(sum(m[a] / len(a) for a in m if y in a))
            assert float(plausibility[y]) == pytest.approx(sum(m[a] for a in m if a & {y}))


def test_masses_come_back_from_beliefs_when_the_family_is_not_closed_under_subsets():
    masses = torch.rand(len(NOT_CLOSED) + 1, dtype=torch.float64)
    masses /= masses.sum()
    m = over_power_set(NOT_CLOSED, masses)
    beliefs = torch.tensor([[sum(m[b] for b in m if b <= set(a)) for a in NOT_CLOSED.sets]], dtype=torch.float64)
    assert torch.allclose(BeliefHead(1, NOT_CLOSED).masses(beliefs.logit())[0], masses)


def test_the_belief_loss_is_the_formula():
    head = BeliefHead(1, FocalSets(3, [(0, 1)]), alpha=0.5, beta=0.25)
    b = torch.tensor([0.9, 0.6, 0.8, 0.7], dtype=torch.float64)
    bce = -(b[0].log() + (1 - b[1]).log() + (1 - b[2]).log() + b[3].log())
    pair = b[3] - b[0] - b[1]
    expected = bce + 0.5 * -pair + 0.25 * (b[:3].sum() + pair - 1)
    assert float(head.get_loss(b.logit()[None], torch.tensor([0]))) == pytest.approx(float(expected))


@pytest.mark.parametrize(("clipped", "flat"), [(True, True), (False, False)])
def test_only_the_clipped_loss_has_no_gradient_when_saturated(clipped, flat):
    head = BeliefHead(1, NOT_CLOSED, clipped=clipped)
    z = (17.5 * torch.randn(50, len(NOT_CLOSED)).sign()).requires_grad_()  # many of these masses are negative
    head.get_loss(z, torch.randint(4, (50,))).backward()
    assert bool((z.grad == 0).all()) == flat


def test_the_mass_loss_is_the_formula():
    head = MassHead(1, FocalSets(3, [(0, 1)]), alpha=0.5)
    s = torch.tensor([0.8, 0.2, 0.4, 0.6], dtype=torch.float64)
    betp = torch.tensor([0.8 + 0.3, 0.2 + 0.3, 0.4]) / 2
    expected = -(betp[0].log() + (1 - betp[1:]).log().sum()) + 0.5 * (2 - 1) ** 2
    assert float(head.get_loss(s.logit()[None], torch.tensor([0]))) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(BeliefHead, {}), (MassHead, {}), (MassHead, {"soft_target": True}), (MassHead, {"activation": "softmax"})],
)
def test_a_head_learns_on_a_users_backbone(digits, kind, options):
    x, y = digits
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())
    head = kind(32, FocalSets(10, [(3, 8), (1, 7, 9)]), **options)
    optimiser = torch.optim.Adam([*backbone.parameters(), *head.parameters()], 0.02)
    for _ in range(120):
        optimiser.zero_grad()
        head.get_loss(head(backbone(x)), y).backward()
        optimiser.step()
    seen, blank = (head.predict_with_uncertainty(backbone(images)) for images in (x, x * 0))
    assert (seen.classes == y).float().mean() > 0.95
    assert blank.uncertainty["entropy"].mean() > seen.uncertainty["entropy"].mean()


@pytest.mark.parametrize("compound", [[(0,)], [(0, 3)], [(1, 1)], [(-1, 0)]])
def test_impossible_sets_are_refused(compound):
    with pytest.raises(InputError, match="compound set"):
        FocalSets(3, compound)
