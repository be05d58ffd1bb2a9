import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "name",
    ["tabular_mlp", "credit_pipeline", "gradient_boosting", "signal_model", "keras_file", "data_loader", "abstaining"],
)
def test_an_example_finds_a_working_model_that_attacks_break(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    results = runpy.run_path(str(EXAMPLES / f"{name}.py"))["results"]
    assert results.clean["accuracy"].item() > max(0.6, results.robust_accuracy + 0.1)


def test_the_gate_passes_and_fails():
    for limit, status in (("0.4", 0), ("0.95", 3)):
        done = subprocess.run([sys.executable, EXAMPLES / "ci_gate.py", limit], capture_output=True, text=True)
        assert done.returncode == status and "Robust accuracy" in done.stdout, done.stderr
