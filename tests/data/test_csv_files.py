"""Tables and texts from CSV files."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.metrics import f1_score, precision_score, recall_score

import rsbench
from rsbench.data.dataset import Columns, View
from rsbench.data.load import load_dataset
from rsbench.data.noise import with_label_noise


@pytest.fixture
def wine():
    table = load_wine(as_frame=True).frame
    table.to_csv("wine.csv", index=False)
    return table


def load(path, split=0, **columns):
    return load_dataset(path, view=View(columns=Columns("target", **columns), split=split))


def same(one, other):
    return (one.train.fingerprint, one.test.fingerprint) == (other.train.fingerprint, other.test.fingerprint)


def test_features_are_scaled_by_the_training_range_alone(wine):
    data, values = load("wine.csv"), wine.drop(columns="target")
    seen = values.iloc[data.train.index]
    expected = ((values - seen.min()) / (seen.max() - seen.min())).iloc[data.test.index]
    assert np.allclose(data.test.images().flatten(1), expected, atol=1e-6)
    assert data.test.labels.tolist() == wine["target"][data.test.index].tolist()
    assert sorted(data.test.index)[:12] != list(range(12))  # the file is sorted, and the split must not follow it
    other = load("wine.csv", split=1)
    assert set(other.test.index) != set(data.test.index) and not set(other.test.index) & set(other.train.index)


@pytest.mark.parametrize(
    "save",
    [
        lambda t: t.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").encode("utf-8-sig"),
        lambda t: t.to_csv(index=False, sep="\t", quoting=1).encode(),
        lambda t: t.to_csv().encode(),
        lambda t: t.assign(id=range(1, len(t) + 1), constant=7).astype(float).to_csv(index=False).encode(),
        lambda t: ("\n" + t.to_csv(index=False).replace(",", " , ").replace("\n", ",,\n\n") + ",,,\n").encode(),
    ],
)
def test_a_table_as_spreadsheets_save_it_is_the_clean_one(wine, save):
    Path("saved.csv").write_bytes(save(wine))
    Path("saved.csv.gz").write_bytes(gzip.compress(save(wine)))
    assert same(load("saved.csv"), load("wine.csv")) and same(load("saved.csv.gz"), load("wine.csv"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,target\n1,x\n2,x\n3,y\n4,y\n10,", "row 6, column 'target'"),
        ("a,target\n1,x\n2,x\n3,y\n4,y\n10,Total", "'Total' is the only row of its class"),
        ("a,target\n1,x\n2,X\n3,y\n4,y", "only in case"),
        ("a,target\n1,x\n2 kg,x\n3,y\n4,y", "'2 kg' is no plain number"),
        ("a;target\n999;x\n1.234;x\n3;y\n4;y", "may have decimals or thousands"),
        ("a;target\n9,5;x\n1.25;x\n3;y\n4;y", "no plain number"),
        ("a,a,target\n1,1,x\n2,2,y", "several columns named 'a'"),
        ("a,Target\n1,x\n2,y", "Did you mean 'Target'"),
        ('a\ttarget\n1\t"x\n2\tx\n3\ty "and" z\n4\ty', "must be quoted"),
        ("a,target\n", "no rows"),
        ("", "Cannot read"),
        ("é,target\n1,x".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(cli, content, cause):
    Path("bad.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in cli("train", "--data", "bad.csv", "--target", "target", status=2)
    assert not Path("runs").exists()


def test_an_ignored_column_has_no_say_in_the_decimal_mark():
    Path("a.tsv").write_text("tags\tincome\ttarget\n1,2\t1,250\tx\n3\t980\tx\n4\t12,500\ty\n5\t7\ty")
    with pytest.raises(rsbench.InputError, match="decimals or thousands"):
        load("a.tsv", ignore=("tags",))


def test_a_file_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("rsbench.data.table_files.MAX_CHARACTERS", 1000)
    Path("bomb.csv.gz").write_bytes(gzip.compress(b"0" * 10**6))
    with pytest.raises(rsbench.InputError, match="the limit"):
        load("bomb.csv.gz")


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_stage_on_a_table_whose_rows_may_leave_the_training_range(wine, cli, norm):
    wine.assign(alcohol=wine["alcohol"] + 30).drop(columns="target").iloc[:, ::-1].to_csv("far.csv", index=False)
    flags = ["--data", "wine.csv", "--target", "target", "--model", "rsnn", "--method", "confusion", "--epochs", 15]
    flags += ["--ood", "far.csv", "--norm", norm, "--eps", "0,0.1,1", "--effort", "quick", "--queries", 20]
    assert "images" not in cli(
        "run", *flags, "--save-adversarial", "--score", "mahalanobis", "--uncertainty-eps", "0.1"
    )
    worst = pd.read_csv("runs/wine/accuracy.csv").query("attack == 'worst-case'")["accuracy"].tolist()
    assert worst[0] > 0.9 and worst[2] < 0.1 and pd.read_csv("runs/wine/ood.csv")["auroc"][0] == 1
    store = rsbench.storage.store.Store(Path("runs/wine/store"))
    files = Path("runs/wine/store/witnesses").rglob("*.json")
    assert any((store.get(file.parent.absolute(), file.stem).tensors["points"] < -0.05).any() for file in files)
    assert "none false" in cli("verify", "--out", "runs/wine")
    cli("attack", "--out", "runs/wine", "--attack", "art:FastGradientMethod")
    rows = pd.read_csv("runs/wine/accuracy.csv").groupby("attack")["correct"].agg(list)
    assert rows["art:FastGradientMethod"] == rows["fgsm"]


@pytest.mark.parametrize("kind", ["uniform", "asymmetric"])
def test_label_noise_changes_exactly_its_share(wine, kind):
    train = load("wine.csv").train
    shift = (with_label_noise(train, 3, 0.4, kind, 0).labels - train.labels) % 3
    assert (shift > 0).sum() == round(0.4 * len(train))
    assert set(shift.tolist()) == ({0, 1, 2} if kind == "uniform" else {0, 1})


def test_macro_scores_are_of_clean_test_labels_under_label_noise(wine):
    settings = {"data": "wine.csv", "target": "target", "model": "cnn", "epochs": 20, "out": "out"}
    row = rsbench.train(**settings, label_noise=0.5, noise_kind="asymmetric").iloc[0]
    test = load("wine.csv").test
    answers = rsbench.load_model("out", "cnn").predict(test.images()).classes
    expected = [score(test.labels, answers, average="macro") for score in (precision_score, recall_score, f1_score)]
    assert row[["macro_precision", "macro_recall", "macro_f1"]].tolist() == pytest.approx(expected)
    assert row["accuracy"] < rsbench.train(**settings, label_noise=0)["accuracy"][0] - 0.1


@pytest.fixture
def news():
    """Flags for texts on three topics, with a tiny untrained BERT."""
    transformers = pytest.importorskip("transformers")
    words, random = [a + b for a in "abcd" for b in "xyz"], np.random.RandomState(0)
    vocabulary = {word: k for k, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    transformers.BertTokenizer(vocabulary).save_pretrained("bert")
    config = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **config)).save_pretrained("bert")
    rows = [
        (" ".join(random.choice(words[3 * k : 3 * k + 3], 6 + n % 9)), "abcd"[k]) for k in range(4) for n in range(40)
    ]
    table = pd.DataFrame(rows, columns=["text", "target"]).drop_duplicates()
    pd.concat([known := table.query("target != 'd'"), known.replace(" ", "\n", regex=True)]).to_csv("news.csv")
    table.query("target == 'd'")["text"].rename("tweet").to_csv("tweets.csv", index=False)
    return ["--data", "news.csv", "--text", "text", "--target", "target", "--backbone", "hf:bert"]


def test_texts_are_budgeted_trained_scored_and_attacked(news, cli):
    flags = ["--model", "cnn,rsnn", "--method", "confusion", "--learning-rate", 0.01, "--epochs", 5]
    Path("words.json").write_text('{"ax": ["bx"], "ay": ["by"], "dx": ["cx"], "dy": ["cy"]}')
    flags += ["--synonyms", "words.json", "--eps", "0,6", "--save-adversarial", "--score", "entropy,odin,mahalanobis"]
    assert "repeat earlier ones" in cli("run", *news, *flags, "--ood", "tweets.csv")
    assert (pd.read_csv("runs/news/accuracy.csv").query("attack == 'adaptive' and eps > 0")["accuracy"] < 0.9).all()
    cli("verify", "--out", "runs/news")
    assert pd.read_csv("runs/news/clean.csv").eval("n == 24 and accuracy > 0.9").all()
    ood = pd.read_csv("runs/news/ood.csv").query("eps == 0")
    assert "odin" not in set(ood["score"]) and ood.query("score == 'mahalanobis'")["auroc"].min() > 0.9
    assert "examines gradient attacks" in cli("audit", "--out", "runs/news", status=2)
    assert "no ε-ball" in cli("train", "--out", "runs/news", "--model", "cnn-adv", status=2)

    texts, model = ["ax ay az ax ay", "bx by bz by bx bz bx", "", "😀"], rsbench.load_model("runs/news", "rsnn")
    together, alone = model.predict(texts), torch.cat([model.predict([one]).raw for one in texts])
    assert together.classes[:2].tolist() == [0, 1] and torch.allclose(together.raw, alone, atol=1e-4)
    assert rsbench.predict(texts[:2], out="runs/news")["class"].tolist() == ["a", "a", "b", "b"]
    assert rsbench.evaluate(model, texts[:2], [0, 1], "0,5", norm="typos").accuracy["correct"].max() == 2
    with pytest.raises(rsbench.InputError, match="list of texts"):
        model.predict(torch.ones(1, 1, 1, 32))
    model.backbone.net.net.save_pretrained("bert")
    assert "Training cnn" in cli("train", "--out", "runs/news", "--model", "cnn", "--epochs", 5)


def test_excels_separator_line_is_obeyed_a_title_is_skipped_and_a_long_cell_is_read(wine):
    Path("excel.csv").write_text("sep=;\n" + wine.to_csv(index=False, sep=";"))
    assert same(load("excel.csv"), load("wine.csv"))
    Path("titled.csv").write_text("Wines of 1991\n" + wine.to_csv(index=False))
    assert same(load("titled.csv"), load("wine.csv"))
    wine.assign(remark=["long " * 40_000, *["short"] * (len(wine) - 1)]).to_csv("long.csv", index=False)
    assert same(load("long.csv", ignore=("remark",)), load("wine.csv"))
