"""Killed runs, full disks, changed inputs and small memories."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Around, correct, tables

import rsbench
from rsbench.attacks.best import Best
from rsbench.storage.store import Store

SMALL = {"model": "rsnn,bnn", "epochs": 3, "train_limit": 100, "method": "confusion", "backbone": "fast-cifar"}
SMALL |= {"limit": 12, "shard_size": 6, "eps": "0,0.1", "attack": "pgd,noise", "steps": 2, "draws": 2}
SMALL |= {"effort": "quick", "uncertainty_limit": 2, "score": "entropy"}


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_with_the_same_tables_and_weights(tmp_path, monkeypatch):
    rsbench.run(out="whole", **SMALL)
    put, stored = Store.put, []

    def put_then_die(store, namespace, key, card, tensors):
        entry = put(store, namespace, key, card, tensors)
        is_part = namespace.startswith(("shards", "witnesses")) or card.get("attack") == "uncertainty"  # of the next
        if not is_part:
            stored.append((namespace, key))
            if len(stored) % (9 if namespace.startswith("uncertainty") else 4) == 2:
                raise KeyboardInterrupt
        return entry

    monkeypatch.setattr(Store, "put", put_then_die)
    monkeypatch.setattr("rsbench.runners.checkpoints.SAVE_EVERY_SECONDS", 0)
    kills, settings = 0, SMALL
    while True:
        try:
            rsbench.run(out="broken", **settings)
            break
        except KeyboardInterrupt:
            kills, settings = kills + 1, {}
    assert kills > 5
    assert [entry for entry in set(stored) if stored.count(entry) > 1] == []
    assert tables(tmp_path / "broken") == tables(tmp_path / "whole")
    for file in Path("whole/store/checkpoints").glob("*.safetensors"):
        assert file.read_bytes() == Path("broken/store/checkpoints", file.name).read_bytes()


@pytest.mark.parametrize("room", [0, 3, 12])
def test_a_full_disk_loses_nothing(project, cli, tmp_path, monkeypatch, room):
    cli(*project)
    before, left = tables(tmp_path / "out"), iter(range(room))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in cli(*project, "--attack", "pgd", status=1)
    assert tables(tmp_path / "out") == before
    assert not list(tmp_path.rglob("*.tmp"))
    cli(*project, "--attack", "pgd")
    cli(*project, "--attack", "pgd", "--out", "fresh")
    assert tables(tmp_path / "out") == tables(tmp_path / "fresh")


def test_finished_work_is_reused_and_damaged_work_is_redone(project, cli, tmp_path):
    assert "Attacking mine" in cli(*project)
    before = tables(tmp_path / "out")
    assert "Attacking mine" not in cli(*project)
    for file in tmp_path.glob("out/store/attacks/*/*/*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"\7")
    assert "does not match its card" in cli(*project)
    assert tables(tmp_path / "out") == before


@pytest.mark.parametrize("changed", ["weights", "data", "forward", "std"])
def test_no_stale_result_is_reused(project, cli, net, digits, tmp_path, changed):
    cli(*project)
    before = tables(tmp_path / "out")
    if changed == "weights":
        torch.save(net.state_dict() | {"4.bias": 3 * torch.randn(10)}, "net.pt")
    elif changed == "data":
        np.savez("data.npz", x_test=digits[0][:40].numpy() * 0.7, y_test=digits[1][:40].numpy())
    elif changed == "forward":
        Path("net.py").write_text(Path("net.py").read_text().replace("forward(x)", "forward(x**3)"))
    flags = [*project, *(["--std", 2] if changed == "std" else [])]
    cli(*flags)
    cli(*flags, "--out", "fresh")
    assert tables(tmp_path / "out") == tables(tmp_path / "fresh") != before


def test_an_edit_of_forward_in_a_notebook_is_noticed(net, digits, tmp_path):
    model = Around(net)
    first = rsbench.evaluate(model, *digits, "0.1", attack="fgsm", out=tmp_path)
    model.before = lambda x: x.round()
    assert correct(rsbench.evaluate(model, *digits, "0.1", attack="fgsm", out=tmp_path)) > correct(first)


def test_changed_steps_rerun_the_attack(project, cli):
    costs = []
    for steps in (2, 20):
        cli(*project, "--steps", steps)
        costs.append(pd.read_csv("out/cost.csv").set_index("attack").loc["margin", "backwards"])
    assert costs[1] > 5 * costs[0]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_the_batch_shrinks_when_memory_runs_out(net, digits, tmp_path, error):
    def small_memory(x):
        if len(x) > 20:
            raise error
        return x

    settings = {"attack": "pgd,adaptive", "effort": "quick", "batch_size": 64}
    results = rsbench.evaluate(Around(net, before=small_memory), *digits, "0.1", out=tmp_path, **settings)
    device = json.loads((tmp_path / "manifest.json").read_text())["device"]
    assert (device["batch_size"], device["batch_shrunk_from"]) == (16, [64, 32])
    assert correct(results) == correct(rsbench.evaluate(net, *digits, "0.1", **settings))


@pytest.fixture
def small_states(monkeypatch):
    """No table of best points has room for over 30 samples, or for 9 runs of each."""
    create = Best.__init__

    def limited(self, *tables):
        if len(tables[0]) > (30 if len(tables) > 1 else 270):
            raise torch.OutOfMemoryError("CUDA")
        create(self, *tables)

    return lambda: monkeypatch.setattr(Best, "__init__", limited)


def test_an_attack_whose_own_state_does_not_fit_goes_in_parts(net, digits, small_states, caplog):
    settings = {"attack": "fgsm,adaptive", "effort": "quick", "toward": "next", "save_adversarial": True}
    expected = rsbench.evaluate(net, *digits, "0.1,0.2", **settings, out="whole")
    small_states()
    results = rsbench.evaluate(net, *digits, "0.1,0.2", **settings, out="out")
    assert "starting adaptive again, on 25 samples at a time" in caplog.text and rsbench.verify("out", net).ok
    for attack in ("fgsm", "fgsm@toward-next"):
        assert correct(results, attack) == correct(expected, attack)
    assert correct(results) == pytest.approx(correct(expected), abs=1)


def test_so_does_an_attack_on_scores(net, digits, small_states):
    settings = {"score": "entropy", "effort": "quick", "save_adversarial": True, "ood": 1 - digits[0][:40]}
    expected = rsbench.uncertainty(net, *digits, "0.1", **settings, out="whole")
    small_states()
    results = rsbench.uncertainty(net, *digits, "0.1", **settings, out="out")
    assert rsbench.verify("out", net).ok
    assert [*results.ood["auroc"]] == pytest.approx([*expected.ood["auroc"]], abs=0.01)


def test_a_model_that_differs_only_on_dark_images_gets_no_stale_result(net, digits, tmp_path):
    model, settings = Around(net), {"attack": "fgsm", "out": tmp_path}
    first = rsbench.evaluate(model, *digits, "0", **settings)
    model.before = lambda x: torch.where(x.mean((1, 2, 3), keepdim=True) < 0.28, x.flip(2), x)
    expected = int((model(digits[0]).argmax(1) == digits[1]).sum())
    assert correct(rsbench.evaluate(model, *digits, "0", **settings)) == [expected] < correct(first)


def test_a_model_resumes_where_rounding_differs(net, digits, tmp_path):
    """As it does with other threads, or on another processor."""
    model, settings = Around(net), {"attack": "pgd", "out": tmp_path}
    rsbench.evaluate(model, *digits, "0.1", **settings)
    before = sorted(tmp_path.glob("store/attacks/**/*"))
    model.after = lambda z: z * (1 + 2**-22)
    rsbench.evaluate(model, *digits, "0.1", **settings)
    assert sorted(tmp_path.glob("store/attacks/**/*")) == before


@pytest.mark.parametrize("released", [False, True], ids=["format 2", "format 1"])
def test_a_damaged_card_changes_no_figure(project, cli, tmp_path, released):
    cli(*project)
    before = tables(tmp_path / "out")
    for file in tmp_path.glob("out/store/attacks/*/*/*.json"):
        card = json.loads(file.read_text()) | {"eps": ["1/200", "1/100"]}
        if released:
            del card["card_sha256"]
        file.write_text(json.dumps(card | {"format": 1} if released else card))
    assert "does not match its card" in cli(*project)
    assert tables(tmp_path / "out") == before


def test_a_cut_off_table_makes_no_report_and_one_saved_by_a_spreadsheet_does(project, cli):
    cli(*project)
    file = Path("out/accuracy.csv")
    lines = file.read_text().splitlines()
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    cli("report", "--out", "out")
    file.write_text("\n".join(lines[:-2]) + "\n")
    assert "accuracy.csv" in cli("report", "--out", "out", status=2)
