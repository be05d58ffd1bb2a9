"""The attacks on scores, where the optimum is known."""

from collections import namedtuple
from fractions import Fraction

import pytest
import torch
from toys import Around, linear_problem

from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.judge import Judge
from rsbench.core.compute import Batcher
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec
from rsbench.threats import NORMS, Linf
from rsbench.threats.base import ThreatGrid
from rsbench.uq import goals as aims
from rsbench.uq.attack import ScoreAttack
from rsbench.uq.scores.function import ScoreFunction

Found = namedtuple("Found", "scores probed wins")


def goal_on(module, x, y, aim, names):
    model = DeployedModel(examine(module, ModelSpec(), x[:4], int(y.max()) + 1).model, 4, Batcher(128))
    clean = ScoreFunction(model).read(names, x, y)[1]
    start = torch.full_like(clean, torch.inf) if aim is aims.WRONG_AND_ACCEPTED else clean
    return model, aims.ScoreGoal(aim, ScoreFunction(model), names, aim.sign * start)


def attack(module, x, y, aim, names, eps, norm="linf", goal=None):
    enough = torch.full((len(eps), len(names)), aim.sign * torch.inf if goal is None else goal, dtype=torch.float64)
    model, goal = goal_on(module, x, y, aim, names)
    search, grid = ScoreAttack(goal, enough), ThreatGrid(NORMS[norm], tuple(map(Fraction, eps)))
    result = run_attack(Attack("", search, goal=goal), model, x, y, grid, AttackConfig(), torch.manual_seed(0))
    return Found(aim.sign * result.values, search.probed, search.probe_wins)


def two_classes(norm, eps, gain=1.0):
    """(model, x, y, the margin [n, 1], how far each ε can move it [E])."""
    model, x, y = linear_problem(2, n=30)
    for values in model.parameters():
        values.mul_(gain)
    logits, weight = model(x).double(), model[1].weight.double()
    reach = (weight[0] - weight[1]).norm(p=1 if norm == "linf" else 2) * torch.tensor([float(e) for e in eps])
    return model, x, y, (logits[:, :1] - logits[:, 1:]).abs(), reach


@pytest.mark.parametrize(("norm", "eps"), [("linf", ["0.01", "0.05"]), ("l2", ["0.05", "0.2"])])
@pytest.mark.parametrize("gain", [1, 100])
def test_each_aim_reaches_its_optimum_on_a_linear_model_however_saturated(norm, eps, gain):
    model, x, y, margin, reach = two_classes(norm, eps, gain)
    close = {"rtol": 1e-3, "atol": 1e-3 * gain}

    def log_odds(aim, name="msp"):
        return attack(model, x, y, aim, [name], eps, norm).scores[:, :, 0].logit()

    assert torch.allclose(log_odds(aims.FAMILIAR), -(margin + reach), **close)
    assert torch.allclose(log_odds(aims.OVERCONFIDENT), -(margin + reach), **close)
    flips = margin < reach
    hidden, doubtful = log_odds(aims.WRONG_AND_ACCEPTED), log_odds(aims.UNDERCONFIDENT)
    assert flips.any() and not flips.all()
    assert torch.allclose(hidden[flips], (margin - reach)[flips], **close) and hidden[~flips].isnan().all()
    assert torch.allclose(doubtful[~flips], (reach - margin)[~flips], **close)
    assert ((doubtful <= 0) & (doubtful > -0.1 * reach))[flips].all()  # up to the boundary, and not across it
    uncovered = log_odds(aims.UNCOVERED, "probability")
    assert torch.allclose(uncovered.clamp_max(20), (reach - margin).clamp_max(20), **close)


def test_the_lowest_energy_is_that_of_the_best_corner():
    model, x, y = linear_problem(3, shape=(1, 2, 4), n=20)
    corners = (torch.arange(256)[:, None] >> torch.arange(8) & 1).view(256, 1, 2, 4) * 2 - 1
    lowest = torch.stack([-model(image + 0.2 * corners).logsumexp(1).max() for image in x])
    found = attack(model, x, y, aims.FAMILIAR, ["entropy", "energy"], ["0.2"]).scores
    assert torch.allclose(found[:, 0, 1].float(), lowest, atol=1e-4)


def test_masked_scores_are_attacked_through_the_repair():
    model, x, y, margin, reach = two_classes("linf", ["0.05"])
    stepped = Around(model, before=lambda x: (x * 1000).round() / 1000, after=lambda z: z.softmax(1))
    found = attack(stepped, x, y, aims.FAMILIAR, ["msp"], ["0.05"]).scores[:, :, 0].logit()
    assert torch.allclose(found, -(margin + reach), atol=0.02)


def test_the_probe_takes_over_where_there_is_no_gradient():
    model, x, y, margin, reach = two_classes("linf", ["0.05"])
    sealed = Around(torch.jit.trace(Around(model, after=torch.Tensor.detach), x))
    scores, probed, wins = attack(sealed, x, y, aims.FAMILIAR, ["msp"], ["0.05"])
    assert wins == probed > 0
    assert (scores[:, :, 0].logit() < -(margin + 0.7 * reach)).all()


class LocalOptima(torch.nn.Module):
    """Within 0.1 of grey, ascent raises the lead to 10. It reaches 10.5 only if every other pixel moves downhill."""

    def forward(self, x):
        change = 10 * (x.flatten(1) - 0.5)
        lead = (-9 * change[:, ::2] - change[:, 1::2] + 6 * (change[:, 1::2] - 0.5).relu()).mean(1)
        return torch.stack([(10 + lead) / 2, 0 * lead], dim=1)


def test_new_starts_leave_local_optima_that_the_probe_does_not_show():
    x, y = 0.5 + 1e-3 * torch.rand(40, 1, 8, 8, generator=torch.manual_seed(0)), torch.arange(40) % 2
    scores, _, wins = attack(LocalOptima(), x, y, aims.FAMILIAR, ["msp"], ["0.1"])
    assert wins <= 2 and (-scores.logit() > 10.4).all()


def test_a_score_is_left_once_it_has_passed_its_goal():
    model, x, y, margin, reach = two_classes("linf", ["0.01", "0.05"])
    found = attack(model, x, y, aims.FAMILIAR, ["msp"], ["0.01", "0.05"], goal=0.2).scores[:, :, 0]
    best = (-(margin + reach)).sigmoid()
    assert torch.equal(found < 0.2, best < 0.2) and torch.allclose(found[best > 0.2], best[best > 0.2], atol=1e-4)


def test_the_judge_refuses_a_point_outside_the_ball_or_with_another_answer():
    module, x, y = linear_problem(2, n=10)
    model, goal = goal_on(module, x, y, aims.OVERCONFIDENT, ["msp"])
    weight, rows = module[1].weight, torch.arange(10)
    surer = (weight[y] - weight[1 - y]).sign().view_as(x)
    judge = Judge(model, goal, x, y, ThreatGrid(Linf, (Fraction(1, 10), Fraction(3, 10))), QueryCounter(10, x.device))
    assert not judge.submit(rows, x + 0.11 * surer, rows * 0).any()
    assert not judge.submit(rows, x - 0.3 * surer, rows * 0 + 1).any()
    assert judge.submit(rows, x + 0.1 * surer, rows * 0).all()
