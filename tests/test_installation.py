"""rsbench as others install it: into a clean environment with all its dependencies, outside the checkout."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from rsbench.cli.main import main

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SMALL = "--backbone mlp --epochs 5 --limit 8 --eps 0,0.1 --effort quick --queries 5 --steps 2 --save-adversarial"
OTHER_COMMANDS = {
    "list": "",
    "budget": "--backbone strided-cnn --epochs 5 --method confusion --model cnn --out one",
    "train": "--out one",
    "attack": "--eps 0,0.05 --limit 8 --attack pgd,square --queries 5 --effort quick --save-adversarial --out one",
    "audit": "--out one",
    "uncertainty": "--out one",
    "certify": "--timeout 1 --out one",
    "predict": "blank.png --out one",
    "export": "--out one",
    "report": "one",
    "regress": "--splits 1 --epochs 2 --eps 0,0.1 --out two",
    "active": "--backbone mlp --budget 30 --epochs 2 --strategy margin --limit 20 --out three",
}
WITH_MILP = """
import torch, rsbench
from rsbench.certification.branch import Search
Search.branch = Search.tune = Search.tighten = lambda *_: None
torch.manual_seed(0)
net, x = torch.nn.Sequential(torch.nn.Linear(5, 20), torch.nn.ReLU(), torch.nn.Linear(20, 3)), torch.rand(60, 5)
print(set(rsbench.certify(net, x, net(x).argmax(1), "0:0.5").samples["by"]))
"""


def call(*command):
    """uv is told of the certificates and the local wheels that pip is told of."""
    told = {"SSL_CERT_FILE": os.getenv("PIP_CERT"), "UV_FIND_LINKS": os.getenv("PIP_FIND_LINKS")}
    environment = os.environ | {name: value for name, value in told.items() if value}
    environment.pop("PYTHONPATH", None)
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


def uv(*arguments):
    return call(sys.executable, "-m", "uv", "--quiet", *arguments)


def install(*arguments):
    uv("pip", "install", "--python", "new/bin/python", *arguments)


@pytest.fixture(autouse=True)
def _source_and_environment():
    shutil.copytree(ROOT / "rsbench", "source/rsbench", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    uv("venv", "--python", sys.executable, "new")
    yield
    shutil.rmtree("new")  # gigabytes


def check_the_main_job(*flags):
    shutil.rmtree("source")
    assert call("new/bin/python", "-c", "import rsbench; print(rsbench.__file__)").startswith(str(Path.cwd() / "new"))
    assert "worst-case" in call("new/bin/rsbench", "run", *SMALL.split(), *flags, "--out", "out").lower()
    assert any("Verdicts" in file.read_text(encoding="utf-8") for file in Path("out").rglob("report.html"))


def test_a_wheel_runs_every_command_on_the_lowest_versions_that_are_allowed():
    uv("build", "--wheel", "--out-dir", "dist", "source")
    extras = [f"--extra={name}" for name in ("timm", "slurm", "hf")]
    uv("pip", "compile", "source/pyproject.toml", *extras, "--resolution", "lowest-direct", "--output-file", "low.txt")
    install("--requirement", "low.txt", *Path("dist").glob("*.whl"))
    assert "numpy==1.26.0" in Path("low.txt").read_text()
    Path("grid.toml").write_text("sets = [3, 5]")
    attacks = "fgsm,pgd,adaptive,art:FGSM"
    check_the_main_job("--model", "cnn,rsnn", "--method", "umap", "--config", "grid.toml", "--attack", attacks)
    cells = [*Path("out/cells").iterdir()]
    assert len(cells) == 2 and "Verified" in call("new/bin/rsbench", "verify", "--out", cells[0])
    Image.new("L", (8, 8)).save("blank.png")
    for command, arguments in OTHER_COMMANDS.items():
        call("new/bin/rsbench", command, *arguments.split())
    assert {"run", "verify", *OTHER_COMMANDS} == set(main.commands)
    assert "milp" in call("new/bin/python", "-c", WITH_MILP)


def test_a_git_url_installs_and_runs_every_stage():
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        call(*git, *step)
    install(f"git+{Path('source').absolute().as_uri()}", f"torch=={version('torch').partition('+')[0]}")
    check_the_main_job("--model", "rsnn", "--method", "confusion")
    assert len(pd.read_csv("out/verdicts.csv")) == 1 and "Verified" in call("new/bin/rsbench", "verify", "--out", "out")
