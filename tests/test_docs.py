"""Every Python and shell example of the docs, as it stands there. Only a run's size is changed, through the settings
that a run folder remembers, and the digits stand in for the data sets that would be downloaded.
"""

import json
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import QUICK
from PIL import Image
from sklearn.datasets import load_wine
from torch import nn

import rsbench
from rsbench.cli.main import main
from rsbench.data.named import load_digits

pytestmark = [pytest.mark.slow, pytest.mark.draws]
ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*/*.md"))}
BLOCK = re.compile(r"(?:`([\w.]+)`[^`\n]*:\n\n)?```(python|sh|toml)\n(.+?)```", re.DOTALL)
SMALL = {"effort": "quick", "queries": 10, "steps": 3, "uncertainty_eps": "0"}
TRAINED = QUICK | {"limit": 12}


def remember(run, **settings):
    Path("runs", run).mkdir(parents=True)
    Path("runs", run, "settings.json").write_text(json.dumps({"format": 1, "settings": SMALL | settings}))


@pytest.fixture
def follow(cli, project, net, digits, monkeypatch):
    """Gives what the page's commands printed."""
    data, (x, y) = load_digits(), digits
    splits = {"cifar10": (data.test[:12], data.train), "svhn": (data.test[200:212], data.train)}
    monkeypatch.setattr(
        "rsbench.data.named._torchvision_split", lambda name, _, train: (splits[name][train], data.class_names)
    )
    Path("test.npz").write_bytes(Path("data.npz").read_bytes())
    Path("net.py").write_text(Path("net.py").read_text() + "build = mine\n")
    for name in ("photos/far.jpg", "other/far.jpg", "photo.jpg", "sketch.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.effect_mandelbrot((30, 20), (-2, -1, 1, 1), 50).save(name)
    names = {"rsbench": rsbench, "torch": torch, "model": net, "x": x, "y": y, "images": 1 - x[:20]}
    names |= {"x_val": data.train[:50].images(), "y_val": data.train[:50].labels}
    names["backbone"] = nn.Sequential(nn.Flatten(), nn.Linear(64, 512))

    def command(words):
        if words[:2] == ["pip", "install"]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert words[2].strip(".[]") in ("", *extras)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif words[0] == "python":
            source = (ROOT / f"{words[2].replace('.', '/')}.py").read_text() + (
                ROOT / "benchmarks/support/harness.py"
            ).read_text()
            assert all(f'"{word}"' in source for word in words if word.startswith("--"))
        elif {"slurm", "--text"} & set(words):  # a cluster, and a pretrained encoder
            assert main.commands[words[1]].make_context(words[1], words[2:]).params
        elif words != ["source", ".venv/bin/activate"]:
            assert words[0] == "rsbench"
            return cli(*words[1:], status=(0, 3) if {"--strict", "--fail-under"} & set(words) else 0)
        return ""

    def follow(page):
        printed = ""
        for file, language, text in BLOCK.findall(PAGES[page]):
            if file.endswith((".py", ".toml")):
                Path(file).write_text(text)
            if language == "toml":
                assert tomllib.loads(text)
            elif language == "sh":
                printed += "".join(command(shlex.split(line, comments=True)) for line in text.splitlines())
            elif '"autoattack"' in text:  # which takes minutes, and has a test of its own
                compile(text, page, "exec")
            else:
                exec(text, names)
        return printed + str(names.get("results", ""))

    return follow


def test_the_readme(follow, capsys):
    follow("README.md")
    assert capsys.readouterr().out == re.search(r"```text\n(.+?)```", PAGES["README.md"], re.DOTALL)[1]


def test_the_demo_that_the_readme_starts(cli):
    flags = "--epochs 2 --limit 8 --effort quick --queries 5 --steps 2 --train-limit 300 --uncertainty-eps 0"
    (line,) = re.findall(r"rsbench (run .+)", (ROOT / "Makefile").read_text())
    printed = cli(*line.replace("examples", str(ROOT / "examples")).split(), *flags.split()).splitlines()
    assert len(printed) <= 40 and "runs/demo/report.html" in printed[-1]


def test_the_generated_pages_are_current():
    for page, make in runpy.run_path(str(ROOT / "docs/reference.py"))["PAGES"].items():
        assert make() == PAGES[page], "Run 'make reference'."


def test_the_tutorial(capsys):
    cells = json.loads((ROOT / "examples/tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    lines = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(re.sub(r"(?m)^%.*", "", "\n".join(lines)).replace("rsbench.audit(", "audit = rsbench.audit("), names := {})
    assert Path("robustness.pdf").stat().st_size and "MLP" in capsys.readouterr().out
    assert names["audit"].verdicts["verdict"].tolist() == ["masked"]


def test_the_guide(follow, net, digits):
    labels = net(digits[0]).argmax(1)
    labels[:4] = (labels[:4] + 1) % 10  # the guide's 96%
    for place, (image, label) in enumerate(zip(digits[0], labels, strict=True)):
        Path(f"val/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"val/{label}/{place}.png")
    with torch.no_grad():  # as if it had been trained on standardised images
        net[0].bias += 0.1307 * net[0].weight.sum((1, 2, 3))
        net[0].weight *= 0.3081
    state = net.state_dict()
    torch.save({"state_dict": state, "epoch": 3}, "best.pt")
    for seed in range(3):
        shaken = state | {"4.weight": state["4.weight"] + 0.05 * torch.randn(10, 216)}
        torch.save({"model": shaken, "ema": state | {"4.bias": state["4.bias"] + seed}}, f"seed{seed}.pt")

    remember("mine")
    assert "looks wrong" not in follow("audit-your-model.md")
    assert all(Path("runs/mine", name).exists() for name in ("accuracy.csv", "verdicts.csv", "ood.csv"))
    table = pd.read_csv("runs/table/comparison.csv")
    assert set(table["model"]) == {"last epoch", "averaged"} and set(table["spread"]) == {"checkpoints"}


OTHERS = {  # the runs that a page takes to be there, and something that following it prints or writes
    "abstention.md": ([], "worst-case"),
    "from-autoattack.md": ([], "worst-case"),
    "other-inputs.md": ([], "worst-case"),
    "active-learning.md": ([], "runs/b/pseudo_labels.csv"),
    "attacks.md": ([], "worst-case"),
    "own-attack.md": ([], "two_steps"),
    "own-score.md": ([], "FromCentre"),
    "errors.md": ([], "Reading"),
    "gates.md": ([], "robust_accuracy"),
    "install.md": ([], "--norm"),
    "load-a-model.md": ([], "Reading"),
    "load-data.md": ([], "20 test samples"),
    "results.md": ([], "runs/a/report.html"),
    "segmentation.md": ([], "not referred for review"),
    "text.md": ([], "by words ε"),
    "audit.md": (["mnist"], "runs/mnist/verdicts.csv"),
    "certification.md": ([], "cnn+smoothing"),
    "own-competitor.md": ([], "runs/smoothing/report.html"),
    "python.md": (["cifar10"], "runs/a/clean.csv"),
    "regression.md": ([], "runs/concrete/regression.csv"),
    "report.md": (["a", "b"], "paper/report.html"),
    "reviewers.md": ([], "worst-case"),
    "run-folder.md": (["mine"], "Verified"),
    "tables.md": ([], "runs/wine/report.html"),
    "training.md": ([], "rsnn+trades"),
    "threats.md": ([], "runs/mine/targeted.csv"),
    "uncertainty.md": (["cifar10"], "sketch.png"),
}


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"README.md", "audit-your-model.md"}))
def test_a_page(page, follow):
    if not BLOCK.search(PAGES[page]):
        pytest.skip("no examples")
    if page not in OTHERS:  # its examples need a cluster, large data or a copy of the package, and are only parsed
        follow(page)
        return
    earlier, result = OTHERS[page]
    for run in ("digits", "cifar10", "mnist", "mine", "a", "b", "smoothing", "wine"):
        few = {"model": ["cnn", "rsnn"]} if run in earlier or page in ("attacks.md", "own-attack.md") else {}
        remember(run, **TRAINED, **few)
    for run in ("test", "data"):
        remember(run)
    for run in ("diabetes", "concrete"):
        remember(run, epochs=2, eps="0.1")
    for run in earlier:
        rsbench.attack(out=f"runs/{run}", data="cifar10" if run == "cifar10" else "digits", eps="0,0.1", attack="pgd")
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "class"})
    wine.assign(id=np.arange(len(wine))).to_csv("wine.csv", index=False)
    wine.rename(columns={"alcohol": "strength"}).to_csv("concrete.csv", index=False)
    shutil.copytree("photos", "unlabelled")
    shutil.copy("sketch.png", "unlabelled")
    for name in ("study.toml", "news.csv", "tweets.csv"):
        Path(name).touch()
    printed = follow(page)
    assert result in printed or Path(result).exists()
