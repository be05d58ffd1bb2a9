"""Models that may abstain, and users' own uncertainty scores."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from sklearn.metrics import roc_auc_score
from torch import nn
from toys import correct

import rsbench


class WithScore(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        outputs = self.linear(x)
        return {"logits": outputs[:, :3], "uncertainty": outputs[:, 3]}


def can_be_fooled(linear, x, label, eps, above):
    """A linear program for each target, which must beat the true class and be accepted."""
    rows = torch.cat([linear.weight, linear.bias[:, None]], dim=1).detach().double().numpy()
    for target in {0, 1, 2} - {label}:
        accepted = rows[3] - (rows[target] if above is None else np.eye(rows.shape[1])[-1] * above)
        limits = np.array([rows[label] - rows[target], accepted])
        box = [(max(0, value - eps), min(1, value + eps)) for value in x.tolist()]
        if linprog(np.zeros(len(x)), limits[:, :-1], -limits[:, -1], bounds=box).success:
            return True
    return False


@pytest.mark.parametrize("by_score", [False, True])
def test_the_three_outcomes_are_those_of_a_linear_program(by_score):
    linear, x = nn.Linear(12, 4), torch.rand(60, 12)
    linear.bias.data = -linear.weight.detach().sum(1) / 2
    outputs = linear(x).detach()
    y = outputs[:, :3].argmax(1)
    y[:5] = (y[:5] + 1) % 3
    model, rule, above = (
        (WithScore(linear), {"reject_above": 0.05}, 0.05) if by_score else (linear, {"reject_class": 3}, None)
    )
    results = rsbench.evaluate(model, x, y, [0, 0.06], attack="adaptive", out="out", save_adversarial=True, **rule)
    rejected = outputs[:, 3] > 0.05 if by_score else outputs.argmax(1) == 3
    right = (outputs[:, :3].argmax(1) == y) & ~rejected
    for row in results.rejection.itertuples():
        fooled = torch.tensor([can_be_fooled(linear, *one, row.eps, above) for one in zip(x, y.tolist(), strict=True)])
        counts = [int(part.sum()) for part in (right & ~fooled, rejected & ~fooled, fooled)]
        assert [row.right, row.rejected, row.wrong_accepted] == counts and min(counts) > 0
    assert correct(results) == results.rejection["right"].tolist() and rsbench.verify("out", model).ok
    assert Path("out/rejection.csv").exists() and "wrong and accepted" in str(results)


def test_rejecting_everything_wins_nothing_and_rejecting_nothing_changes_nothing(net, digits):
    shared = {"eps": [0, 0.1], "attack": "margin,pgd,square", "queries": 10}
    assert correct(rsbench.evaluate(net, *digits, reject_above=-1, **shared)) == [0, 0]
    plain, lenient = (rsbench.evaluate(net, *digits, **shared, **rule) for rule in ({}, {"reject_above": 99}))
    assert correct(plain, "margin") == correct(lenient, "margin")


def test_a_reject_class_that_stands_in_the_way_raises_the_figure_in_every_stage(net, digits):
    def guarded(x):
        return nn.functional.pad(logits := net(x), (0, 1)) + nn.functional.pad(
            logits.topk(2).values[:, 1:] + 3, (10, 0)
        )

    x, y = (part[:50] for part in digits)
    shared = {"eps": 0.1, "effort": "quick", "reject_class": -1, "out": "out"}
    results = rsbench.evaluate(guarded, x, y, attack="adaptive", **shared)
    assert results.robust_accuracy > rsbench.evaluate(net, x, y, 0.1, attack="adaptive").robust_accuracy
    assert "ignore its own reject rule" in str(rsbench.uncertainty(guarded, x, y, score="entropy", **shared))
    verdict = rsbench.audit(guarded, x, y, queries=10, **shared).verdicts.iloc[0]
    assert 0 <= results.robust_accuracy - verdict["corrected_accuracy"] < 0.03 and verdict["verdict"] != "masked"


def test_a_score_of_ones_own_is_measured_and_attacked_and_does_not_pass_for_ours(net, digits):
    def energy(logits):
        return -logits.std(1)

    (x, y), ood = (part[:20] for part in digits), torch.rand(20, 1, 8, 8)
    found = rsbench.uncertainty(net, x, y, 0.1, ood=ood, score=[energy, "energy"], effort="quick").ood
    own = found[found["score"] == "own_energy"].set_index("eps")["auroc"]
    assert own[0] == pytest.approx(roc_auc_score([0] * 20 + [1] * 20, energy(net(torch.cat([x, ood]))).detach()))
    assert own[0.1] < own[0] - 0.1 and set(found["score"]) == {"own_energy", "energy"}
    keyed = rsbench.uncertainty(lambda z: {"logits": net(z), "uncertainty": energy(net(z))}, x, y, 0, ood=ood).ood
    assert keyed.set_index("score")["auroc"]["uncertainty"] == pytest.approx(own[0])


def test_a_threshold_is_fitted_on_validation_samples_only(net, digits):
    (x, y), rule = digits, {"score": lambda logits: -logits.amax(1), "accept": 0.5}
    results = rsbench.evaluate(net, x[:50], y[:50], 0, validation=(x[50:], y[50:]), **rule)
    scores = -net(x).amax(1)
    assert abs(results.rejection["rejected"].item() - (scores[:50] > scores[50:].median()).sum()) <= 1
    with pytest.raises(rsbench.InputError, match="reject_above"):
        rsbench.evaluate(net, x, y, 0, **rule)


def test_the_command_line_takes_a_score_from_a_file(cli, project):
    Path("s.py").write_text("def low(logits):\n    return -logits.amax(1)\n")
    printed = cli(*project, "--score", "s.py:low", "--reject-above", "-4", "--save-adversarial")
    assert "wrong and accepted" in printed and "none false" in cli("verify", "--out", "out")
    cli("report", "out")
    assert "wrong and accepted" in Path("out/report/abstention.tex").read_text()
    assert pd.read_csv("out/rejection.csv").eval("right + rejected + wrong_accepted == n").all()
    assert "is a class of data" in cli(*project, "--reject-class", "3", status=2)
