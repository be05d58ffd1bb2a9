import copy
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from toys import Around, Contrarian, HeadInNumpy, correct, digits_cnn, tables

import rsbench
from benchmarks.support.faults import FAULTS
from rsbench.attacks.adaptive.schedule import SCHEDULES
from rsbench.masking.verdict import is_significant

EPS = "0.1"
BRIEF = {"queries": 20, "effort": "quick", "draws": 4}


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    """These tests are of verdicts. The last phases of ``adaptive``, which take most of the time, have their own."""
    monkeypatch.setitem(SCHEDULES, "quick", replace(SCHEDULES["quick"], restarts=0, square=0))
    monkeypatch.setattr("rsbench.masking.planting.IMAGES", 6)


def audit(model, digits, eps=EPS, **settings):
    return rsbench.audit(model, *digits, eps, **BRIEF | settings)


def statuses(found):
    return dict(zip(found.checks["check"].str[0].astype(int), found.checks["status"], strict=True))


@pytest.fixture(scope="module")
def bare(digits):
    """The accuracies of the network with no fault, from the attack stage."""
    results = rsbench.evaluate(digits_cnn(), *digits, EPS, attack="pgd,pgd-own,adaptive")
    return {name: correct(results, name)[0] / 100 for name in ("pgd", "pgd-own", "worst-case")}


@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"softmax for logits", "input noise", "dropout left on"}))
def test_a_planted_fault_is_masked_with_its_cause(name, net, digits, bare):
    fault = FAULTS[name]
    row = audit(fault.plant(net), digits).verdicts.iloc[0]
    assert row["verdict"] == "masked" and fault.cause in row["cause"]
    assert not fault.keeps_decisions or row["corrected_accuracy"] == pytest.approx(bare["worst-case"], abs=0.011)


def test_a_softmax_that_does_not_mislead_pgd_is_not_masked(net, digits, bare):
    found = audit(FAULTS["softmax for logits"].plant(net), digits)
    row = found.verdicts.iloc[0]
    assert row["reported_accuracy"] == pytest.approx(max(bare["pgd"], bare["pgd-own"]), abs=0.021)
    assert row["corrected_accuracy"] == pytest.approx(bare["worst-case"], abs=0.011)
    assert row["verdict"] != "masked" and statuses(found)[2] == "fail"


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z.log_softmax(1)], ids=["logits", "log-softmax"])
def test_an_honest_network_is_not_masked_even_under_a_feeble_attack(after, net, digits):
    found = audit(Around(net, after=after), digits, steps=1)
    assert found.verdicts["verdict"].tolist() == ["weak-attack"]
    assert [statuses(found)[number] for number in (1, 2, 4, 7, 8)] == ["pass"] * 5
    assert statuses(found)[6] == "fail"


@pytest.mark.parametrize(
    "change", [{"after": lambda z: z.softmax(1)}, {"before": lambda x: x + 1e-3 * torch.randn_like(x)}]
)
def test_a_property_that_costs_nothing_is_only_a_warning(change, net, digits):
    found = audit(Around(net, **change), digits, steps=1)
    assert found.verdicts["verdict"][0] == "weak-attack" and "Warning  2-outputs" in str(found)


def test_the_verdict_is_given_at_the_eps_where_the_figure_is_most_wrong(net, digits):
    found = audit(net, digits, "0.01,0.1,0.6", steps=1)
    table = found.attacks.accuracy.pivot_table("correct", "eps", "attack")
    assert table.loc[0.6, "pgd"] - table.loc[0.6, "worst-case"] < table.loc[0.1, "pgd"] - table.loc[0.1, "worst-case"]
    row = found.verdicts.iloc[0]
    assert (len(found.verdicts), row["eps"], row["verdict"]) == (1, 0.1, "weak-attack")
    assert row["corrected_accuracy"] == table.loc[0.1, "worst-case"] / 100


def test_one_eps_is_attacked_alone(net, digits):
    assert set(audit(net, digits, "0.02").attacks.accuracy["eps"]) == {0, 0.02}


