import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import QUICK
from graphs import Apply, ball, mlp
from pretend import pretend
from scipy import stats
from torch import nn
from torchvision.transforms.functional import normalize
from toys import Around

import rsbench
from rsbench.attacks.attack import Attack
from rsbench.certification.decisions import decision_of
from rsbench.certification.prover import Prover
from rsbench.certification.smoothing import certified_radius
from rsbench.core.classifier import decide
from rsbench.core.focal_sets import FocalSets
from rsbench.models.competitor import Blueprint
from rsbench.training.registry import COMPETITORS

FAST = {"effort": "quick", "timeout": 5}


def counts(result, column="certified"):
    return result.certified[column].tolist()


@pytest.fixture
def no_attack(monkeypatch):
    monkeypatch.setattr("rsbench.stages.certify._FIRST_ATTACKS", [Attack("adaptive", lambda _: None, version="idle")])


def test_a_linear_model_is_exact_by_the_solver_alone(no_attack):
    net, x = nn.Linear(12, 4), (1.5 * torch.rand(40, 12) - 0.25).clamp(0, 1)
    y, grid = net(x).argmax(1), [0.02, 0.05, 0.1]
    result, lead = rsbench.certify(net, x, y, grid), net.weight[y][:, None] - net.weight
    for eps in grid:
        worst = (x[:, None] - eps * lead.sign()).clamp(0, 1)
        margins = ((lead * worst).sum(2) + net.bias[y][:, None] - net.bias).scatter(1, y[:, None], 1)
        expected = np.where(margins.amin(1) > 0, "certified", "broken")
        assert result.samples.query("eps == @eps")["status"].tolist() == expected.tolist()
    assert set(result.samples["by"]) == {"", "crown", "certify"}


def test_a_fixed_feature_and_bounds_narrow_what_must_be_proved():
    net, x, y = nn.Linear(2, 2, bias=False), torch.tensor([[5.0, 3.0], [9.0, 8.0]]), torch.tensor([0, 0])
    net.weight.data = torch.eye(2)
    assert counts(rsbench.certify(net, x, y, 1.5, bounds=(0, 20), **FAST)) == [2, 0]
    assert counts(rsbench.certify(net, x, y, 1.5, bounds=(0, 20), fixed=[1], **FAST)) == [2, 1]
    assert counts(rsbench.certify(net, x[:1], y[:1], 9, bounds=([4, 0], [20, 3.5]), **FAST)) == [1, 1]


def test_milp_finishes_what_branching_leaves(monkeypatch, no_attack):
    net, x = mlp(1, widths=(5, 12, 12, 3)), torch.rand(12, 5)
    by_branching = rsbench.certify(net, x, net(x).argmax(1), 0.12)
    monkeypatch.setattr("rsbench.certification.branch.Search.branch", lambda *_: None)
    by_milp = rsbench.certify(net, x, net(x).argmax(1), 0.12)
    assert by_milp.certified.equals(by_branching.certified) and counts(by_milp, "undecided") == [0, 0]
    assert "milp" in set(by_milp.samples["by"]) and "branch-and-bound" in set(by_branching.samples["by"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cnn", {}),
        ("rsnn", {}),
        ("rsnn-mass", {}),
        *(("edl", {"activation": g}) for g in ("softplus", "relu", "exp", "elu")),
    ],
)
def test_the_bounded_scores_lead_only_where_the_head_answers_so(name, options):
    sets, kind = FocalSets(4, [(0, 1), (1, 2), (0, 1, 2), (2, 3)]), COMPETITORS[name]
    model = kind(Blueprint("mlp", (1, 2, 2), 4, sets), kind.options_type(**options))
    raw = torch.randn(5000, 4 if "rsnn" not in name else 8) * 10 ** torch.empty(5000, 1).uniform_(-1, 2.5)
    model.forward = lambda x: x
    top, answers = decision_of(model)(raw).topk(2), decide(model.log_probs(raw.double()))
    leads = (top.values[:, 0] - top.values[:, 1] > 1e-5) & (top.indices[:, 0] < 4)
    assert torch.equal(top.indices[leads, 0], answers[leads]) and leads.sum() > 0.7 * (answers >= 0).sum()


def test_evidence_that_can_fall_to_zero_ties_and_is_not_certified(no_attack):
    net, x, y = nn.Linear(1, 2), torch.tensor([[0.9], [0.55]]), torch.tensor([0, 0])
    net.load_state_dict({"weight": torch.tensor([[1.0], [0.0]]), "bias": torch.tensor([-0.5, -5.0])})
    assert counts(rsbench.certify(net, x, y, 0.1)) == [2, 2]
    for model, output in ((net, "pre-evidence:relu"), (nn.Sequential(net, nn.ReLU()), "evidence")):
        assert counts(rsbench.certify(model, x, y, 0.1, output=output)) == [2, 1]


@pytest.mark.parametrize(
    "after", [lambda z: z.softmax(1), lambda z: z.log_softmax(-1), lambda z: {"logits": z, "h": z.exp()}]
)
def test_a_last_softmax_or_an_unused_output_changes_nothing(after, net, digits):
    expected = rsbench.certify(net, *digits, 0.12, limit=10, **FAST).certified
    found = rsbench.certify(Around(net, after=after), *digits, 0.12, limit=10, **FAST).certified
    assert 0 < found["certified"][1] == expected["certified"][1] < 10


