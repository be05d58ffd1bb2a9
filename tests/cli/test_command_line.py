import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy.stats import binomtest
from toys import COMPETITORS, tables

from rsbench.attacks.registry import ATTACKS
from rsbench.cli import main
from rsbench.config.axes import combinations_of
from rsbench.config.settings import Settings, checked_settings, read_settings_file

ROOT = Path(__file__).parents[2]
COLUMNS = {
    "accuracy": "dataset,model,seed,attack,norm,eps,n,correct,accuracy,ci_low,ci_high",
    "samples": "model,seed,attack,norm,index,label,prediction,broken_at",
    "cost": "model,seed,attack,forwards,backwards,seconds",
}


def test_the_api_leaves_slow_imports_to_the_stages_that_need_them():
    heavy = {"scipy.stats", "sklearn", "matplotlib", "torchvision"}
    script = f"import sys, rsbench.api; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_help_imports_nothing_heavy():
    script = "import sys, rsbench.cli.main; print({'torch', 'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_every_setting_has_a_flag_and_a_line_in_the_docs():
    commands = "run", "active", "predict", "certify"
    flags = {one.name for name in commands for one in main.main.commands[name].params} - {"files"}
    in_files = {"options", "models", "sbatch", "regress_model", "regress_splits", "regress_options"}
    in_files |= {"certify_eps", "certify_limit"}
    assert (
        flags - {"out", "config", "forget", "dry_run", "fail_under", "json", "verbose"}
        == set(Settings.model_fields) - in_files
    )
    manual = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
    assert [flag for flag in flags if f"`--{flag.replace('_', '-')}" not in manual] == []


def test_the_settings_files_that_are_shipped_are_valid():
    files = [*ROOT.glob("examples/*.toml"), *ROOT.glob("results/**/*.toml")]
    assert files
    assert all(
        checked_settings(cell.settings).grid() for file in files for cell in combinations_of(read_settings_file(file))
    )


@pytest.mark.slow
def test_the_main_job_on_all_seven_competitors(trained_run, tmp_path, cli):
    out = shutil.copytree(trained_run, tmp_path / "run")
    flags = ["--eps", "0,0.05,0.1,0.4", "--queries", 20, "--effort", "quick", "--limit", 12, "--save-adversarial"]
    printed = cli("run", "--out", out, *flags, "--uncertainty-eps", 0)
    assert "Training cnn" not in printed and pd.read_csv(out / "ood.csv")["model"].nunique() == 7
    for name, columns in COLUMNS.items():
        assert (out / f"{name}.csv").read_text().startswith(columns)
    accuracy = pd.read_csv(out / "accuracy.csv")
    table = accuracy.set_index(["model", "attack", "eps"])["correct"].unstack()
    on_images = sorted({*ATTACKS, "worst-case"} - {"greedy"})
    assert table.index.tolist() == [(m, a) for m in sorted(COMPETITORS) for a in on_images]
    assert table.xs("worst-case", level="attack").equals(table.groupby("model").min())
    assert (table.xs("adaptive", level="attack")[0.4] == 0).all()
    row = accuracy.iloc[1]
    interval = binomtest(row["correct"], row["n"]).proportion_ci(method="wilson")
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(tuple(interval))
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["format"], manifest["packages"]["torch"][:1], manifest["settings"]["limit"]) == (3, "2", 12)
    assert "none false" in cli("verify", "--out", out)
    verdicts = pd.read_csv(out / "verdicts.csv", index_col="model")
    for name, row in verdicts.iterrows():
        assert row["corrected_accuracy"] * 12 == pytest.approx(table.loc[(name, "worst-case"), row["eps"]])
    skipped = pd.read_csv(out / "checks.csv").query("check == '9-planted-example' and detail.str.contains('pass to')")
    assert skipped["model"].tolist() == ["bnn"]