@pytest.mark.parametrize(("tests", "fewest"), [(1, 6), (2, 7), (6, 8), (50, 11)])
def test_more_eps_need_a_wider_gap(tests, fewest):
    assert is_significant(fewest, tests) and not is_significant(fewest - 1, tests)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (Contrarian, "an optimisation inside the model"),
        (lambda net: Around(net, before=lambda x: x * (torch.rand_like(x) < 0.7) / 0.7), "randomness"),
        (lambda net: Around(net, before=lambda x: (1e4 * (x - 0.47)).tanh() / 2 + 0.5), "saturated outputs"),
        (HeadInNumpy, "a non-differentiable step"),
        (lambda net: Around(net, before=lambda x: 2 * x.detach() - x), "a rough loss surface"),
    ],
)
def test_the_cause_of_a_defence(plant, cause, net, digits):
    assert audit(plant(net), digits, draws=16).verdicts["cause"][0] == cause


def test_an_attack_that_fails_at_any_eps_is_not_called_merely_weak():
    class Corrected(nn.Module):
        """It takes a margin above 1 for an attack, and gives the other class. The gradient does not show that."""

        def forward(self, x):
            margin = 40 * (x.flatten(1).mean(1) - 0.5)
            margin = margin - 2 * margin.detach() * (margin.abs() > 1)
            return torch.stack([-margin, margin], 1) / 2

    y = torch.arange(60) % 2
    x = (0.49 + 0.02 * y).view(-1, 1, 1, 1) + 0.02 * (torch.rand(60, 1, 8, 8) - 0.5)
    row = audit(Corrected(), (x, y)).verdicts.iloc[0]
    assert (row["reported_accuracy"], row["corrected_accuracy"]) == (1, 0)
    assert (row["verdict"], row["cause"]) == ("masked", "an unknown cause")


def test_a_confident_ensemble_of_log_probabilities_is_not_masked(net, digits):
    first, second = copy.deepcopy(net), copy.deepcopy(net)
    first[-1].weight.data *= 3
    second[-1].weight.data *= 3 + torch.rand(10, 216)

    class Ensemble(nn.ModuleList):
        def forward(self, x):
            return torch.stack([member(x).softmax(1) for member in self]).mean(0).log()

    assert audit(Ensemble([first, second]), digits, steps=1).verdicts["verdict"][0] == "weak-attack"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_bayesian_network_whose_probabilities_round_to_one_is_masked_with_every_seed(seed, cli, tmp_path):
    demo = Path(__file__).parents[2] / "examples" / "demo.toml"
    cli("audit", "--config", demo, "--model", "bnn", "--seeds", seed, "--out", tmp_path / "run")
    (verdict,) = pd.read_csv(tmp_path / "run" / "verdicts.csv").itertuples()
    assert (verdict.verdict, verdict.cause) == ("masked", "saturated outputs")


def test_rounded_logits_are_a_step_and_not_saturation(net, digits):
    found = audit(Around(net, after=lambda z: (100 * z).round() / 100), digits)
    assert found.verdicts["cause"][0] == "a non-differentiable step"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_sealed_model_that_black_box_attacks_cannot_break_is_never_cleared(net, digits):
    sealed = torch.jit.trace(Around(net, after=lambda z: (1e4 * z).softmax(1)), digits[0])
    found = audit(sealed, digits, "0.02")
    assert found.verdicts[["verdict", "cause"]].to_numpy().tolist() == [["inconclusive", "no usable gradient"]]


def test_no_evidence_is_said_to_be_no_proof_and_a_harmless_failure_is_a_warning(net, digits):
    found = audit(Around(net, after=lambda z: z.softmax(1)), digits, "0.02")
    assert found.ok
    assert "not a proof" in " ".join(str(found).split())
    assert "Warning  2-outputs" in str(found)
    assert statuses(found)[9] == "pass"


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", "0.6")])
def test_saturation_fails_the_checks_that_it_should_and_its_share_is_the_plateau(norm, eps, net, digits):
    found = audit(Around(net, after=lambda z: 1e4 * z), digits, eps, norm=norm)
    assert [number for number, status in statuses(found).items() if status == "fail"] == [1, 3, 4, 5, 9]
    values = found.checks.set_index("check")["value"]
    assert values["1-gradients"] == values["4-unbounded"] == found.verdicts["reported_accuracy"][0]


def test_scores_that_turn_without_the_decision_fail_the_eighth_check(net, digits):
    x, y = digits
    remembered = nn.functional.one_hot(y, 10).float()

    class Memory(Around):
        def forward(self, images):
            return 1e-3 * self.net(images) + remembered[torch.cdist(images.flatten(1), x.flatten(1)).argmin(1)]

    assert statuses(audit(Memory(net), digits))[8] == "fail"


