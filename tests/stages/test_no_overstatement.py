"""No figure stands for work that was not done, and no cost is hidden."""

import gc
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import Around, Contrarian, HeadInNumpy, correct

import rsbench
from rsbench.attacks.repair.repaired import Repair
from rsbench.attacks.select_repair import select_repairs, unless_it_fails
from rsbench.core import compute
from rsbench.models.external.loaders.saved import from_file

QUANTISED = """
import torch, rsbench
class Head(torch.nn.Linear):
    def forward(self, features):
        return super().forward(features if self.training else features.round())
class Mine(rsbench.HeadOnBackbone):
    name = "mine"
    def build_head(self, width, blueprint):
        return Head(width, blueprint.n_classes)
"""
SMALL = {"backbone": "mlp", "epochs": 8, "out": "out"}


def test_a_users_competitor_is_repaired_as_the_same_layers_in_a_module_are(digits):
    Path("mine.py").write_text(QUANTISED)
    settings = {"eps": 0.1, "attack": "adaptive", "effort": "quick", "limit": 100}
    found = rsbench.attack(competitor="mine.py", model="mine", **SMALL, **settings)
    trained = rsbench.load_model("out", "mine")
    same = rsbench.evaluate(nn.Sequential(trained.backbone, trained.head), *digits, **settings)
    assert correct(found) == pytest.approx(correct(same), abs=1) and "straight through" in str(found)


@pytest.mark.parametrize("name", ["cnn", "ensemble", "bnn"])
def test_one_of_our_competitors_is_repaired_once_it_is_changed_in_memory(name, trained_run, digits):
    model = rsbench.load_model(trained_run, name)
    model.register_forward_pre_hook(lambda _, inputs: ((16 * inputs[0]).round() / 16, *inputs[1:]))
    found = rsbench.evaluate(model, *digits, 0.3, attack="adaptive", effort="quick", limit=20, draws=4)
    assert correct(found) == [0] and "adaptive used" in str(found)


def test_an_edited_helper_on_the_search_path_trains_a_competitor_again(monkeypatch):
    Path("src").mkdir()
    monkeypatch.syspath_prepend("src")
    Path("mine.py").write_text(
        "import rsbench, my_shift\nclass Mine(rsbench.HeadOnBackbone):\n    name = 'mine'\n"
        "    def loss(self, raw, labels):\n        return super().loss(raw, (labels + my_shift.BY) % 10)\n"
    )
    found = []
    for shift in (0, 1):
        Path("src/my_shift.py").write_text(f"BY = {shift}")
        found.append(rsbench.train(competitor="mine.py", model="mine", **SMALL)["accuracy"][0])
    assert found[0] > 0.8 > 0.1 > found[1]


@pytest.mark.parametrize(
    ("attack", "wrap"),
    [
        ("transfer", Around),
        ("fgsm", lambda net: lambda x: net(x).detach().numpy()),
        ("pgd", lambda net: Around(net, lambda x: (16 * x).round() / 16)),
    ],
)
def test_a_model_that_no_attack_could_move_gets_adaptive(attack, wrap, net, digits):
    found = rsbench.evaluate(wrap(net), *digits, 0.4, attack=attack, limit=10, effort="quick")
    assert correct(found) == [0] and "adaptive was added" in str(found)


def test_the_gate_counts_no_sample_that_stood_still(cli, project):
    half = "x = x.where(x.flatten(1).sum(1).long().view(-1, 1, 1, 1) % 2 == 0, x.detach())\n        return super"
    Path("net.py").write_text(Path("net.py").read_text().replace("return super", half))
    gate = [*project[:9], "--eps", "0.4", "--fail-under", "0.2", "--effort", "quick", "--attack"]
    assert "no attack could move" in cli(*gate, "fgsm", status=1) and "fails the gate" in cli(
        *gate, "adaptive", status=3
    )


@pytest.mark.parametrize("attack", [["torchattacks:PGD"], ["pgd", "--toward", "1"]])
def test_no_kind_of_attack_passes_the_gate_by_standing_still(attack, cli, project):
    Path("net.py").write_text(Path("net.py").read_text().replace("forward(x)", "forward((16 * x).round() / 16)"))
    flags = ["--eps", "0.4", "--limit", 12, "--fail-under", 0.2, "--effort", "quick"]
    cli(*project[:9], *flags, "--attack", *attack, status=(1, 3))