@pytest.mark.parametrize(
    ("before", "named"),
    [
        (nn.GELU(), "GELU"),
        (nn.LayerNorm(8), "LayerNorm"),
        (nn.InstanceNorm2d(1), "statistics of its own input"),
        (lambda x: x * x, "aten.mul of two values"),
        (lambda x: (x * 255).round() / 255, "aten.round"),
        (lambda x: x * (x > 0.1), "aten.gt"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: x.softmax(3), "softmax"),
        (lambda x: x + 0.1 * torch.randn_like(x), "random"),
        (lambda x: x + 0 * torch.rand(1), "random"),
        (lambda x: x if x.max() < 2 else -x, "branches on its input"),
        (lambda x: x if x.detach().numpy().max() < 2 else -x, r"Python .*test_certify.py, line"),
        (lambda x: x + torch.tensor([row.mean() - 2 for row in x]).relu().view(-1, 1, 1, 1), "Python"),
        (lambda x: x + torch.Tensor([row.mean() - 2 for row in x]).relu().view(-1, 1, 1, 1), "Python|branches"),
        (lambda x: -x if len(torch.where(x > 2)[0]) else x, "takes a shape from it"),
        (lambda x: -x if len(x[x > 2]) else x, "takes a shape from it"),
    ],
)
def test_any_other_operation_is_refused_by_name_before_any_attack(before, named, net, digits):
    with pytest.raises(rsbench.InputError, match=f"cannot be certified.*{named}"):
        rsbench.certify(Around(net, before), *digits, 0.05, out="out")
    assert not Path("out/store/attacks").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "saved",
    [
        lambda net, x: Around(net, lambda x: normalize(x.expand(-1, 3, -1, -1), [0.0] * 3, [1.0] * 3)[:, :1]),
        lambda net, x: Around(net, lambda x: x * torch.ones(1).tolist()[0]),
        torch.jit.trace,
        lambda net, x: torch.jit.freeze(torch.jit.script(net)),
    ],
)
def test_constants_in_python_and_torchscript_are_certified(saved, net, digits):
    found = rsbench.certify(saved(net, digits[0][:2]), *digits, 0.01, limit=3, **FAST)
    assert counts(found) == [3, 3]


def test_proofs_do_not_outlive_an_edit_that_the_test_samples_do_not_show():
    net, x, y = (
        Apply(lambda x: torch.cat([x[:, :1], 99 * (net.floor - x.mean(1, True)).relu()], 1)),
        torch.full((2, 64), 0.3),
        [0, 0],
    )
    for net.floor, expected in ((0.05, 2), (0.22, 0)):
        assert counts(rsbench.certify(net, x, y, 0.1, out="out", **FAST)) == [2, expected]


def test_a_graph_that_differs_from_the_model_is_refused(net, digits):
    with pytest.raises(rsbench.InputError, match=r"differ by .* from those of its traced graph"):
        rsbench.certify(Around(net, lambda x: x + 1e6 - 1e6), *digits, 0.05)


def test_the_margin_grows_with_the_models_rounding():
    kind, x = COMPETITORS["cnn"], torch.rand(1, 1, 4, 4)
    model = kind(Blueprint("strided-cnn", (1, 4, 4), 3), kind.options_type()).eval()
    plain = Prover(model, x).margin(x, grid := ball(x, "linf", "0.1")[0], 0)
    model.head = Apply(lambda features, head: head(features) + 1000 - 1000, model.head)
    assert 1e-5 <= plain < 2e-5 < 1e-4 < Prover(model, x).margin(x, grid, 0)


@pytest.fixture
def flags(project):
    return [*project[1:9], "--effort", "quick"]


@pytest.mark.draws
@pytest.mark.slow
def test_proofs_reach_the_tables_the_audit_and_the_report(cli, flags):
    cli("attack", *flags, "--eps", "0,0.02,0.05", "--attack", "fgsm", "--save-adversarial")
    cli("audit", "--out", "out", "--queries", 5)
    assert "exact" in cli("certify", "--out", "out")
    certified, worst = pd.read_csv("out/certified.csv"), pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")
    assert [*certified] == ["model", "seed", "norm", "eps", "n", "certified", "broken", "undecided"]
    assert [*certified["certified"]] == [*worst["correct"]] == [*(40 * worst["certified_accuracy"]).round()]
    assert 0 < certified["certified"].iloc[-1] < certified["certified"].iloc[0]
    assert "proved to be exactly" in " ".join(cli("audit", "--out", "out", "--queries", 5).split())
    cli("verify", "--out", "out")
    cli("report", "out")
    assert "Proved at 0.05" in Path("out/report/worst_case.tex").read_text()
    assert Path("out/report/certified.png").read_bytes() == Path("out/figures/certified.png").read_bytes()
    assert json.loads(cli("certify", "--out", "out", "--json").partition("\n{")[2].join(("{", "")))["certified"]