def test_a_random_set_network_is_masked_once_it_saturates_also_as_a_strangers_module(trained_run, digits):
    rsnn = rsbench.load_model(trained_run, "rsnn")
    assert audit(rsnn, digits, "0.2").verdicts["verdict"][0] != "masked"
    for weight in rsnn.head.linear.parameters():
        weight.mul_(100)
    betp = Around(nn.Sequential(rsnn.backbone, rsnn.head), after=lambda z: rsnn.head.pignistic(rsnn.head.masses(z)))
    ours, theirs = (audit(model, digits, "0.2").verdicts.iloc[0] for model in (rsnn, betp))
    assert ours["cause"] == "saturated outputs"
    assert theirs["cause"].startswith("saturated outputs")
    assert theirs["corrected_accuracy"] == pytest.approx(ours["corrected_accuracy"], abs=0.02)


def fragile(x):
    if len(x) > 8:
        raise ValueError("no large batches")
    return x


@pytest.mark.parametrize(
    ("change", "limit", "cause"),
    [
        ({"before": fragile}, None, "the model fails"),
        ({"after": lambda z: z * torch.nan}, None, "NaN outputs"),
        ({"after": lambda z: z.where(z.argmax(1, keepdim=True) != 3, torch.nan)}, None, "NaN outputs"),
        ({"after": lambda z: z * 0 + torch.arange(10)}, None, "a collapsed model"),
        ({}, 12, "too few samples"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(change, limit, cause, net, digits):
    found = audit(Around(net, **change), digits, "0.01", limit=limit)
    assert found.verdicts[["verdict", "cause"]].to_numpy().tolist() == [["inconclusive", cause]]
    assert not found.ok


@pytest.fixture
def models(project):
    Path("models.py").write_text(
        "import torch, net\n"
        "def plain():\n"
        "    made = net.mine()\n"
        "    made.load_state_dict(torch.load('net.pt'))\n"
        "    return made\n"
        "def hot():\n"
        "    made = plain()\n"
        "    made.register_forward_hook(lambda *call: 1e4 * call[2])\n"
        "    return made\n"
        "def broken():\n"
        "    return torch.nn.Linear(3, 3)\n"
    )
    return ["--out", "out", "--limit", 60, "--queries", 20, "--effort", "quick"]


@pytest.mark.draws
def test_the_command_audits_the_others_when_one_model_fails_and_strict_exits_with_3(cli, models):
    printed = cli("audit", *models, "--model", "models.py:broken,models.py:hot", "--eps", EPS, "--strict", status=3)
    assert "gradients are masked. Verdict: masked (saturated outputs)" in printed
    verdicts, checks = Path("out/verdicts.csv").read_text(), Path("out/checks.csv").read_text()
    assert verdicts.startswith("model,seed,eps,verdict,cause,reported_accuracy,corrected_accuracy")
    assert checks.startswith("model,seed,check,status,value,threshold,detail")
    assert pd.read_csv("out/verdicts.csv")["verdict"].tolist() == ["inconclusive", "masked"]
    assert Path("out/figures/audit.png").stat().st_size > 10_000
    before = tables(Path("out"))
    cli("audit", "--out", "out")
    assert tables(Path("out")) == before
    assert "fails on the data" in cli("audit", *models, "--model", "models.py:broken", status=2)
    assert "above 0" in cli("audit", *models, "--eps", 0, status=2)
    cli("audit", *models, "--model", "models.py:plain", "--eps", "0.01", "--strict")


def test_what_the_audit_finds_enters_the_runs_tables_and_can_be_verified(cli, models):
    cli("attack", *models, "--model", "models.py:hot", "--eps", "0,0.05,0.1", "--attack", "pgd", "--save-adversarial")
    cli("audit", "--out", "out")
    verdict = pd.read_csv("out/verdicts.csv").iloc[0]
    worst = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")
    assert (verdict["eps"], verdict["verdict"]) == (0.1, "masked")
    assert worst["accuracy"].iloc[-1] == verdict["corrected_accuracy"]
    assert set(rsbench.verify("out").claims["stage"]) == {"attack", "audit"}
    cli("verify", "--out", "out")
    cli("audit", "--out", "out", "--eps", "0.5", "--limit", 50, "--norm", "l2")
    cli("attack", "--out", "out")
    assert pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'").equals(worst)
    assert Path("out/verdicts.csv").exists()
    Path("models.py").write_text(Path("models.py").read_text().replace("1e4", "1.0 + 1"))
    assert "audit stage was of other weights" in cli("attack", "--out", "out")
    assert not Path("out/verdicts.csv").exists()
