"""Checkpoints as public repositories have them."""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from toys import Around, correct

import rsbench
from rsbench import InputError
from rsbench.models.external.weights import load_weights


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def halved(state):
    return {name: value // 2 if value.ndim == 0 else value / 2 for name, value in state.items()}


def loaded(net, content, key=None):
    torch.save(content, "checkpoint.pt")
    for values in net.state_dict().values():
        values.zero_()
    load_weights(net, Path("checkpoint.pt"), key)
    return net[4].weight


EXTRAS = {"args": argparse.Namespace(lr=0.1, data=Path("data")), "acc": np.float64(93.1), "epoch": np.int64(7)}
SHAPES = {
    **{
        key: lambda state, key=key: {key: state, **EXTRAS}
        for key in ("net", "model", "model_state_dict", "best", "ema")
    },
    **{
        key: lambda state, key=key: prefixed(state, key) for key in ("module.", "_orig_mod.", "module._orig_mod.model.")
    },
    "lightning": lambda state: {
        "state_dict": prefixed(state, "model."),
        "optimizer": {"state": {0: {"m": torch.ones(3)}}},
    },
    "averaged": lambda state: {"ema": {"state_dict": prefixed(state, "module.") | {"n_averaged": torch.tensor(3)}}},
    "twice": lambda state: {"model": state, "best": dict(state), "teacher": {"w": torch.ones(2)}},
    "a parallel part": lambda state: {name.replace("1.", "1.module."): value for name, value in state.items()},
    "flat": lambda state: {**state, "epoch": 3},
    "old": lambda state: {name: value for name, value in state.items() if "tracked" not in name},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_one_set_of_weights_that_fits_is_found(net, shape):
    state = {name: value.clone() for name, value in net.state_dict().items()}
    assert torch.equal(loaded(net, SHAPES[shape](state)), state["4.weight"])


@pytest.mark.parametrize("flat", [False, True])
def test_several_sets_that_fit_need_a_key(net, flat):
    state = {name: value.clone() for name, value in net.state_dict().items()}
    both = {"model": state, "model_ema": halved(state)}
    content = prefixed(state, "model.") | prefixed(halved(state), "model_ema.") if flat else both
    with pytest.raises(InputError, match=r"model, model_ema.*--weights-key"):
        loaded(net, content)
    assert torch.equal(loaded(net, content, "model_ema"), state["4.weight"] / 2)
    assert torch.equal(loaded(net, content, "model"), state["4.weight"])
    with pytest.raises(InputError, match="Did you mean 'model_ema'"):
        loaded(net, content, "model_em")


def test_tensors_beside_the_prefix_are_refused_unless_the_key_says_so_or_they_serve_training(net):
    state = prefixed(halved(net.state_dict()), "model.")
    with pytest.raises(InputError, match=r"normalize\.mean.*--weights-key model"):
        loaded(net, state | {"normalize.mean": torch.ones(1)})
    assert torch.equal(loaded(net, state | {"normalize.mean": torch.ones(1)}, "model"), state["model.4.weight"])
    assert torch.equal(loaded(net, state | {"criterion.weight": torch.ones(1)}), state["model.4.weight"])


@pytest.mark.parametrize("saved", [list, lambda values: {f"s{k}": value for k, value in enumerate(values)}])
def test_a_moving_average_of_the_parameters_alone_must_be_chosen_or_passed_over(net, saved):
    last, average = halved(net.state_dict()), [one.detach() / 4 for one in net.parameters()]
    content = {"state_dict": last, "ema": {"decay": 0.9, "shadow_params": saved(average)}}
    with pytest.raises(InputError, match=r"several sets.*ema\.shadow_params"):
        loaded(net, content)
    assert torch.equal(loaded(net, content, "state_dict"), last["4.weight"])
    assert torch.equal(loaded(net, content, "ema"), average[-2]) and torch.equal(
        net[1].running_var, last["1.running_var"]
    )


def test_a_moving_average_in_a_list_or_under_other_names_is_not_passed_over(net):
    average = net.state_dict()
    for saved in ([average], {name.replace(".", "_"): value for name, value in average.items()}):
        with pytest.raises(InputError, match="ema"):
            loaded(net, {"model": halved(average), "ema": saved})


def test_a_lora_adapter_is_called_one(cli, project):
    Path("tuned").mkdir()
    Path("tuned/adapter_config.json").write_text("{}")
    safetensors.torch.save_file({"base_model.model.4.lora_A.weight": torch.zeros(2, 216)}, "tuned/a.safetensors")
    for flags in (["--weights", "tuned"], ["--weights", "tuned/a.safetensors"]):
        assert "merge_and_unload" in cli(*project, *flags, status=2)
    assert "merge_and_unload" in cli("attack", "--model", "hf:tuned", status=2)


def test_a_checkpoint_that_would_run_code_is_refused_and_runs_none(cli, project):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"net": torch.load("net.pt"), "args": argparse.Namespace(hook=Trap())}, "net.pt")
    assert "weights_only=False" in cli(*project, status=2)
    assert not Path("sprung").exists()


