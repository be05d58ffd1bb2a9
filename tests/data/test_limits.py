"""Input past the limits of docs/reference/limits.md is refused within seconds."""

import io
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def blank_archive(images, claimed=None):
    """An .npz of blank megapixel images. It can claim another size than it holds."""
    labels = io.BytesIO()
    np.save(labels, np.arange(images) % 2)
    with zipfile.ZipFile("big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("y_test.npy", labels.getvalue())
        with archive.open("x_test.npy", "w") as stream:
            header = {"descr": "|u1", "fortran_order": False, "shape": (images, 1024, 1024)}
            np.lib.format.write_array_header_1_0(stream, header)
            stream.write(bytes(2**20))
        archive.getinfo("x_test.npy").file_size = claimed or archive.getinfo("x_test.npy").file_size
    return ["--data", "big.npz"]


def huge_picture():
    for label in "01":
        Path("pictures", label).mkdir(parents=True)
        Image.new("1", (9000, 9000)).save(f"pictures/{label}/a.png")
    return ["--data", "pictures"]


def thin_picture():
    for label in "01":
        Path("pictures", label).mkdir(parents=True)
        Image.new("L", (20_000, 1)).save(f"pictures/{label}/a.png")
    return ["--data", "pictures", "--resize", 256]


def wide_array():
    np.savez_compressed("wide.npz", x_test=np.zeros((2, 1, 5000), np.uint8), y_test=[0, 1])
    return ["--data", "wide.npz"]


def huge_checkpoint():
    with Path("net.pt").open("wb") as file:
        file.truncate(17 * 2**30)  # sparse
    return []


def settings_file(text):
    Path("big.toml").write_text(text)
    return ["--config", "big.toml"]


CASES = {
    "archive of 40 GiB": (lambda: blank_archive(40 * 1024, 40 * 2**30), "the limit is 16 GiB"),
    "archive of 8 GiB": (lambda: blank_archive(8 * 1024, 8 * 2**30), "over 200 times its size"),
    "array larger than its archive": (lambda: blank_archive(8 * 1024), "Cannot read"),
    "picture": (huge_picture, "4096"),
    "grid": (lambda: ["--eps", "0:1:0.000001"], "200"),
    "thin picture": (thin_picture, "more than 67108864"),
    "wide array": (wide_array, "4096"),
    "checkpoint": (huge_checkpoint, "16 GiB"),
    "seeds": (lambda: ["--seeds", ",".join(map(str, range(100_000)))], "at most 1000"),
    "many ranges": (lambda: ["--eps", ",".join(f"0:{k}/30000" for k in range(1, 9000))], "200"),
    "grid past counting": (lambda: ["--eps", "0:1:1/1000000000000000000000000"], "200"),
    "ablation": (lambda: settings_file("".join(f"{k} = {[*range(1, 999)]}\n" for k in ("steps", "draws"))), "1000"),
    "settings": (lambda: settings_file("#" * 2**21), "1 MiB"),
}


@pytest.mark.parametrize("case", CASES)
def test_oversized_input_is_refused_quickly_with_the_limit(case, project, cli):
    make, words = CASES[case]
    flags, started = make(), time.process_time()
    assert words in cli(*project, *flags, status=2).replace(",", "")
    assert time.process_time() - started < 10