@pytest.mark.draws
def test_the_comparison_averages_over_seeds(project, cli):
    cli(*project, "--attack", "noise", "--eps", "0.3", "--seeds", "0,1,2")
    each = pd.read_csv("out/accuracy.csv").query("attack == 'noise'")["accuracy"]
    row = pd.read_csv("out/comparison.csv").set_index("attack").loc["noise"]
    assert each.nunique() > 1
    assert (row["seeds"], row["mean_0.3"], row["std_0.3"]) == pytest.approx((3, each.mean(), each.std()))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--eps", "8"], "8/255"),
        (["--model", "rs-nn"], "Did you mean 'rsnn'"),
        (["--attack", "pdg"], "Unknown attack 'pdg'"),
        (["--attack", "pgd-published", "--norm", "l2"], "does not attack in L2"),
        (["--data", "missing.npz"], "Unknown data"),
        (["--limit", "0"], "--limit cannot be"),
        (["--backbone", "vgg"], "Unknown backbone"),
        (["--extractor", "timm:nothing"], "no model called"),
        (["--model", "absent.py:net"], "does not exist"),
        (["--weights", "net.pt"], "exactly one model of your own"),
        (["--config", "absent.toml"], "Cannot read the settings file"),
    ],
)
def test_bad_input_gets_status_2_and_one_message_before_any_work(cli, tmp_path, flags, cause):
    printed = cli("run", *flags, status=2)
    assert cause in printed
    assert len(printed.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_flags_override_the_file_and_the_folder_remembers_both(project, cli, tmp_path):
    (tmp_path / "s.toml").write_text("\ufefflimit = 7\r\nbatch-size = 3\r\nsteps = 2\r\n", encoding="utf-8")
    cli(*project, "--config", "s.toml", "--limit", 9)
    first = tables(tmp_path / "out")
    cli("attack", "--out", "out")
    settings = json.loads(Path("out/manifest.json").read_text())["settings"]
    assert (settings["limit"], settings["batch_size"], settings["steps"]) == (9, 3, 2)
    assert tables(tmp_path / "out") == first


def test_a_mistyped_setting_is_refused(cli, tmp_path):
    (tmp_path / "s.toml").write_text("[options.edl]\nactivaton = 'relu'")
    assert "Did you mean 'options.edl.activation'" in cli("train", "--config", "s.toml", status=2)


def test_checkpoints_load_as_people_save_them(project, cli, net, tmp_path):
    cli(*project)
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(net).state_dict()}, "nested.pt")
    safetensors.torch.save_file(net.state_dict(), "net.safetensors")
    for file in ("nested.pt", "net.safetensors"):
        cli(*project, "--weights", file, "--out", f"{file}.out")
        assert tables(tmp_path / f"{file}.out") == tables(tmp_path / "out")


def test_weights_that_do_not_load_whole_are_refused(project, cli, net, tmp_path):
    torch.save({name: value for name, value in net.state_dict().items() if name != "4.bias"}, "part.pt")
    torch.save(net, "whole.pt")
    (tmp_path / "page.pt").write_text("<!DOCTYPE html>")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "net.pt").read_bytes()[:900])
    causes = {"part.pt": "lacks 4.bias", "whole.pt": "could run code", "page.pt": "web page", "cut.pt": "cut-off"}
    for file, cause in causes.items():
        assert cause in cli(*project, "--weights", file, status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("spec", ["work/factory.py:mine", "models.small:mine"])
def test_a_factory_imports_its_own_models_package(project, cli, tmp_path, spec):
    home = tmp_path / "work" if spec.startswith("work") else tmp_path
    (home / "models").mkdir(parents=True)
    (home / "models" / "__init__.py").touch()
    shutil.copy("net.py", home / "models" / "small.py")
    (home / "factory.py").write_text("from models.small import mine")
    cli(*project[:1], "--model", spec, *project[3:])
    assert pd.read_csv("out/clean.csv").query("model == 'mine'")["accuracy"].item() > 0.9


def test_transfer_is_skipped_with_a_note_unless_a_surrogate_is_named(project, cli):
    assert "transfer was skipped" in cli(*project, "--attack", "transfer")
    cli(*project, "--attack", "transfer", "--surrogate", "net.py:mine")
    assert "transfer" in set(pd.read_csv("out/accuracy.csv")["attack"])


@pytest.mark.draws
@pytest.mark.parametrize(("name", "cell"), [("=1+1", "'=1+1"), ("a,b <script> $x_%$", "a,b <script> $x_%$")])
def test_names_stay_text(project, cli, name, cell):
    shutil.copy("data.npz", f"{name}.npz")
    cli(*project, "--data", f"{name}.npz")
    assert set(pd.read_csv("out/accuracy.csv")["dataset"]) == {cell}


def test_a_narrower_attack_says_what_leaves_the_tables_and_how_to_get_it_back(project, cli):
    cli(*project)
    printed = " ".join(cli(*project, "--eps", "0,0.1").split())
    assert "No longer in the tables: ε = 0.05" in printed and "--eps 0,1/20,1/10" in printed


def test_a_model_that_raises_is_left_out_of_a_run_and_the_others_are_not(project, cli):
    Path("models.py").write_text(
        "import torch, net\n"
        "def sound():\n"
        "    return net.mine()\n"
        "def fragile():\n"
        "    made = net.mine()\n"
        "    made.register_forward_pre_hook(lambda _, given: None if len(given[0]) <= 8 else 1 / 0)\n"
        "    return made\n"
    )
    flags = ["--data", "data.npz", "--out", "out", "--eps", "0", "--score", "entropy"]
    printed = " ".join(cli("run", "--model", "models.py:fragile,models.py:sound", *flags, status=1).split())
    assert "fragile is left out" in printed and "division by zero" in printed
    assert "sound" in Path("out/accuracy.csv").read_text() and "fragile" not in Path("out/accuracy.csv").read_text()
