"""The time of everyday commands, each in a new process, from start to exit."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support import harness

DEMO = Path(__file__).parents[2] / "examples" / "demo.toml"


def commands(flags):
    """In order: the attacks use what the commands before them trained."""
    data = Path(flags.mnist).resolve() if Path(flags.mnist).exists() else flags.mnist
    mnist = "--out", "mnist", "--data", data, "--data-root", flags.data_root.resolve(), "--model", "bnn"
    return {
        "import torch": ("-c", "import torch"),
        "bare budget": ("-m", "rsbench", "budget"),
        "bare attack": ("-m", "rsbench", "attack", "--eps", "0:0.05"),
        "tiny attack": ("-m", "rsbench", "attack", "--model", "cnn", "--attack", "fgsm", "--limit", "10"),
        "train bnn": ("-m", "rsbench", "train", *mnist, "--train-limit", "20000", "--epochs", "2"),
        "attack bnn": ("-m", "rsbench", "attack", *mnist, "--eps", "0:0.3", "--limit", "100"),
        "demo": ("-m", "rsbench", "run", "--config", DEMO, "--out", "demo"),
    }


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    with tempfile.TemporaryDirectory() as place:
        for name, arguments in commands(flags).items():
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=place, check=True)
            rows.append({"command": name, "seconds": round(time.perf_counter() - started, 1)})
    harness.report(flags, "commands", rows)
