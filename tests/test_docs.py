"""The examples of the README and of docs/audit-your-model.md, as they stand there."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import QUICK
from PIL import Image

from rsbench.data.named import load_digits

pytestmark = pytest.mark.slow
README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
GUIDE = (Path(__file__).parents[1] / "docs" / "audit-your-model.md").read_text(encoding="utf-8")


def remember(run, **settings):
    """So that the examples spend less effort than a reader would."""
    Path("runs", run).mkdir(parents=True)
    settings |= {"effort": "quick", "queries": 10}
    Path("runs", run, "settings.json").write_text(json.dumps({"format": 1, "settings": settings}))


@pytest.mark.usefixtures("project")
def test_the_examples_of_the_readme_run(cli, net, digits, monkeypatch, capsys):
    data = load_digits()
    splits = {"cifar10": (data.test[:12], data.train), "svhn": (data.test[200:212], data.train)}
    monkeypatch.setattr(
        "rsbench.data.named._torchvision_split", lambda name, _, train: (splits[name][train], data.class_names)
    )
    remember("cifar10", **QUICK, uncertainty_eps="0")
    remember("test", score="entropy")
    Path("data.npz").rename("test.npz")
    Path("net.py").write_text(Path("net.py").read_text() + "build = mine\n")

    commands = re.findall(r"^rsbench (.+)", README, re.MULTILINE)
    assert len(commands) == 4
    for command in commands:
        cli(*shlex.split(command, comments=True))
    assert pd.read_csv("runs/cifar10/verdicts.csv")["model"].nunique() == 7
    assert all(Path("runs/test", name).exists() for name in ("accuracy.csv", "verdicts.csv", "ood.csv"))
    (program,) = re.findall(r"```python\n(.+?)```", README, re.DOTALL)
    exec(program, {"model": net, "x": digits[0], "y": digits[1]})
    assert capsys.readouterr().out == re.search(r"```text\n(.+?)```", README, re.DOTALL)[1]


def test_the_guide_works_from_top_to_bottom(cli, net, digits):
    labels = net(digits[0]).argmax(1)
    labels[:4] = (labels[:4] + 1) % 10  # the guide's 96%
    for place, (image, label) in enumerate(zip(digits[0], labels, strict=True)):
        Path(f"val/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"val/{label}/{place}.png")
    Path("other").mkdir()
    Image.effect_mandelbrot((30, 20), (-2, -1, 1, 1), 50).save("other/far.jpg")
    with torch.no_grad():  # as if it had been trained on standardised images
        net[0].bias += 0.1307 * net[0].weight.sum((1, 2, 3))
        net[0].weight *= 0.3081
    state = net.state_dict()
    torch.save({"state_dict": state, "epoch": 3}, "best.pt")
    for seed in range(3):
        shaken = state | {"4.weight": state["4.weight"] + 0.05 * torch.randn(10, 216)}
        torch.save({"model": shaken, "ema": state | {"4.bias": state["4.bias"] + seed}}, f"seed{seed}.pt")

    remember("mine")
    for name, content in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.+?)```", GUIDE, re.DOTALL):
        Path(name).write_text(content)
    commands = "".join(re.findall(r"```sh\n(.+?)```", GUIDE, re.DOTALL)).splitlines()
    printed = "".join(cli(*shlex.split(command)[1:]) for command in commands)

    assert len(commands) == 6 and "looks wrong" not in printed
    assert all(Path("runs/mine", name).exists() for name in ("accuracy.csv", "verdicts.csv", "ood.csv"))
    table = pd.read_csv("runs/table/comparison.csv")
    assert set(table["model"]) == {"last epoch", "averaged"} and set(table["spread"]) == {"checkpoints"}
