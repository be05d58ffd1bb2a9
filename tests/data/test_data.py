import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from rsbench import InputError
from rsbench.data.load import load_dataset

RGB = np.random.default_rng(0).integers(256, size=(12, 6, 8, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3


def saved(**arrays):
    np.savez("data.npz", **arrays)
    return load_dataset("data.npz")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_test": RGB, "y_test": LABELS},
        {"test_images": RGB, "test_labels": LABELS[:, None]},
        {"x_test": RGB.transpose(0, 3, 1, 2) / 255, "y_test": np.eye(3)[LABELS]},
        {"X_test": (RGB / 255).astype(np.float32), "Y_test": LABELS.astype(float)},
        {"x_test": RGB.astype(np.int64), "y_test": LABELS.astype(np.uint8)},
    ],
)
def test_every_way_to_save_an_npz_gives_the_same_images(arrays):
    test = saved(**arrays).test
    assert torch.equal(test.images(), torch.from_numpy(RGB).permute(0, 3, 1, 2))
    assert test.labels.tolist() == LABELS.tolist()


def test_grey_images_need_no_channel_axis():
    assert saved(x_test=RGB[..., 0], y_test=LABELS).shape == (1, 6, 8)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": RGB, "y": LABELS}, "no test split: its keys are x, y"),
        ({"x_test": RGB}, "no y_test"),
        ({"x_test": RGB, "y_test": LABELS[:5]}, "12 images.*5 labels"),
        ({"x_test": RGB, "y_test": LABELS - 1}, r"\[0\] is -1"),
        ({"x_test": RGB * 1.0, "y_test": LABELS}, "Divide by 255"),
        ({"x_test": RGB * np.nan, "y_test": LABELS}, "NaN"),
        ({"x_test": RGB, "y_test": LABELS.astype(object)}, "never unpickled"),
        ({"x_test": RGB, "y_test": np.ones((12, 3))}, "several labels a sample"),
    ],
)
def test_a_bad_npz_is_refused_with_its_cause(arrays, cause):
    with pytest.raises(InputError, match=cause):
        saved(**arrays).test.images()


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda _: b"<!DOCTYPE html><html>Sign in"])
def test_a_cut_off_download_or_a_web_page_is_named(tmp_path, damage):
    saved(x_test=RGB, y_test=LABELS)
    path = tmp_path / "data.npz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="web page or a cut-off download"):
        load_dataset(str(path))


def test_data_sorted_by_class_is_shuffled_the_same_way_each_time():
    first, second = (saved(x_test=RGB, y_test=np.sort(LABELS)).test for _ in range(2))
    assert len(first.labels[:4].unique()) > 1
    assert first.index.tolist() == second.index.tolist()
    assert torch.equal(first.images(), torch.from_numpy(RGB[first.index]).permute(0, 3, 1, 2))


def test_training_validation_and_test_share_no_sample():
    digits = load_dataset("digits")
    rows = np.concatenate([split.index for split in (*digits.for_training(), digits.test)])
    assert sorted(rows) == list(range(1797))


def test_a_test_split_alone_cannot_train():
    with pytest.raises(InputError, match="only a test split"):
        saved(x_test=RGB, y_test=LABELS).for_training()


@pytest.fixture
def folder(tmp_path):
    red = Image.new("RGB", (8, 6), (255, 0, 0))
    pictures = {"a.PNG": red, "b.png": red.convert("RGBA"), "c.gif": red.convert("P"), "d.bmp": red.resize((20, 20))}
    for name in ("cat, wild", "=dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        for file, picture in pictures.items():
            picture.save(tmp_path / "pets" / name / file)
        for junk in (".DS_Store", f"{name}/.DS_Store", f"{name}/._a.PNG"):
            (tmp_path / "pets" / junk).write_bytes(b"\0\1")
    return tmp_path / "pets"


def test_an_untidy_image_folder_is_read_properly(folder):
    dataset = load_dataset(str(folder), for_training=False)
    assert dataset.class_names == ("=dog", "cat, wild")
    assert torch.equal(dataset.test.images(), torch.tensor([255, 0, 0]).byte().view(3, 1, 1).expand(8, 3, 6, 8))


def test_an_unreadable_image_is_named(folder):
    (folder / "=dog" / "broken.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        load_dataset(str(folder))


def test_a_failed_download_says_which_files_go_where_and_keeps_no_fragment(tmp_path, monkeypatch):
    def web_page(url, filename, *_):
        with open(filename, "w") as file:  # noqa: PTH123
            file.write("<html>")

    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", web_page)
    with pytest.raises(InputError, match=r"Put cifar-10-python\.tar\.gz into .*root"):
        load_dataset("cifar10", tmp_path / "root")
    assert not list((tmp_path / "root").iterdir())


def test_mnist_files_put_in_place_are_read_without_a_network(tmp_path, monkeypatch):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 12, 6, 8) + RGB[..., 0].tobytes()
        (raw / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2i", 2049, 12) + LABELS.astype(np.uint8).tobytes()
        (raw / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    monkeypatch.setattr("torchvision.datasets.utils.check_md5", lambda *_, **__: True)
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda *_, **__: pytest.fail("it went online"))
    assert load_dataset("mnist", tmp_path).test.images()[:, 0].tolist() == RGB[..., 0].tolist()
