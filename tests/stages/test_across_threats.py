"""An example counts under every threat that holds it."""

import numpy as np
import pandas as pd
import pytest
from toys import correct

import rsbench
from rsbench import InputError
from rsbench.threats import NORMS


@pytest.mark.parametrize("saves", [False, True])
def test_sparse_examples_lower_the_worst_case_of_other_norms(net, digits, saves):
    x, y, shared = digits[0][:40], digits[1][:40], {"out": "run", "save_adversarial": saves}
    sparse = rsbench.evaluate(net, x, y, 3, norm="l0", attack="margin", **shared).adversarial()
    is_broken = (net(sparse).argmax(1) != y).numpy()
    for norm, grid in (("l2", [1, 1.5]), ("l1", [1.5, 2.5])):
        sizes = np.where(is_broken, NORMS[norm].distance(sparse.double() - x.double()), np.inf)
        results = rsbench.evaluate(net, x, y, grid, norm=norm, attack="noise", **shared)
        worst = results.samples.query("attack == 'worst-case'")
        assert (worst["broken_at"].to_numpy()[sizes <= grid[0]] <= grid[0]).all()
        assert (worst["broken_at"].notna().to_numpy() >= (sizes <= grid[1])).all()
        assert correct(results)[1] < correct(results, "noise")[1] and "margin (l0)" in {*worst["broken_by"]}
        found = results.adversarial()
        assert (net(found).argmax(1) == y).sum() == correct(results)[1]
        assert NORMS[norm].distance(found - x).max() <= grid[1] + 1e-5
        assert not saves or rsbench.verify("run", net).ok


def test_an_example_that_was_not_kept_still_counts(cli, project):
    cli(*project, "--norm", "l1", "--eps", "3")
    cli(*project[:-1], "noise", "--norm", "l2", "--eps", "2")
    worst = pd.read_csv("out/samples.csv").query("attack == 'worst-case'")
    assert worst["broken_by"].str.endswith("(l1)").sum() > 8  # each attack keeps four


def test_several_norms_in_one_command_share_their_examples_and_a_report(cli, project):
    flags = "--norm", "l2,l1", "--eps", "l2=0,1.5;l1=0,2", "--attack", "noise", "--save-adversarial"
    cli(*project[:-2], *flags)
    first = pd.read_csv("out/cells/norm=l2/samples.csv").query("attack == 'worst-case'")
    assert first["broken_by"].str.endswith("(l1)").any() and rsbench.verify("out/cells/norm=l2").ok
    table = pd.read_csv("out/ablation.csv").query("metric == 'accuracy:worst-case' and eps > 0")
    assert [*table["eps"]] == [1.5, 2] and table["mean"].iloc[0] == pytest.approx(first["broken_at"].isna().mean())
    assert "L1 ε = 2" in rsbench.write_report("out").read_text()


def test_a_grid_for_an_unknown_norm_is_refused(net, digits):
    with pytest.raises(InputError, match="Unknown norm 'l3'"):
        rsbench.evaluate(net, *digits, {"l3": 1})
