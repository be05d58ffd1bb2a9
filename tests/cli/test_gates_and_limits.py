"""What scripts and hurried people use: exit statuses, JSON, claims, the time limit and the summary."""

import json
import logging
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import QUICK
from toys import correct

import rsbench
from rsbench.cli.main import main
from rsbench.core.deadline import Deadline, TimeUp
from rsbench.report.tables import eps_label


def test_the_gate_compares_the_worst_case_at_the_largest_eps_and_json_is_all_that_is_printed(cli, project):
    found = json.loads(CliRunner().invoke(main, [*project, "--json"]).stdout)
    worst = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")["accuracy"].iloc[-1]
    assert found["robust_accuracy"] == worst == found["worst_case"]["mine"] and found["accuracy"][0]["n"] == 40
    cli(*project, "--fail-under", worst)
    assert "mine fails the gate" in cli(*project, "--fail-under", 100 * worst + 1, status=3)
    cli("audit", "--out", "out", "--effort", "quick", "--queries", 5, "--limit", 8, "--fail-under", 0.99, status=3)


def test_a_claim_is_refuted_only_above_the_interval(net, digits):
    results = rsbench.evaluate(net, *digits, "25/255", attack="margin", claimed=77)
    (row,) = results.claim.itertuples()
    assert row.verdict == "refuted" and row.ci_low < results.robust_accuracy < row.ci_high < row.claimed == 0.77
    assert "77.0% at ε = 25/255 is refuted" in " ".join(str(results).split())
    near = rsbench.evaluate(net, *digits, "25/255", attack="margin", claimed=row.ci_high - 0.001)
    assert near.claim["verdict"].item() == "not refuted"


@pytest.fixture
def clock(monkeypatch):
    """Time runs out after so many checks."""

    def start(checks):
        left = iter(range(checks))

        def check(self, *_):
            if self._end < float("inf") and next(left, None) is None:
                raise TimeUp

        monkeypatch.setattr(Deadline, "check", check)

    return start


def test_the_time_limit_gives_a_marked_figure_that_later_commands_lower(cli, project, clock):
    flags = [*project[:-1], "adaptive", "--effort", "quick", "--shard-size", 20, "--save-adversarial"]
    figures = []
    for checks in (0, 25, 120, 30):
        clock(checks)
        assert "UNFINISHED" in cli(*flags, "--time-limit", "1m")
        table = pd.read_csv("out/accuracy.csv")
        assert table["unfinished"].all() and "adaptive" not in set(table["attack"])
        figures.append(table["correct"].iloc[-1])
    assert "none false" in cli("verify", "--out", "out")
    clock(0)
    assert "not passed" in cli(*flags, "--time-limit", 1, "--fail-under", 0, status=1)
    assert "time limit" in cli("audit", "--out", "out", "--time-limit", 1)
    assert pd.read_csv("out/accuracy.csv")["unfinished"].all()
    assert "UNFINISHED" not in cli("attack", "--out", "out") and "unfinished" not in pd.read_csv("out/accuracy.csv")
    figures.append(pd.read_csv("out/accuracy.csv")["correct"].iloc[-1])
    assert figures == sorted(figures, reverse=True) and figures[0] > figures[1] > figures[2]


def test_breaks_of_an_attack_that_was_cut_off_stay(net, digits, clock):
    shared = {"eps": 0.1, "attack": "square", "queries": 60, "out": "out"}
    clock(70)
    early = rsbench.evaluate(net, *digits, **shared, time_limit=1)
    assert early.unfinished and "(unfinished)" in early.to_latex()
    late = rsbench.evaluate(net, *digits, **shared)
    assert not late.unfinished and correct(late) <= correct(early) and not [*Path("out").rglob("*unfinished*")]
    assert int((net(late.adversarial()).argmax(1) == digits[1]).sum()) == correct(late)[0]


def test_the_bar_shows_the_figure_while_it_falls(net, digits, monkeypatch, caplog):
    shown = []
    caplog.set_level(logging.INFO, "rsbench")
    monkeypatch.setattr("rsbench.runners.watch._EVERY_SECONDS", 0)
    monkeypatch.setattr("tqdm.tqdm.set_description_str", lambda _, text, refresh: shown.append(text))
    results = rsbench.evaluate(net, *digits, 0.1, attack="margin")
    figures = [float(text.rpartition(" ")[2][:-1]) for text in shown]
    assert figures == sorted(figures, reverse=True) and figures[0] == 98 and 0 <= figures[-1] - correct(results)[0] < 5


def test_run_skips_stages_and_opens_with_the_summary(cli):
    Path("s.toml").write_text("\n".join(f"{key} = {value!r}" for key, value in QUICK.items() if key != "options"))
    flags = ["--config", "s.toml", "--model", "cnn,edl", "--eps", "0,2/255", "--attack", "pgd", "--out", "out"]
    header, first, second = cli("run", *flags, "--skip", "audit,uncertainty").split("\n\n")[1].splitlines()
    assert "ε = 2/255" in header and "PGD alone" in header and [first.split()[0], second.split()[0]] == ["cnn", "edl"]
    assert not Path("out/verdicts.csv").exists() and not Path("out/ood.csv").exists()
    assert "skip" not in json.loads(Path("out/settings.json").read_text())["settings"]


def test_small_conveniences(net, digits):
    assert [*map(eps_label, (0, 0.03, 2 / 255, 0.8 / 255, 1 / 7, 1e-7))] == [
        "0",
        "0.03",
        "2/255",
        "0.8/255",
        "1/7",
        "1e-07",
    ]
    assert {"evaluate", "export"} <= set(dir(rsbench)) and "import_module" not in dir(rsbench)
    results = rsbench.evaluate(net, *digits, [0, 0.1], attack="fgsm", norm="Linf")
    assert results.plot().axes[0].lines[0].get_ydata().tolist() == pytest.approx(correct(results))
    with pytest.raises(rsbench.InputError, match=r"^`batch_size` cannot be 0"):
        rsbench.evaluate(net, *digits, 0.1, batch_size=0)
