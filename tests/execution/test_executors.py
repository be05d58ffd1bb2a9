"""Work that is spread over processes or a Slurm, killed, or started twice."""

import multiprocessing
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import local_slurm
import pytest
import torch
from toys import tables

import rsbench
from rsbench.config.settings import checked_settings
from rsbench.execution.executors import JobResult, Slurm
from rsbench.runners import checkpoints

SLOW_IMPORTS = ("torch._dynamo", "matplotlib.figure", "sklearn.datasets", "sklearn.covariance", "scipy.stats")
STUDY = """
model = ["cnn", "rsnn"]
backbone = "mlp"
method = "confusion"
epochs = 4
learning-rate = 0.01
limit = 12
shard-size = 6
eps = "0,0.05,0.1,0.2"
attack = ["pgd", "transfer"]
effort = "quick"
queries = 5
score = "entropy"
uncertainty-eps = "0,0.1"
"""


@pytest.fixture(autouse=True)
def _study():
    Path("study.toml").write_text(STUDY)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def command(*arguments):
    return [sys.executable, "-m", "rsbench", *map(str, arguments), "--config", "study.toml"]


@pytest.mark.slow
def test_units_run_in_the_order_of_their_needs_and_a_failure_holds_up_only_its_own(cli, monkeypatch, tmp_path):
    batches, broken = [], {"train rsnn (seed 0)"}

    def run(_, works):
        batches.append([work.args[-1] for work in works])
        return [JobResult(error="no luck", log="x.log") if w.args[-1] in broken else JobResult(w()) for w in works]

    monkeypatch.setattr("rsbench.execution.executors.Local.run", run)
    flags = ["run", "--config", "study.toml", "--workers", 2, "--out", "spread"]
    assert "train rsnn (seed 0): no luck. Its log is x.log\n4 more needed them" in cli(*flags, status=1)
    assert sorted(batches[0]) == ["train cnn (seed 0)", "train surrogate (seed 0)"]
    assert "audit cnn (seed 0)" in batches[2] and not Path("spread/accuracy.csv").exists()
    broken.clear()
    batches.clear()
    cli(*flags)
    again = [unit for batch in batches for unit in batch if unit.startswith(("train", "attack", "budget"))]
    assert again == ["train rsnn (seed 0)", *(f"attack rsnn (seed 0), shard {k}" for k in (0, 1))]
    rsbench.run(config="study.toml", out="plain")
    assert tables(tmp_path / "spread") == tables(tmp_path / "plain")