def test_a_forgotten_normalisation_is_refused_before_any_attack(cli, project):
    Path("net.py").write_text(Path("net.py").read_text().replace("forward(x)\n", "forward(x * 0.3081 + 0.1307)\n"))
    output = cli(*project[:-4], "--data", "digits", "--expect-clean", "96", status=2)
    assert "--expect-clean says 96" in output and "--mean 0.1307 --std 0.3081" in output
    assert "--mean 0.1307 --std 0.3081" in cli(*project[:-4], "--data", "digits", status=2)
    assert "Attacking" not in output
    mended = ["--data", "digits", "--mean", "0.1307", "--std", "0.3081", "--eps", "0", "--limit", "100"]
    assert "looks wrong" not in cli(*project[:-4], *mended, "--expect-clean", "0.96")
    for stage in ("audit", "uncertainty"):
        assert "--expect-clean says 50" in cli(stage, "--out", "out", "--eps", "0.1", "--expect-clean", "50", status=2)


def test_a_forgotten_normalisation_that_costs_few_points_is_refused_if_it_doubles_the_errors():
    x, y = torch.full((200, 1, 4, 4), 0.9), torch.ones(200, dtype=torch.long)
    x[::2], y[::2] = 0.0, 0
    x[1:30:2] = 0.3  # above the mean of the training, so only the standardised value passes the threshold
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model[1].weight.data, model[1].bias.data = torch.tensor([[0.0], [1 / 16]]).repeat(1, 16), torch.tensor([0.4, 0])
    with pytest.raises(InputError, match=r"92.5% right as given, but 100.0% with"):
        rsbench.evaluate(model, x, y, 0)


def test_a_normalisation_applied_twice_is_refused_unless_its_accuracy_is_stated(net, digits):
    with pytest.raises(InputError, match=r"which is none.*`expect_clean`"):
        rsbench.evaluate(net, *digits, 0, mean=0.9, std=0.1)
    assert correct(rsbench.evaluate(net, *digits, 0, mean=0.9, std=0.1, expect_clean=84)) == [84]


def test_more_contrast_helping_a_model_with_poor_biases_is_no_wrong_normalisation(net, digits):
    net[4].bias.data = 3 * torch.randn(10)
    assert correct(rsbench.evaluate(net, *digits, 0))[0] < 90 < correct(rsbench.evaluate(net, *digits, 0, std=0.3))[0]


def test_size_and_rgb_act_inside_the_threat(net, digits):
    class Large(nn.Module):
        def forward(self, x):
            assert x.shape[1:] == (3, 24, 24)
            return net(x[:, 2:, 1::3, 1::3])  # the centres of the enlarged pixels

    settings = {"eps": "0,0.1", "attack": "fgsm"}
    assert correct(rsbench.evaluate(Large(), *digits, input_size=24, **settings)) == correct(
        rsbench.evaluate(net, *digits, **settings)
    )
    with pytest.raises(InputError, match="`input_size`"):
        rsbench.evaluate(Large(), *digits, 0)


BARE = {
    "alpha": ("edl", lambda model, z: model.concentration(z)),
    "evidence": ("edl", lambda model, z: nn.functional.softplus(z)),
    "pre-evidence:softplus": ("edl", lambda model, z: z),
    "belief": ("rsnn", lambda model, z: z.sigmoid()),
    "mass": ("rsnn-mass", lambda model, z: model.head.masses(z)),
    "log-probs": ("cnn", lambda model, z: z.log_softmax(1)),
}


