"""Run folders of format 1 and 2, as the releases ef4a976 and 2b466d5 wrote them. Never make them again.

Each archive holds a user's models, settings files, and what ``rsbench run --config run.toml --out run`` made of them,
less its figures and report. That of format 2 also has a user's competitor, the folder ``certified`` of ``attack
--attack pgd`` and ``certify``, and the folder ``table`` of ``attack`` on a CSV file.
"""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from toys import Around

import rsbench
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec

CORRECTED = ("adaptive", "square", "pgd-repaired")


def unpack(number):
    with tarfile.open(Path(__file__).with_name(f"format{number}.tar.xz")) as archive:
        archive.extractall(filter="data")
    return Path("run")


@pytest.fixture(params=[1, 2])
def run(request):
    return unpack(request.param)


def stored(run):
    """Without the attacks on uncertainty, which are made again for their examples if format 1 lacks those."""
    files = (file for file in run.glob("store/**/*") if file.suffix in (".json", ".safetensors"))
    return {
        file: file.read_bytes()
        for file in files
        if "uncertainty" not in f"{file}{file.with_suffix('.json').read_text()}"
    }


def test_it_opens_and_verifies(run, digits):
    verification = rsbench.verify(run, "net.py:exact", "net.pt", "cpu", competitor="mine.py")
    assert verification.ok and len(verification.claims) > 350
    assert len(rsbench.load_focal_sets(run / "focal_sets.json")) == 14
    clean = pd.read_csv(run / "samples.csv").query("attack == 'worst-case'").sort_values("index")
    for name in set(clean["model"]) - {"exact", "mine"}:
        answers = rsbench.load_model(run, name).predict(digits[0][:6], draws=2).classes
        assert sorted(answers.tolist()) == sorted(clean[clean["model"] == name]["prediction"])


def test_a_table_of_format_2_verifies_exports_and_is_not_attacked_again():
    unpack(2)
    assert rsbench.verify("table", "net.py:rows").ok
    (file,), rows = rsbench.export("table"), pd.read_csv("rows.csv")
    assert (np.load(file)["x_clean"] == rows[["a", "b"]].to_numpy()).all()
    before, table = stored(Path("table")), pd.read_csv("table/accuracy.csv")
    rsbench.attack(config="table.toml", out="table")
    assert {card["attack"] for card in new_results(before, stored(Path("table")))} == {"square"}
    pd.testing.assert_frame_equal(pd.read_csv("table/accuracy.csv"), table)
    assert json.loads(Path("table/settings.json").read_text())["settings"]["real"] == ["*"]


def test_the_proofs_of_format_2_are_made_again_and_agree():
    unpack(2)
    assert rsbench.verify("certified", "net.py:plain", "plain.pt").ok
    table, before = pd.read_csv("certified/certified.csv"), stored(Path("certified"))
    rsbench.certify(config="certified.toml", out="certified")
    assert table["certified"].iloc[1] > 0 and pd.read_csv("certified/certified.csv").equals(table)
    assert "proofs" in {file.parts[2] for file in stored(Path("certified")).keys() - before.keys()}


def new_results(before, after):
    new = after.keys() - before.keys()
    return [json.loads(after[file]) for file in new if file.parts[2] == "attacks" and file.suffix == ".json"]


def test_a_repeated_command_recomputes_only_what_was_corrected_and_gives_the_same_tables(run):
    """Those are some attacks, and the audit's checks where its verdict is now at another ε."""
    before = stored(run)
    names = ("accuracy", "samples", "comparison", "flags", "ood", "audit/accuracy")
    tables = {name: pd.read_csv(run / f"{name}.csv") for name in names}
    rsbench.run(config="run.toml", out=run)
    after = stored(run)
    assert {file: after.get(file) for file in before} == before
    new = after.keys() - before.keys()
    assert {file.parts[2] for file in new} <= {"shards", "models", "attacks", "witnesses"}
    for card in new_results(before, after):
        assert card["attack"].startswith(CORRECTED) or (card["attack"] in ("pgd", "pgd-own") and len(card["eps"]) < 3)
    for name, table in tables.items():
        same = ~table["attack"].str.startswith(CORRECTED) if name == "audit/accuracy" else slice(None)
        found = pd.read_csv(run / f"{name}.csv")[table.columns]
        if name == "flags":  # in which round a sample breaks is a matter of the schedule
            found = found[found["flag"] != "broken_late"].reset_index(drop=True)
        pd.testing.assert_frame_equal(found[same], table[same], obj=name)
    assert rsbench.verify(run).ok


def test_a_refresh_keeps_every_row_and_a_new_command_shows_no_earlier_version(run):
    before, table = stored(run), pd.read_csv(run / "accuracy.csv")
    rsbench.uncertainty(config="run.toml", out=run)
    pd.testing.assert_frame_equal(pd.read_csv(run / "accuracy.csv"), table)
    Path("ours.toml").write_text(re.sub(r', "net.py:exact"|weights = .*', "", Path("run.toml").read_text()))
    found = rsbench.attack(config="ours.toml", out=run, forget=True, attack="pgd")
    assert "margin" in set(found.accuracy["attack"]) and not set(found.accuracy["attack"]) & {*CORRECTED}
    assert {file.parts[2] for file in stored(run).keys() - before.keys()} <= {"shards", "models"}  # records, no work


@pytest.mark.parametrize(
    ("width", "settings", "words"),
    [
        (3, {}, "probabilities"),
        (3, {"output": "logits"}, "logits"),
        (3, {"output": "alpha"}, "values of alpha"),
        (3, {"output": "pre-evidence:relu"}, "values whose relu is the evidence"),
        (1, {"threshold": 0.25}, "classes from one probability, class 1 above probability 0.25"),
        (3, {"output": "mass", "focal_sets": ((0,), (1,), (0, 1))}, "classes from the mass of 3 sets"),
    ],
)
def test_the_words_that_enter_the_key_of_a_users_model_stay(width, settings, words):
    module = Around(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), after=lambda z: z.softmax(1)[:, :width])
    found = examine(module, ModelSpec(mean=(0.5,), input_size=(2,), **settings), torch.rand(4, 1, 2, 2), 2).found
    assert found == {
        **{"outputs": words, "classes": 3 if width == 3 and "focal_sets" not in settings else 2, **settings},
        **{"mean": (0.5,), "std": None, "input_size": (2,), "output_key": None},
        **{"random": False, "repeatable": True, "depends_on_batch": False, "differentiable": True},
    }
