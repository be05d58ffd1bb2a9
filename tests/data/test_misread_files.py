"""Files that could be read wrongly. Each gives the clean result, or a message that names the cause."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import rsbench
from rsbench import InputError
from rsbench.data.dataset import View
from rsbench.data.load import load_dataset
from rsbench.data.pictures import PixelFormat

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def save(*names, image=None, **options):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.fromarray(PIXELS)).save(Path("d", name), **options)


def read(**pixels):
    return load_dataset("d", for_training=False, view=View(pixels=PixelFormat(**pixels)))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["train/a/1.png", "train/b/1.png", "test/a/1.png", "test/c/1.png"], "test/c is no class of train/"),
        (["train/a/1.png", "train/b/1.png", "test/images/1.png"], "test/images is no class"),
        (["train/a/1.png", "train/b/1.png", "val/1.png"], "training images are no test set"),
        (["fit/a/1.png", "fit/b/1.png", "eval/a/1.png", "eval/b/1.png"], "If they are splits"),
        (["a/1.png", "a/2.png"], "the only class folder"),
        (["a/1.png", "b/1.png", "b/2.jp2"], "no pictures of the type"),
    ],
)
def test_a_doubtful_layout_is_refused(files, words):
    save(*files)
    with pytest.raises(InputError, match=words):
        read()


def test_an_empty_class_folder_is_refused_unless_the_classes_are_listed():
    save("a/1.png", "c/1.png")
    Path("d/b").mkdir()
    with pytest.raises(InputError, match=r"no images: b.*--classes"):
        read()
    Path("classes.txt").write_text("a\nb\nc")
    assert load_dataset("d", for_training=False, view=View(classes="classes.txt")).test.labels.tolist() == [0, 2]


def test_what_is_not_read_is_named():
    save("val/a/1.png", "val/b/1.png", "holdout/a/1.png", "val/stray.png")
    assert "Not read: holdout" in read().note and "such as 'stray.png'" in read().note


def test_parquet_files_get_advice():
    Path("d/data").mkdir(parents=True)
    Path("d/data/test-0.parquet").touch()
    with pytest.raises(InputError, match="no folder of parquet"):
        load_dataset("d")
    with pytest.raises(InputError, match=r"Cannot read .* as a Parquet file"):
        load_dataset("d/data/test-0.parquet")


def test_one_class_under_two_spellings_is_refused():
    save("train/cat/1.png", "train/dog/1.png", "test/Cat/1.png", "test/dog/1.png")
    with pytest.raises(InputError, match="'Cat' and as 'cat'"):
        read()


def test_a_tools_folder_is_no_class_and_a_linked_folder_is_read():
    save("a/1.png", "b/1.png", "../elsewhere/2.png")
    Path("d/__pycache__").mkdir()
    Path("d/a/more").symlink_to(Path("elsewhere").absolute())
    data = read()
    assert (data.class_names, len(data.test), data.note) == (("a", "b"), 3, "")
    Path("d/b/loop").symlink_to(Path("d").absolute())
    with pytest.raises(InputError, match="links back"):
        read()


def test_a_name_that_is_not_utf8_is_refused():
    save("a/1.png", os.fsdecode(b"b/caf\xe9.png"))
    with pytest.raises(InputError, match="not UTF-8"):
        read()


def test_transparency_needs_a_background_only_where_there_is_some():
    save("a/1.png", "b/1.png", image=Image.new("RGBA", (4, 4), (0, 0, 0, 255)))
    assert not read().test.images().any()
    save("a/1.png", "b/1.png", image=Image.new("RGBA", (4, 4), (0, 0, 0, 55)))
    with pytest.raises(InputError, match=r"partly transparent.*--background"):
        read().test.images()
    assert (read(background="white").test.images() == 200).all() and not read(background="ignore").test.images().any()


@pytest.mark.parametrize("suffix", ["png", "pgm"])
def test_16_bits_are_scaled_and_12_bits_in_16_need_their_depth(suffix):
    save(f"a/1.{suffix}", f"b/1.{suffix}", image=Image.fromarray(PIXELS.astype(np.uint16) * 257))
    assert np.array_equal(read().test.images()[0, 0], PIXELS)
    with pytest.raises(InputError, match="more than 12 bits"):
        read(bit_depth=12).test.images()
    save(f"a/1.{suffix}", f"b/1.{suffix}", image=Image.fromarray((PIXELS * (4095 / 255)).round().astype(np.uint16)))
    with pytest.raises(InputError, match=r"reach only 3694 of 65535.*--bit-depth 12"):
        read()
    assert np.array_equal(read(bit_depth=12).test.images()[0, 0], PIXELS)


def test_colours_of_12_bits_in_16_and_pixels_of_0_and_1_are_refused():
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.tobytes() for row in (16 * PIXELS.astype(int)).repeat(3, 1).astype(">u2"))
    parts = b"IHDR" + struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    save("a/1.png", "b/1.png", image=Image.fromarray(PIXELS % 20 // 10))
    with pytest.raises(InputError, match="reach only 1 of 255"):
        read()
    for file in Path("d").glob("*/1.png"):
        file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    with pytest.raises(InputError, match="16"):
        read()


def test_predict_reads_its_files_as_carefully(project):
    save("clear.png", image=Image.new("RGBA", (8, 8)))
    save("dark.png", image=Image.fromarray(np.full((8, 8), 4000, np.uint16)))
    for file, setting in (("clear", "background"), ("dark", "bit_depth")):
        with pytest.raises(InputError, match=setting):
            rsbench.predict(f"d/{file}.png", model="net.py:mine", weights="net.pt", data="data.npz")


def test_an_orientation_in_a_pngs_text_is_obeyed():
    (exif := Image.Exif())[0x0112] = 6
    (text := PngImagePlugin.PngInfo()).add_text("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}")
    save("a/1.png", "b/1.png", pnginfo=text)
    assert np.array_equal(read().test.images()[0, 0], np.rot90(PIXELS, -1))


def test_an_orientation_in_a_tiffs_tags_or_in_xmp_is_obeyed():
    save("a/1.tif", "b/1.tif", tiffinfo={0x0112: 6})
    assert np.array_equal(read().test.images()[0, 0], np.rot90(PIXELS, -1))
    for file in Path("d").rglob("*.tif"):
        file.unlink()
    save("a/1.jpg", "b/1.jpg", xmp=b'<rdf:Description tiff:Orientation="6"/>', quality=100)
    np.testing.assert_allclose(read().test.images()[0, 0].int(), np.rot90(PIXELS, -1), atol=3)


def test_labels_from_one_and_pixels_up_to_one_are_refused():
    x, y = torch.rand(6, 1, 4, 4), np.arange(6) % 3
    np.savez("d.npz", x_train=x, y_train=y + 1, x_test=x, y_test=y + 1)
    with pytest.raises(InputError, match="has the label 0"):
        load_dataset("d.npz").for_training()
    np.savez("d.npz", x_test=x.round().byte(), y_test=y)
    with pytest.raises(InputError, match="nearly black"):
        load_dataset("d.npz")


def test_a_test_set_that_shrinks_for_a_competitor_is_named(project):
    for label in range(10):
        save(*(f"{label}/{k}.png" for k in range(10)), image=Image.new("L", (8, 8), 20 * label))
    settings = {"data": "d", "weights": "net.pt", "eps": "0", "epochs": 1, "backbone": "mlp"}
    assert rsbench.attack(model="net.py:mine", **settings).clean["n"].tolist() == [100]
    assert "only on the part that is held out" in " ".join(rsbench.attack(model="net.py:mine,cnn", **settings).notes)
