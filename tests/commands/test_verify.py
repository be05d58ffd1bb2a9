import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Around

import rsbench
from rsbench.storage.store import Store


@pytest.fixture
def saved(project, cli):
    cli(*project, "--attack", "adaptive", "--save-adversarial")
    return Store(Path("out/store"))


def forge(store, change):
    """Alter one witness, and keep its checksum right."""
    card = next(store.root.glob("witnesses/*/*/*.json"))
    namespace = str(card.parent.relative_to(store.root))
    entry = store.get(namespace, card.stem)
    entry.tensors["points"][0] = change(entry.tensors["points"][0], int(entry.tensors["rows"][0]))
    store.put(namespace, card.stem, entry.card, entry.tensors)


def test_an_honest_run_verifies_without_its_data_or_an_attack(saved, cli):
    Path("data.npz").unlink()
    verification = rsbench.verify("out")
    assert len(verification.claims) == pd.read_csv("out/samples.csv")["broken_at"].count() > 20
    assert (verification.claims["status"] == "holds").all()
    assert "none false" in cli("verify", "--out", "out")


@pytest.mark.parametrize("how", ["answered rightly", "outside the ball"])
def test_a_false_witness_fails(saved, cli, digits, how):
    forge(saved, lambda point, row: digits[0][row] if how == "answered rightly" else 1 - point)
    assert "False" in cli("verify", "--out", "out", status=1)


def test_a_claim_without_a_witness_fails(saved, cli):
    samples = pd.read_csv("out/samples.csv")
    samples.loc[samples["broken_at"].isna().idxmax(), "broken_at"] = 0.1
    samples.to_csv("out/samples.csv", index=False)
    assert "Missing" in cli("verify", "--out", "out", status=1)


def test_an_accuracy_that_the_samples_do_not_bear_out_fails(saved, cli):
    pd.read_csv("out/accuracy.csv").assign(correct=0, accuracy=0).to_csv("out/accuracy.csv", index=False)
    assert "disagrees" in cli("verify", "--out", "out", status=1)


def test_changed_weights_fail(saved, cli, net):
    torch.save(net.state_dict() | {"4.bias": net[4].bias + 1e-4}, "net.pt")
    assert "not those that were attacked" in cli("verify", "--out", "out", status=1)


def test_a_run_without_witnesses_says_how_to_get_them(project, cli):
    cli(*project)
    assert "--save-adversarial" in cli("verify", "--out", "out", status=2)


def test_witnesses_hold_under_other_rounding(net, digits):
    rsbench.evaluate(Around(net), *digits, "0:0.2", attack="pgd,adaptive", out="out", save_adversarial=True)
    other_machine = Around(net, after=lambda z: z + 1e-5 * (1e4 * z).sin())
    assert rsbench.verify("out", other_machine).ok


def test_borderline_witnesses_are_listed_apart_and_do_not_fail():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 2))
    model.load_state_dict({"1.weight": torch.tensor([[0.0], [1.0]]), "1.bias": torch.tensor([0.5, 0.0])})
    x, y = torch.tensor([0.40001, 0.45]).view(2, 1, 1, 1), torch.tensor([0, 0])
    rsbench.evaluate(model, x, y, "0.1", attack="adaptive", out="out", save_adversarial=True)
    verification = rsbench.verify("out", model)
    assert verification.claims["status"].tolist()[:2] == ["borderline", "holds"]
    assert verification.ok
    assert "Borderline" in str(verification)


@pytest.fixture
def scored(project, cli, digits):
    np.savez("held.npz", x_test=digits[0][40:].numpy(), y_test=digits[1][40:].numpy())
    np.savez("noise.npz", torch.rand(6, 8, 8).numpy())
    flags = "--eps 0.05,0.1 --limit 12 --shard-size 8 --effort quick --score entropy,odin --ood noise.npz"
    cli("uncertainty", *project[1:9], *flags.split(), "--validation", "held.npz", "--save-adversarial")
    return Store(Path("out/store"))


def test_the_attacks_on_uncertainty_verify_without_their_data_and_a_changed_table_or_witness_fails(scored, cli):
    for file in Path().glob("*.npz"):
        file.unlink()
    claims = rsbench.verify("out").claims
    assert {"ood:noise", "right-answers", "hidden-flips", "coverage"} <= set(claims["attack"])
    assert set(claims["score"]) == {"entropy", "odin", "probability"} and (claims["status"] == "holds").mean() > 0.9
    cli("verify", "--out", "out")

    honest = Path("out/ood.csv").read_bytes()
    pd.read_csv("out/ood.csv").assign(auroc=0.0).to_csv("out/ood.csv", index=False)
    assert "ood.csv disagrees" in cli("verify", "--out", "out", status=1)
    Path("out/ood.csv").write_bytes(honest)

    namespace = next(scored.root.glob("uncertainty/*/witnesses")).relative_to(scored.root).as_posix()
    key = next(key for key in scored.list_keys(namespace) if len(scored.get(namespace, key).tensors.get("cells", ())))
    card, saved = vars(scored.get(namespace, key)).values()
    unmoved = {"points": saved["clean"] / 255 if saved["clean"].max() > 1 else saved["clean"]}
    forgeries = {
        "False": [unmoved | {"places": saved["cells"][:, 0]}, {"points": 1 - saved["points"]}],
        "Missing": [{"cells": saved["cells"][:0], "places": saved["places"][:0]}],
    }
    for word, changes in forgeries.items():
        for change in changes:
            scored.put(namespace, key, card, saved | change)
            assert word in cli("verify", "--out", "out", status=1)


@pytest.mark.parametrize("limit", [12, 40])
def test_wrong_answers_that_a_later_stage_finds_enter_the_worst_case_and_verify(project, cli, limit):
    cli(*project[:9], "--attack", "noise", "--eps", "0,0.2", "--limit", 20, "--save-adversarial")
    before = pd.read_csv("out/samples.csv").query("attack == 'worst-case'")["broken_at"].count()
    cli("uncertainty", "--out", "out", "--limit", limit, "--effort", "quick", "--score", "entropy")
    worst = pd.read_csv("out/samples.csv").query("attack == 'worst-case'")
    assert len(worst) == 20 and (worst["broken_by"] == "uncertainty").sum() == worst["broken_at"].count() - before > 5
    assert "worst case includes breaks" in cli("attack", "--out", "out")
    assert pd.read_csv("out/samples.csv").query("attack == 'worst-case'").equals(worst)
    cli("verify", "--out", "out")


@pytest.mark.parametrize("checksums", [True, False], ids=["format 2", "format 1"])
def test_tables_that_leave_out_stored_breaks_fail(saved, cli, checksums):
    samples, accuracy = pd.read_csv("out/samples.csv"), pd.read_csv("out/accuracy.csv")
    samples.loc[samples["broken_at"] > 0, ["broken_at", "broken_by"]] = np.nan
    for column in ("correct", "accuracy"):
        accuracy[column] = accuracy[column].max()
    samples.to_csv("out/samples.csv", index=False)
    accuracy.to_csv("out/accuracy.csv", index=False)
    manifest = json.loads(Path("out/manifest.json").read_text())
    if not checksums:
        del manifest["stages"]["attack"]["checksums"]
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert not rsbench.verify("out").ok


def test_a_table_that_two_stages_write_is_the_later_ones(trained_run):
    settings = {"out": shutil.copytree(trained_run, "run"), "model": "cnn"}
    rsbench.attack(**settings, attack="fgsm", eps="0,0.2", limit=6, save_adversarial=True)
    assert rsbench.verify("run").ok