@pytest.mark.slow
def test_local_workers_give_the_same_tables(cli, tmp_path):
    flags = ["attack", "--config", "study.toml", "--model", "cnn", "--attack", "pgd"]
    assert "worst-case" in cli(*flags, "--workers", 2, "--out", "spread")
    cli(*flags, "--out", "plain")
    assert tables(tmp_path / "spread") == tables(tmp_path / "plain")


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    pytest.importorskip("submitit")
    if not local_slurm.can_run():
        pytest.skip("needs root, and slurmctld, slurmd, slurm-client and munge")
    with local_slurm.running(tmp_path_factory.mktemp("slurm")) as config:
        monkeypatch.setenv("SLURM_CONF", str(config))
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_slurm_gives_the_same_tables_after_a_job_is_cancelled(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    out = "a_b%j $(touch ran) <script>"
    study = command("run", "--model", "rsnn", "--executor", "slurm", "--partition", "tests", "--time", 10, "--out", out)
    first, deadline = subprocess.Popen(study, stderr=subprocess.PIPE, text=True), time.monotonic() + 600
    # The first array of three holds the attacks. Its first job has a log from its start, seconds before its end.
    logs = []
    while not (logs and logs[0].exists()):
        thirds = tmp_path.glob(".cache/*/*/*_2_submitted.pkl")
        logs = [file.with_name(file.name.replace("2_submitted.pkl", "0_0_log.out")) for file in thirds]
        assert first.poll() is None and time.monotonic() < deadline, first.stderr.read()
        time.sleep(0.05)
    subprocess.run(["scancel", "--signal=KILL", logs[0].name.removesuffix("_0_log.out")], check=True)
    printed = first.communicate(timeout=600)[1]
    assert first.returncode == 1 and "attack rsnn (seed 0), shard 0" in printed and str(logs[0]) in printed, printed

    printed = subprocess.run(study, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout
    assert printed.startswith("Worst-case accuracy") and f"{out}/report.html" in printed
    rsbench.run(config="study.toml", model="rsnn", out="plain")
    assert tables(tmp_path / out) == tables(tmp_path / "plain")
    assert not [*tmp_path.rglob("ran")] and not any("touch" in file.read_text() for file in tmp_path.rglob("*.sh"))


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_a_job_that_slurm_warns_of_its_end_requeues_itself_and_finishes():
    study = command(
        "train", "--model", "cnn", "--epochs", 400, "--executor", "slurm", "--partition", "tests", "--out", "run"
    )
    process, deadline = subprocess.Popen(study, stderr=subprocess.PIPE, text=True), time.monotonic() + 600
    while not (logs := [log for log in Path().glob("run/logs/*_log.out") if "Training cnn" in log.read_text()]):
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.05)
    subprocess.run(["scancel", "--signal=USR2", logs[0].name.removesuffix("_0_log.out")], check=True)
    printed = process.communicate(timeout=600)[1]
    assert process.returncode == 0, printed
    assert logs[0].read_text().count("Training cnn (seed 0)") == 2
    rsbench.train(config="study.toml", model="cnn", epochs=400, out="plain")
    assert weights("run") == weights("plain")


def run_and_save_often(out):
    checkpoints.SAVE_EVERY_SECONDS = 0
    rsbench.run(config="study.toml", out=out)


def in_a_process(out):
    """Forked from a server that has only imported, since autograd may refuse a child of the tests' own process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in sys.modules if name.startswith(("rsbench.", *SLOW_IMPORTS))])
    process = context.Process(target=run_and_save_often, args=(out,))
    process.start()
    return process


def weights(out):
    return {file.name: file.read_bytes() for file in Path(out, "store/checkpoints").glob("*.safetensors")}


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_no_byte(tmp_path):
    rsbench.run(config="study.toml", out="whole")
    timed, started = in_a_process("timed"), time.monotonic()
    timed.join()
    seconds, moments, kills = time.monotonic() - started, random.Random(0), 0
    while kills < 20:
        process = in_a_process("broken")
        process.join(moments.uniform(0, seconds / 3))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kills += process.exitcode != 0
        if process.exitcode == 0 or kills == 20:
            rsbench.run(config="study.toml", out="broken")
            assert tables(tmp_path / "broken") == tables(tmp_path / "whole") and weights("broken") == weights("whole")
            shutil.rmtree("broken")


@pytest.mark.slow
def test_two_processes_on_one_folder_corrupt_nothing(tmp_path):
    rsbench.run(config="study.toml", out="alone")
    for process in [in_a_process("shared"), in_a_process("shared")]:
        process.join(300)
        assert process.exitcode == 0
    assert tables(tmp_path / "shared") == tables(tmp_path / "alone") and weights("shared") == weights("alone")


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so_and_does_not_hang():
    Path("script.py").write_text("import rsbench\nrsbench.train(config='study.toml', model='cnn', workers=2)")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 1 and '__name__ == "__main__"' in done.stderr


def test_what_slurms_programs_are_given(monkeypatch, tmp_path):
    """Stand-ins note their arguments and variables. No job ever runs."""
    pytest.importorskip("submitit")
    for name, answer in {"sbatch": "Submitted batch job 7", "squeue": "", "srun": "", "scancel": ""}.items():
        Path(name).write_text(f'#!/bin/sh\n(echo "$@"; env; cat "$1") >{name}.seen 2>&1\necho {answer}')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "5")
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    settings = checked_settings({"cpus": 4, "sbatch": {"requeue": False, "clusters": "far"}})
    assert "cancelled or killed" in Slurm(settings, Path("out")).run([int])[0].error
    submitted, asked = Path("sbatch.seen").read_text(), Path("squeue.seen").read_text()
    assert re.search(r"srun .*--cpus-per-task=4", submitted)
    assert not re.search("SLURM_MEM_PER_NODE|requeue|wckey", submitted)
    assert "--all" in asked and "--clusters=far" in asked and "SQUEUE_PARTITION" not in asked
