"""A run folder of format 1, as the release ef4a976 wrote it.

The archive holds a user's model, the settings file, and what ``rsbench run --config run.toml --out run`` made of
them, less its figures and report. Never make it again with later code.
"""

import json
import re
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from toys import Around

import rsbench
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec


@pytest.fixture
def run():
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(filter="data")
    return Path("run")


def stored(run):
    return {file: file.read_bytes() for file in run.glob("store/**/*") if file.suffix in (".json", ".safetensors")}


def test_it_opens_and_verifies(run, digits):
    verification = rsbench.verify(run, "net.py:exact", "net.pt", "cpu")
    assert verification.ok and len(verification.claims) == 358
    assert len(rsbench.load_focal_sets(run / "focal_sets.json")) == 14
    clean = pd.read_csv(run / "samples.csv").query("attack == 'worst-case'").sort_values("index")
    for name in ("cnn", "rsnn", "bnn", "temperature"):
        answers = rsbench.load_model(run, name).predict(digits[0][:6], draws=2).classes
        assert sorted(answers.tolist()) == sorted(clean[clean["model"] == name]["prediction"])


def test_a_repeated_command_recomputes_only_what_was_corrected_and_gives_the_same_tables(run):
    """Those are the repairs of a user's model, and the audit's checks where its verdict is now at another ε."""
    before = stored(run)
    names = ("accuracy", "samples", "comparison", "flags", "ood", "audit/accuracy", "uncertainty/cost")
    tables = {name: pd.read_csv(run / f"{name}.csv") for name in names}
    rsbench.run(config="run.toml", out=run)
    after = stored(run)
    assert {file: after.get(file) for file in before} == before
    new = after.keys() - before.keys()
    assert {file.parts[2] for file in new} <= {"shards", "models", "attacks", "witnesses"}
    for card in (json.loads(after[file]) for file in new if file.parts[2] == "attacks" and file.suffix == ".json"):
        assert card["version"] == "1.2" or (card["attack"] in ("pgd", "pgd-own") and len(card["eps"]) < 3)
    for name, table in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(run / f"{name}.csv")[table.columns], table, obj=name)
    assert rsbench.verify(run).ok


def test_the_attacks_on_its_competitors_are_all_reused_and_a_refresh_keeps_every_row(run):
    before, table = stored(run), pd.read_csv(run / "accuracy.csv")
    rsbench.uncertainty(config="run.toml", out=run)
    pd.testing.assert_frame_equal(pd.read_csv(run / "accuracy.csv"), table)
    Path("ours.toml").write_text(re.sub(r', "net.py:exact"|weights = .*', "", Path("run.toml").read_text()))
    rsbench.attack(config="ours.toml", out=run, forget=True)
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