@pytest.mark.parametrize("output", BARE)
def test_a_competitor_handed_back_bare_gives_its_own_results(trained_run, digits, output):
    (name, finish), (x, y) = BARE[output], (part[:40] for part in digits)
    ours = rsbench.load_model(trained_run, name)
    bare = Around(nn.Sequential(ours.backbone, ours.head), after=lambda z: finish(ours, z))
    reading = {"output": output} | ({"focal_sets": trained_run / "focal_sets.json"} if "rsnn" in name else {})
    settings = {"eps": "0,0.1", "attack": "pgd-own,adaptive", "effort": "quick"}
    expected, found = rsbench.evaluate(ours, x, y, **settings), rsbench.evaluate(bare, x, y, **settings, **reading)
    assert found.samples["prediction"].tolist() == expected.samples["prediction"].tolist()
    for attack in ("pgd-own", "worst-case"):
        assert correct(found, attack) == pytest.approx(correct(expected, attack), abs=1)
    held_out = {"validation": (digits[0][40:], digits[1][40:]), "ood": 1 - x, "eps": 0}
    expected, found = (
        rsbench.uncertainty(ours, x, y, **held_out),
        rsbench.uncertainty(bare, x, y, **held_out, **reading),
    )
    table = expected.calibration.merge(found.calibration, on="metric")
    assert len(table) == len(expected.calibration[~expected.calibration["metric"].str.contains("energy")])
    assert table["value_y"].tolist() == pytest.approx(table["value_x"].tolist(), abs=1e-4, nan_ok=True)
    assert len(found.evidence) == (name == "edl")


def test_beliefs_in_the_authors_own_order_are_audited(trained_run, digits):
    ours, sets = rsbench.load_model(trained_run, "rsnn"), rsbench.load_focal_sets(trained_run / "focal_sets.json").sets
    bare = Around(nn.Sequential(ours.backbone, ours.head), after=lambda z: (20 * z).sigmoid().flip(1))
    Path("sets.json").write_text(json.dumps([[str(k) for k in members] for members in reversed(sets)]))
    audit = rsbench.audit(
        bare, *digits, "0.3", output="belief", focal_sets="sets.json", limit=30, effort="quick", queries=10
    )
    assert audit.verdicts.loc[0, ["verdict", "corrected_accuracy"]].tolist() == ["masked", 0]
    assert "saturated" in audit.verdicts["cause"][0]
    with pytest.raises(InputError, match="in the order of its outputs"):
        rsbench.evaluate(bare, *digits, 0, output="belief", focal_sets=sets)


@pytest.mark.parametrize(
    ("reading", "cause"),
    [
        ({"output": "alpha"}, "pre-evidence"),
        ({"output": "probs"}, r"must lie in \[0, 1\]"),
        ({"output": "belief"}, "need `focal_sets`"),
        ({"output": "dirichlet"}, "`output` cannot be"),
        ({"threshold": 0.3}, "one output"),
        ({"loss": lambda outputs: outputs}, r"loss\(outputs, labels\)"),
    ],
)
def test_a_reading_that_cannot_be_true_is_refused(net, digits, reading, cause):
    with pytest.raises(InputError, match=cause):
        rsbench.evaluate(net, *digits, 0, **reading)


def test_a_random_evidential_model_keeps_its_vacuity(net, digits):
    noisy = Around(net, before=lambda x: x + 0.05 * torch.randn_like(x), after=torch.relu)
    found = rsbench.uncertainty(
        noisy, *digits, "0.3", output="evidence", limit=6, draws=2, effort="quick", ood=1 - digits[0]
    )
    assert found.ood.query("score == 'vacuity'")["auroc"].diff().iloc[-1] <= 0 and len(found.evidence) == 1


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_authors_loss_replaces_that_of_pgd_own(cli, project, reduction):
    def accuracy(*more):
        cli(*project[:-2], "--attack", "pgd-own", *more)
        return pd.read_csv("out/accuracy.csv").query("attack == 'pgd-own'")["correct"].tolist()

    usual, text = (
        accuracy(),
        "from torch.nn import functional as F\nloss = lambda z, y: {}F.cross_entropy(z, y, reduction='{}')",
    )
    Path("losses.py").write_text(text.format("", reduction))
    assert accuracy("--loss", "losses.py:loss") == usual and usual[-1] < usual[0]
    Path("losses.py").write_text(text.format("-", reduction))
    assert accuracy() == [usual[0]] * 3