def test_an_audit_of_one_model_names_the_verdicts_that_leave(cli):
    flags = ["--backbone", "mlp", "--epochs", 5, "--limit", 8, "--effort", "quick", "--queries", 2, "--out", "out"]
    cli("audit", "--model", "cnn,edl", *flags)
    assert "No longer in the tables: edl" in cli("audit", "--model", "cnn", *flags)


@pytest.mark.parametrize("settings", [{"effort": "quick"}, {"effort": "thorough", "time_limit": 0.5}])
def test_the_cost_table_has_every_query_of_a_black_box_and_no_backward_pass(settings):
    weights, x, sent = np.random.RandomState(0).randn(6, 2), np.random.rand(20, 6).astype("f"), []

    def model(rows):
        time.sleep(0.002 * len(settings) - 0.002)
        sent.append(len(rows))
        return (rows.detach().numpy() - 0.5) @ weights

    found = rsbench.evaluate(model, x, ((x - 0.5) @ weights).argmax(1), 0.02, attack="adaptive", **settings)
    assert found.unfinished == ("time_limit" in settings)
    assert found.cost[["forwards", "backwards"]].sum().tolist() == [sum(sent), 0]


class Descending(Around):
    """Classifies the end of a descent towards its input."""

    def forward(self, x):
        optimiser = torch.optim.SGD([point := torch.zeros(x.shape).requires_grad_()], 0.3)
        with torch.enable_grad():
            for _ in range(4):
                optimiser.zero_grad()
                (point.tanh() - x.detach()).square().sum().backward()
                optimiser.step()
        return self.net(point.detach())


def _live_bytes():
    gc.collect()
    return sum(one.nbytes for one in gc.get_objects() if type(one) is torch.Tensor and one.layout == torch.strided)


@pytest.mark.parametrize(
    "wrap",
    [
        Descending,
        Contrarian,
        HeadInNumpy,
        lambda net: Around(net, lambda x: nn.functional.dropout((16 * x).round() / 16, 0.1)),
    ],
)
@pytest.mark.slow
def test_memory_stays_level_over_the_steps_of_every_repair(wrap, net, digits, monkeypatch):
    levels = {}

    def select(oracle, threat):
        found, rows = select_repairs(oracle, threat), torch.arange(len(threat.origin))
        for repair in {*found.repairs, *found.proposals.gradients, Repair(passages=(), unrolled=True)}:
            for _ in range(2):
                unless_it_fails(partial(oracle.repaired(repair).query, threat.origin, rows, oracle.margin))
                levels.setdefault(repair, []).append(_live_bytes())
        raise StopIteration

    monkeypatch.setattr("rsbench.attacks.adaptive.cascade.select_repairs", select)
    with pytest.raises(StopIteration):
        rsbench.evaluate(wrap(net), *digits, 0.1, attack="adaptive", limit=20)
    assert len(levels) > 1 and all(second <= first for first, second in levels.values())


def test_precision_settings_are_inherited_again_after_a_call(monkeypatch):
    backends = torch.backends
    monkeypatch.setattr(backends, "fp32_precision", "tf32")
    with compute.full_precision(torch.device("cpu")):
        assert backends.mkldnn.conv.fp32_precision == backends.mkldnn.matmul.fp32_precision == "ieee"
    backends.fp32_precision = "ieee"
    assert {kind.fp32_precision for kind in (backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul)} == {
        "ieee"
    }


def test_the_first_gpu_is_made_current_like_any_other():
    assert compute.current_device(torch.device("cuda:0")).idx == 0


def test_an_exported_program_in_the_layout_of_pytorch_2_7_is_loaded():
    from torch._export.serde.serialize import SCHEMA_VERSION, serialize

    net, x = nn.Linear(4, 3), torch.rand(1, 4)
    parts = serialize(torch.export.export(net, (x,)))
    with zipfile.ZipFile("old.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", parts.exported_program)
        archive.writestr("version", ".".join(map(str, SCHEMA_VERSION)))
        for name in ("state_dict", "constants", "example_inputs"):
            archive.writestr(f"serialized_{name}.pt", getattr(parts, name))
    assert torch.equal(from_file(Path("old.pt2")).module(x), net(x))


def test_slurm_is_asked_about_the_cluster_that_sbatch_was_sent_to(monkeypatch):
    from rsbench.config.settings import Settings
    from rsbench.execution.executors import Slurm

    monkeypatch.setenv("SBATCH_CLUSTERS", "other")
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", lambda *_: 2)
    assert Slurm(Settings(), Path("out")).clusters == ["--clusters=other"]
