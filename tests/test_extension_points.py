"""The page on the architecture adds one thing at each extension point. This does so to a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/extend/architecture.md").read_text(encoding="utf-8")
PROGRAM = """
import sys
from rsbench.cli.main import main
for command in sys.argv[1:]:
    assert not main(command.split(), standalone_mode=False)
"""


@pytest.mark.slow
def test_each_takes_one_new_file_and_one_entry_in_a_registry(project):
    shutil.copytree(ROOT / "rsbench", "copy/rsbench")
    files = re.findall(r"Save this as `(.+?)`:\n\n```python\n(.+?)```", PAGE, re.DOTALL)
    entries = re.findall(r"In `(\S+)`, add `([^`]+)` to `(\w+)`(?:, after\s+`([^`]+)`)?", PAGE)
    assert len(files) == len(entries) == 7
    for name, content in files:
        Path("copy", name).write_text(content, encoding="utf-8")
    for name, line, registry, imported in entries:
        text = (file := Path("copy", name)).read_text(encoding="utf-8")
        text, count = re.subn(rf"^{registry}\b.*[({{]$", rf"{imported}\n\g<0>\n    {line}", text, flags=re.MULTILINE)
        assert count == 1
        file.write_text(text, encoding="utf-8")

    shared = " ".join(project[1:9])
    np.save("linear.npy", np.random.RandomState(0).randn(10, 64))
    commands = [
        "uncertainty --model cnn+noisy --epochs 2 --backbone mlp --limit 8 --score centre --eps 0,0.1 --effort quick "
        "--out noisy",
        "attack --model linear.npy --data data.npz --eps 0.1 --attack fgsm --expect-clean 0.1 --out linear",
        f"attack {shared} --norm darken --eps 0,0.3 --attack margin,square,push,margin@clear,adaptive --queries 20 "
        "--effort quick --save-adversarial",
        "uncertainty --out out --limit 4 --score entropy",
        "confidence --out out --dry-run",
        "confidence --out out --quantile 0",
        "attack --out out",
        "verify --out out",  # last, since it exits
    ]
    environment = os.environ | {"PYTHONPATH": "copy"}
    done = subprocess.run([sys.executable, "-c", PROGRAM, *commands], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "none false" in done.stdout and "by darkening ε" in done.stdout and "In all about" in done.stdout
    correct = pd.read_csv("out/accuracy.csv").set_index(["eps", "attack"])["correct"]
    assert correct[0.3, "worst-case"] <= correct[0.3, "margin"] < correct[0.3, "margin@clear"] < correct[0, "margin"]
    assert correct[0.3, "push"] < correct[0, "push"]
    scores = pd.read_csv("noisy/ood.csv").query("model == 'cnn+noisy' and score == 'centre'")
    assert scores["auroc"].min() < scores["auroc"].max()
    assert pd.read_csv("linear/accuracy.csv")["correct"].iloc[-1] < 4
    assert 0.1 < pd.read_csv("out/confidence.csv")["probability"].item() < 0.9