@pytest.mark.parametrize(
    "finish", [lambda z: z, lambda z: z[:, 0], torch.sigmoid], ids=["column", "vector", "probability"]
)
@pytest.mark.parametrize("threshold", [None, 0.8])
def test_one_output_serves_two_classes(finish, threshold):
    x, layer = 0.3 + 0.4 * torch.rand(50, 1, 4, 4), nn.Linear(16, 1).requires_grad_(False)
    layer.bias.copy_(-0.5 * layer.weight.normal_(std=20).sum())
    model = nn.Sequential(nn.Flatten(), layer)
    ahead = model(x)[:, 0] - torch.tensor(threshold or 0.5).logit()
    results = rsbench.evaluate(
        Around(model, after=finish), x, ahead > 0, "0,0.04", attack="adaptive", threshold=threshold
    )
    assert correct(results) == [50, int((ahead.abs() > 0.04 * layer.weight.abs().sum()).sum())]


MODELS = """
data = "data.npz"
eps = "0,0.1"
attack = "fgsm"
save-adversarial = true
[[models]]
name = "plain"
factory = "net.py:mine"
weights = ["0.pt", "1.pt", "2.pt"]
[[models]]
name = "=scaled"
factory = "net.py:scaled"
arguments = { gain = 0.5 }
std = 0.5
weights-key = "ema"
weights = ["0.pt", "1.pt", "2.pt"]
"""


def test_one_table_from_two_models_with_three_checkpoints_each(cli, project, net):
    with Path("net.py").open("a") as file:
        file.write("def scaled(gain):\n    net = mine()\n")
        file.write("    net.register_forward_pre_hook(lambda _, x: x[0] * gain)\n    return net\n")
    for seed in range(3):
        net[4].weight.data += 0.05 * torch.randn(10, 216)
        torch.save({"ema": net.state_dict()}, f"{seed}.pt")
    Path("models.toml").write_text(MODELS)
    assert "over 3 checkpoints" in cli("attack", "--config", "models.toml", "--out", "out")
    table = pd.read_csv("out/comparison.csv").query("attack == 'fgsm'")
    assert table["model"].tolist() == ["'=scaled", "plain"] and set(table["spread"]) == {"checkpoints"}
    assert table["mean_0.1"].nunique() == 1 and (table["std_0.1"] > 0).all()
    assert rsbench.verify("out").ok
    shutil.rmtree("out")
    assert "over 2 attack seeds" in cli(*project, "--seeds", "0,1")
    mistakes = {('"=scaled"', '"plain"'): "share the row", ("std =", "stdd ="): "Did you mean 'models.std'"}
    mistakes |= {
        ('"fgsm"', '"fgsm"\nseeds = [0, 1]'): "for 2 seeds",
        ('factory = "net.py:mine"', ""): "needs a factory",
    }
    for change, cause in mistakes.items():
        Path("models.toml").write_text(MODELS.replace(*change))
        assert cause in cli("attack", "--config", "models.toml", "--out", "other", status=2)


def test_a_thousand_classes_cost_adaptive_little_more_than_ten(net, digits):
    wide = nn.Sequential(net, nn.Linear(10, 1000).requires_grad_(False))
    wide[1].weight.copy_(torch.cat([torch.eye(10), torch.rand(990, 10).pow(8).softmax(1)]))
    wide[1].bias.zero_()
    cost = []
    for model in (net, wide):
        results = rsbench.evaluate(model, *digits, "0.05", attack="adaptive")
        cost.append(results.cost[["forwards", "backwards"]].to_numpy().sum() / correct(results)[0])
    assert cost[1] <= 2 * cost[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "advice"),
    [
        (lambda net: torch.save(net.state_dict(), "w.pt", pickle_protocol=4), "without pickle_protocol"),
        (lambda net: torch.jit.trace(net, torch.rand(1, 1, 8, 8)).save("w.pt"), r"torch\.jit\.load"),
    ],
)
def test_a_sound_file_that_cannot_be_loaded_gets_the_right_advice(net, save, advice):
    save(net)
    with pytest.raises(InputError, match=advice):
        load_weights(net, Path("w.pt"))


def test_a_recorded_version_and_tied_weights_load():
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    saved = tied()
    torch.save({"model": saved.state_dict(), "torch": torch.__version__}, "w.pt")
    safetensors.torch.save_model(saved, "w.safetensors")
    for file in ("w.pt", "w.safetensors"):
        load_weights(model := tied(), Path(file))
        assert torch.equal(model[1].weight, saved[0].weight)