def test_it_resumes_and_a_proof_serves_smaller_eps(cli, flags, monkeypatch):
    cli("certify", *flags, "--eps", "0.05")
    first, tried, prove = pd.read_csv("out/certified.csv"), [], Prover.prove
    monkeypatch.setattr(Prover, "prove", lambda *given: tried.append(1) or prove(*given))
    cli("certify", "--out", "out")
    assert not tried and pd.read_csv("out/certified.csv").equals(first)
    cli("certify", "--out", "out", "--eps", "0.01", "--timeout", "1m")
    assert 0 < len(tried) <= first["certified"][0] - first["certified"][1]
    cli("report", "out")


def test_the_solvers_counterexamples_are_verified_like_any_other(cli, flags, no_attack):
    cli("certify", *flags, "--eps", "0.08", "--save-adversarial", "--limit", 12)
    assert "certify" in set(pd.read_csv("out/certified_samples.csv")["by"])
    assert rsbench.verify("out").ok


def test_a_sample_both_proved_and_broken_stops_every_stage(cli, flags, no_attack, monkeypatch):
    monkeypatch.setattr(Prover, "margin", lambda *_: -1e3)
    cli("certify", *flags, "--eps", "0.2")
    for command in (["attack", "--attack", "pgd", "--eps", "0.2"], ["certify"], ["audit"]):
        assert "proofs are unsound" in cli(*command, "--out", "out", status=2)


def test_a_timeout_leaves_samples_undecided(net, digits):
    result = rsbench.certify(net, *digits, 0.02, limit=10, effort="quick", timeout=1e-6)
    assert counts(result)[1] == 0 < counts(result, "undecided")[1] and "timeout" in str(result)


def test_our_heads_are_certified_and_the_others_are_left_out_by_name(cli):
    settings = QUICK | {"backbone": "strided-cnn", "limit": 8, "eps": "0.01,0.3", "out": "out", "epochs": 8} | FAST
    result = rsbench.certify(**settings, model="cnn,rsnn,edl,bnn,ensemble")
    table = result.certified.pivot(index="model", columns="eps", values="certified")
    assert [*table.index] == ["cnn", "edl", "rsnn"] and (table[0.01] >= 4).all() and not table[0.3].any()
    assert "bnn is left out" in result.notes[0] and "random" in result.notes[0] and "ensemble" in result.notes[1]
    assert "GELU" in cli("certify", "--backbone", "mlp", "--out", "other", status=2) and not Path("other").exists()
    assert "linf or l2" in cli("certify", "--norm", "l0", status=2)


def test_the_radius_is_cohens():
    assert certified_radius(100, 100, 0.5) == pytest.approx(0.5 * stats.norm.ppf(0.001 ** (1 / 100)))
    assert certified_radius(55, 100, 1) < 0 and certified_radius(0, 100, 1) < 0


def test_smoothing_brackets_a_linear_model_which_is_its_own_smoothed_model():
    net, x = nn.Linear(6, 2), 4 * torch.randn(30, 6)
    distance = (net(x).diff(dim=1)[:, 0] / net.weight.diff(dim=0).norm()).detach().numpy()
    settings = {"norm": "l2", "bounds": (-99, 99), "smoothing": 2, "smoothing_draws": 2000, "batch_size": 4096}
    result = rsbench.certify(net, x, torch.ones(30).long(), [1, 3], **settings)
    assert set(result.certified["model"]) == {"Linear+smoothing"} and "0.001" in result.notes[0]
    for eps, rows in result.samples.groupby("eps"):
        status = rows["status"].to_numpy()
        assert (distance[status == "certified"] > eps).all() and (distance[status == "broken"] < eps).all()
        assert (abs(distance[status == "undecided"] - eps) < 0.7).all()


def test_competitors_are_trained_under_the_noise_of_smoothing(cli):
    settings = QUICK | {"model": "cnn", "limit": 20, "norm": "l2", "eps": 0.1, "smoothing_draws": 200, "out": "out"}
    plain, noisy = (
        rsbench.certify(**settings, smoothing=0.5, **more, forget=True) for more in ({"train_noise": 0}, {})
    )
    assert len([*Path("out/store/checkpoints").glob("*.json")]) == 2 and counts(noisy)[1] >= counts(plain)[1] > 0
    cli("report", "out")
    assert "CNN+smoothing" in Path("out/report.html").read_text(encoding="utf-8")
    assert "L2 only" in cli("certify", "--smoothing", "0.5", status=2)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("more", [{}, {"norm": "l2", "smoothing": 0.2, "smoothing_draws": 50}])
def test_a_model_on_a_device_gets_the_same_answers(kind, more, net, digits, no_attack, monkeypatch):
    monkeypatch.setattr("rsbench.certification.problem._DENSE_FROM", -1)  # the pretence marks storages, which CSR lacks
    settings = {"limit": 5, "batch_size": 128} | more
    expected = rsbench.certify(net, *digits, 0.08, **settings)
    with pretend(kind):
        assert rsbench.certify(net, *digits, 0.08, device=kind, **settings).samples.equals(expected.samples)
