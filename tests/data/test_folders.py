"""Folders of JPEGs, the lists that come with them, and the hubs' models that expect them."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision import transforms
from toys import correct

import rsbench
from rsbench import InputError
from rsbench.data import cache, pictures
from rsbench.data.dataset import View
from rsbench.data.load import load_dataset
from rsbench.data.pictures import resized_and_cropped

CLASSES = ["n01", "n02", "n03"]
SMALL = resized_and_cropped([12], [10], "bicubic")


def photos(root, count=4, classes=CLASSES):
    rng = np.random.default_rng(0)
    for label, name in enumerate(classes):
        (Path(root) / name).mkdir(parents=True)
        for k in range(count):
            colours = rng.integers(0, 120, (3, 3, 3), np.uint8) + np.eye(3, dtype=np.uint8)[label % 3] * 130
            Image.fromarray(colours).resize(rng.integers(40, 90, 2).tolist()).save(f"{root}/{name}/{name}_{k}.JPEG")
    return str(root)


def paths(split):
    return [split.paths[row] for row in split.index]


def test_resize_and_crop_give_torchvisions_pixels():
    test = load_dataset(photos("val"), for_training=False, view=View(SMALL)).test
    usual = transforms.Compose(
        [transforms.Resize(12, Image.BICUBIC), transforms.CenterCrop(10), transforms.PILToTensor()]
    )
    assert torch.equal(test.images(), torch.stack([usual(Image.open(f"val/{path}")) for path in paths(test)]))
    with pytest.raises(InputError, match="black borders"):
        resized_and_cropped([10], [12], None)
    with pytest.raises(InputError, match="`input_size`"):
        rsbench.attack(resize=32)


def test_split_folders_and_medmnist_keys_are_splits():
    for split, count in (("train", 3), ("val", 1), ("test", 2)):
        photos(f"pets/{split}", count)
    images, labels = np.zeros((4, 6, 6), np.uint8), np.arange(4)[:, None] % 2
    np.savez(
        "med.npz",
        **{
            f"{s}_{k}": v[:n]
            for s, n in (("train", 4), ("val", 2), ("test", 3))
            for k, v in (("images", images), ("labels", labels))
        },
    )
    for source, sizes in (("pets", [9, 3, 6]), ("med.npz", [4, 2, 3])):
        found = load_dataset(source)
        assert [len(found.train), len(found.validation), len(found.test)] == sizes and found.n_classes <= 3


def test_numbered_folders_are_in_the_order_of_numbers_unless_a_list_says_otherwise():
    source = photos("numbers", 1, ["0", "1", "10", "2"])
    assert load_dataset(source, for_training=False).class_names == ("0", "1", "2", "10")
    Path("order.txt").write_text("0\n1\n10\n2\n")
    test = load_dataset(source, for_training=False, view=View(classes="order.txt")).test
    assert dict(zip(paths(test), test.labels.tolist(), strict=True))["10/10_0.JPEG"] == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", "n03\nn09\nn01\nn02"),
        ("windows.txt", "\ufeffn03 \r\nn09\r\nn01\r\nn02\r\n\r\n"),
        ("synsets.txt", "n03 crane\nn09 crane\nn01 tench, Tinca tinca\nn02 goldfish\n"),
        ("list.json", '["n03", "n09", "n01", "n02"]'),
        ("index.json", '{"1": ["n09", "b"], "0": ["n03", "a"], "2": ["n01", "c"], "3": ["n02", "d"]}'),
        ("class_to_idx.json", '{"n01": 2, "n02": 3, "n03": 0, "n09": 1}'),
    ],
)
def test_a_class_list_maps_folders_to_outputs(name, text):
    Path(name).write_text(text, encoding="utf-8")
    dataset = load_dataset(photos("val", 1), for_training=False, view=View(classes=name))
    assert dataset.test.labels.tolist() == [2, 3, 0] and dataset.n_classes == 4


@pytest.mark.parametrize(
    ("setting", "text", "cause"),
    [
        ("classes", "n01\n\nn02\nn03", "Line 2.*blank"),
        ("classes", "n01\nn02\nn04", "'n03'.*no line"),
        ("classes", "n01\nn02\nn03\nn01", "2 lines"),
        ("samples", "n01_9.JPEG", "matches 0"),
        ("samples", "n01_0.JPEG\nn01/n01_0.JPEG", "2 times"),
        ("samples", "\n", "no test images"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(setting, text, cause):
    Path("list.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_dataset(photos("val", 1), for_training=False, view=View(**{setting: "list.txt"}))


COLOURS = "from torch import nn\ndef colours():\n    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"


def test_listed_samples_are_attacked_in_their_order_and_named(cli):
    Path("net.py").write_text(
        COLOURS + "def wide():\n    return nn.Sequential(colours(), nn.ConstantPad1d((1, 1), -1))\n"
    )
    Path("list.txt").write_text("n02/n02_3.JPEG\r\nn01_0\r\n.\\n03\\n03_1.JPEG 3\r\nn01_2.JPEG\r\n")
    Path("classes.txt").write_text("x\nn01\nn02\nn03\ny\n")
    flags = ["attack", "--model", "net.py:wide", "--data", photos("val"), "--resize", "8", "--eps", "0"]
    assert "--classes" in cli(*flags, status=2)
    cli(*flags, "--classes", "classes.txt", "--samples", "list.txt", "--limit", "3")
    table = pd.read_csv("runs/val/samples.csv").query("attack == 'worst-case'")
    assert table["path"].tolist() == ["n01/n01_0.JPEG", "n02/n02_3.JPEG", "n03/n03_1.JPEG"]
    assert table["prediction"].tolist() == table["label"].tolist() == [1, 2, 3]


def test_only_what_is_needed_is_decoded_and_once(monkeypatch):
    decoded, decode = [], pictures.Decoder.__call__
    expected = load_dataset(photos("val"), for_training=False, view=View(SMALL)).test.images()
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(pictures.Decoder, "__call__", lambda self, file: decoded.append(file) or decode(self, file))

    def read(count):
        return load_dataset("val", for_training=False, view=View(SMALL, cache=Path("cache"))).test[:count].images()

    assert torch.equal(read(5), expected[:5]) and torch.equal(read(8), expected[:8]) and len(decoded) == 8
    Image.new("RGB", (30, 30)).save(decoded[0])
    os.utime(decoded[0], ns=(0, 0))
    assert (read(8) != expected[:8]).flatten(1).any(1).sum() == 1 and len(decoded) == 9
    next(Path("cache").glob("*.pixels")).unlink()
    assert read(8).flatten(1).any(1).sum() == 7 and len(decoded) == 16  # the black one is whole as it is
    (file := next(Path("cache").glob("*.pixels"))).write_bytes(b"\x07" * file.stat().st_size)
    assert (read(8) != expected[:8]).flatten(1).any(1).sum() == 1


def test_lopsided_classes_get_their_own_and_a_balanced_accuracy(net, digits):
    x, y = digits
    rows = torch.cat([(y == 3).nonzero()[:, 0].repeat(8), (y == 8).nonzero()[:, 0]])
    results = rsbench.evaluate(net, x[rows], y[rows], "0,0.12", attack="fgsm")
    each = [
        correct(rsbench.evaluate(net, x[y == k], y[y == k], "0.12", attack="fgsm"))[0] / int((y == k).sum())
        for k in (3, 8)
    ]
    assert results.classes.query("eps > 0 and attack == 'fgsm'")["accuracy"].tolist() == pytest.approx(each)
    assert results.accuracy["balanced_accuracy"].iloc[-1] == pytest.approx(np.mean(each))
    assert "balanced worst-case" in " ".join(results.notes)


def test_volumes_and_several_labels_are_named_as_such():
    np.savez("volumes.npz", test_images=np.zeros((4, 8, 8, 8), np.uint8), test_labels=np.arange(4))
    np.savez("chest.npz", test_images=np.zeros((4, 8, 8), np.uint8), test_labels=np.ones((4, 14)))
    for folder in ("scans/a", "stacks/a", "stacks/b"):
        Path(folder).mkdir(parents=True)
    Path("scans/a/1.nii.gz").touch()
    Image.new("L", (4, 4)).save("stacks/a/1.tif", save_all=True, append_images=[Image.new("L", (4, 4))])
    Image.new("L", (4, 4)).save("stacks/b/1.tif")
    for source in ("volumes.npz", "scans", "stacks", "chest.npz"):
        with pytest.raises(InputError, match="several labels" if source == "chest.npz" else "3-D volume"):
            load_dataset(source, for_training=False).test.images()


@pytest.mark.slow
def test_hub_models_each_get_their_own_libraries_pixels(cli):
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(CLASSES))
    )
    theirs = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8, image_std=[0.2, 0.3, 0.4])
    for part in (theirs, processor):
        part.save_pretrained("tiny")
    other = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(other.state_dict(), "other.pt")
    Path("run.toml").write_text(
        '[[models]]\nfactory = "timm:test_resnet"\narguments.num_classes = 3\nweights = "other.pt"'
    )
    files = sorted(Path(photos("val", 2)).rglob("*.JPEG"))
    flags = {"config": "run.toml", "model": "hf:tiny", "data": "val", "score": "energy"}
    table = rsbench.predict(files, **flags).groupby("model")["energy"].agg(list)
    images, transform = (
        [Image.open(file) for file in files],
        timm.data.create_transform(**timm.data.resolve_model_data_config(other)),
    )
    expected = theirs(**processor(images, return_tensors="pt")).logits, other(torch.stack([*map(transform, images)]))
    for found, logits in zip(table[["hf:tiny", "timm:test_resnet"]], expected, strict=True):
        assert found == pytest.approx((-logits.logsumexp(1)).tolist(), abs=1e-5)
    rsbench.attack(**flags, eps="0.1", attack="fgsm", save_adversarial=True)
    listed = json.loads(Path("runs/val/manifest.json").read_text())["stages"]["attack"]["models"]
    assert "32×32" in listed[0]["images"] and "160×160" in listed[1]["images"] and rsbench.verify("runs/val").ok
    assert "grey repeated as RGB" in cli("attack", "--model", "hf:tiny", "--data", small_grey("grey"), "--eps", "0")
    assert json.loads(Path("runs/grey/manifest.json").read_text())["data"]["shape"] == [1, 8, 8]
    Path("order.txt").write_text("n02\nn01\nn03")
    assert "orders its classes" in cli(
        "attack", "--model", "hf:tiny", "--data", "val", "--classes", "order.txt", status=2
    )


def small_grey(root):
    for name in CLASSES:
        (Path(root) / name).mkdir(parents=True)
        Image.new("L", (8, 8), 90).save(f"{root}/{name}/a.png")
    return root


def test_training_starts_from_a_pretrained_backbone_and_streams_its_images(monkeypatch):
    timm = pytest.importorskip("timm")
    create, weights = timm.create_model, timm.create_model("test_resnet", num_classes=0).state_dict()

    def offline(name, pretrained=False, **arguments):
        model = create(name, **arguments)
        if pretrained:
            model.load_state_dict(weights)
        return model

    largest, read = [], cache.Pictures.__call__
    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(cache.Pictures, "__call__", lambda self, rows: largest.append(len(rows)) or read(self, rows))
    monkeypatch.setattr("rsbench.training.loop._STATISTICS_VALUES", 3000)
    monkeypatch.setattr("rsbench.data.dataset.HASHED_AT_ONCE", 8)
    settings = {"backbone": "timm:test_resnet", "pretrained": True, "resize": 16, "backbone_size": 32, "epochs": 1}
    rsbench.train(data=photos("own", 12), model="lb-bnn", batch_size=8, train_batch_size=8, out="out", **settings)
    backbone = rsbench.load_model("out", "lb-bnn").backbone
    assert max(largest) <= 8 and list(Path("out/cache").glob("*.pixels"))
    assert 0 < (backbone.net.conv1[0].weight - weights["conv1.0.weight"]).abs().max() < 1e-3
    assert backbone.standardise.std.flatten().tolist() == [0.5] * 3 and backbone.resize.size == (32, 32)


@pytest.mark.parametrize("outputs", [(0, 1, 999), (999, 0, 1)])
def test_folders_named_by_wordnet_ids_get_imagenets_labels_unless_the_model_disagrees(outputs, cli):
    root = Path(photos("val", 12))
    for old, new in {"n01": "n01440764", "n02": "n01443537", "n03": "n15075141"}.items():
        (root / old).rename(root / new)
    Path("net.py").write_text(
        COLOURS + "def wide():\n    last = nn.Linear(3, 1000, bias=False).requires_grad_(False)\n"
        f"    last.weight.zero_()[[*{outputs}], [0, 1, 2]] = 5\n    return nn.Sequential(colours(), last)\n"
    )
    flags = ["attack", "--model", "net.py:wide", "--data", root, "--resize", "8", "--eps", "0.9", "--attack", "fgsm"]
    if outputs[0]:
        assert "another order" in cli(*flags, status=2)
        return
    cli(*flags, "--save-adversarial")
    table = pd.read_csv("runs/val/samples.csv").query("attack == 'worst-case'")
    assert set(table["label"]) == {0, 1, 999} and (table["label"] == table["prediction"]).all()
    cli("verify", "--out", "runs/val")
    (root / "n15075141").rename(root / "n00000001")
    assert "n00000001 of val is not among" in cli(*flags, "--out", "other", status=2)
