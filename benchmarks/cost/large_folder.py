"""Time and peak memory of 'rsbench attack' on a folder of 10,000 JPEGs at 224 pixels, each run in a new process."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support import harness, networks

SIZES = (100, 1_000, 10_000)


def make_folder(folder, test):
    """Test images, enlarged to many sizes."""
    sizes = np.random.default_rng(0).integers(256, 400, (len(test), 2)).tolist()
    for place, (image, label) in enumerate(zip(test.images(), test.labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).resize(sizes[place]).save(folder / f"{label}/{place}.jpg")


def watched(command):
    """(seconds, seconds until it attacks, the peak of memory that is no mapped file, in MiB)."""
    started, peak, attacking = time.perf_counter(), 0, None
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int((status.partition("RssAnon:")[2] or "0").split()[0]))
            if attacking is None and b"Attacking" in Path(log.name).read_bytes():
                attacking = time.perf_counter() - started
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(Path(log.name).read_text())
    return round(time.perf_counter() - started, 1), round(attacking, 1), round(peak / 1024)


def attack_flags(flags, folder):
    model = ["--model", f"{networks.__file__}:cifar10_adversarial", "--input-size", "32"]
    model += ["--weights", str(flags.cache / "cifar10_adversarial.safetensors")]
    return [*model, "--data", str(folder), "--resize", "256", "--crop", "224", "--eps", "2/255", "--attack", "fgsm"]


if __name__ == "__main__":
    flags, rows = harness.parser(__doc__).parse_args(), []
    harness.load(flags, "cifar10_adversarial", 1)
    with tempfile.TemporaryDirectory() as place:
        make_folder(folder := Path(place, "photos"), harness.dataset(flags, "cifar10").test)
        for n in SIZES:
            own = ["--limit", str(n), "--out", f"{place}/{n}"]
            measured = watched([sys.executable, "-m", "rsbench", "attack", *attack_flags(flags, folder), *own])
            rows.append(dict(zip(("images", "seconds", "until_attack", "peak_mib"), (n, *measured), strict=True)))
    harness.report(flags, "large_folder", rows)
