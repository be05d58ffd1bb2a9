"""Files that could be read wrongly. Each gives the clean result, or a message that names the cause."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rsbench
from rsbench import InputError
from rsbench.data.load import load_dataset

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def save(*names, image=None, **options):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.fromarray(PIXELS)).save(Path("d", name), **options)


def read():
    return load_dataset("d", for_training=False)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["train/a/1.png", "train/b/1.png", "test/a/1.png", "test/c/1.png"], "classes that train/ lacks: c"),
        (["train/a/1.png", "train/b/1.png", "test/images/1.png"], "classes that train/ lacks: images"),
        (["train/a/1.png", "train/b/1.png", "holdout/a/1.png"], "Not read: holdout"),
        (["fit/a/1.png", "fit/b/1.png", "eval/a/1.png", "eval/b/1.png"], "If they are splits"),
        (["a/1.png", "b/1.png", "stray.png"], "in no class folder and are not used, such as 'stray.png'"),
    ],
)
def test_a_doubtful_layout_is_named(files, words):
    save(*files)
    assert words in read().note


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


def test_transparency_is_named_only_where_there_is_some():
    save("a/1.png", "b/1.png", image=Image.new("RGBA", (4, 4), (0, 0, 0, 255)))
    assert not read().note
    save("b/1.png", image=Image.new("RGBA", (4, 4), (0, 0, 0, 9)))
    assert "partly transparent" in read().note


@pytest.mark.parametrize("suffix", ["png", "pgm"])
def test_16_bits_are_scaled_and_12_bits_in_16_are_named(suffix):
    save(f"a/1.{suffix}", f"b/1.{suffix}", image=Image.fromarray(PIXELS.astype(np.uint16) * 257))
    assert np.array_equal(read().test.images()[0, 0], PIXELS) and not read().note
    save(f"a/1.{suffix}", f"b/1.{suffix}", image=Image.fromarray(PIXELS.astype(np.uint16) * 16))
    assert "reach only 3680 of 65535" in read().note


def test_an_orientation_in_a_tiffs_tags_or_in_xmp_is_obeyed():
    save("a/1.tif", "b/1.tif", tiffinfo={0x0112: 6})
    assert np.array_equal(read().test.images()[0, 0], np.rot90(PIXELS, -1))
    for file in Path("d").rglob("*.tif"):
        file.unlink()
    save("a/1.jpg", "b/1.jpg", xmp=b'<rdf:Description tiff:Orientation="6"/>', quality=100)
    np.testing.assert_allclose(read().test.images()[0, 0].int(), np.rot90(PIXELS, -1), atol=3)


def test_labels_from_one_are_named():
    np.savez("d.npz", x_test=torch.rand(6, 1, 4, 4), y_test=np.arange(6) % 3 + 1)
    assert "start at 1" in load_dataset("d.npz", for_training=False).note


def test_a_test_set_that_shrinks_for_a_competitor_is_named(project):
    for label in range(10):
        save(*(f"{label}/{k}.png" for k in range(10)), image=Image.new("L", (8, 8), 20 * label))
    settings = {"data": "d", "weights": "net.pt", "eps": "0", "epochs": 1, "backbone": "mlp"}
    assert rsbench.attack(model="net.py:mine", **settings).clean["n"].tolist() == [100]
    assert "only on the part that is held out" in " ".join(rsbench.attack(model="net.py:mine,cnn", **settings).notes)
