from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rsbench
from rsbench.core.classifier import Classifier
from rsbench.data.dataset import View
from rsbench.data.load import load_dataset
from rsbench.regression.competitors import Regressor


def linear(classes=4, n=4, side=24):
    """(a linear model at each pixel, images, masks with a few wrong and a few unscored pixels)."""
    layer, x = nn.Conv2d(3, classes, 1).requires_grad_(False), 0.2 + 0.6 * torch.rand(n, 3, side, side)
    layer.weight.normal_(0, 10)
    layer.bias.copy_(-0.5 * layer.weight.sum((1, 2, 3)))
    masks = layer(x).argmax(1) if classes > 1 else (layer(x)[:, 0] > 0).long()
    masks[:, 0], masks[:, 1] = 255, 0
    return layer, x, masks


def closed_form(layer, x, masks, eps):
    """A pixel stays right if its lead over each class is more than ε times the L1 distance of their weights."""
    weight, scores = layer.weight.flatten(1), layer(x).movedim(1, -1)[masks != 255]
    if len(weight) == 1:
        weight, scores = torch.cat([0 * weight, weight]), torch.cat([0 * scores, scores], 1)
    truth = masks[masks != 255][:, None]
    leads = scores.gather(1, truth) - scores - eps * torch.cdist(weight, weight, 1)[truth[:, 0]]
    return float((leads.scatter(1, truth, 1) > 0).all(1).float().mean())


class Wrapped(nn.Module):
    def __init__(self, layer, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.layer, self.before, self.after = layer, before, after

    def forward(self, x):
        return self.after(self.layer(self.before(x)))


FORMS = {
    "logits": (4, {}),
    "torchvision": (4, {"after": lambda z: {"out": z, "aux": -z}}),
    "one logit": (1, {}),
    "one probability": (1, {"after": lambda z: z[:, 0].sigmoid()}),
    "saturated softmax": (4, {"after": lambda z: (1000 * z).softmax(1)}),
    "rounded input": (4, {"before": lambda x: (x * 4095).round() / 4095}),
    "detached": (4, {"before": lambda x: x.detach()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_worst_case_of_a_linear_model_at_each_pixel_is_the_closed_form(form):
    classes, parts = FORMS[form]
    layer, x, masks = linear(classes)
    found = rsbench.evaluate(Wrapped(layer, **parts), x, masks, "0.02,0.06", attack="pgd,adaptive")
    curve = found.accuracy.query("attack == 'worst-case'")["accuracy"].tolist()
    assert curve == pytest.approx([closed_form(layer, x, masks, eps) for eps in (0, 0.02, 0.06)], abs=0.005)
    assert ("adaptive used" in str(found)) == (form not in ("logits", "torchvision", "one logit"))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("squash", [lambda z: z, torch.sigmoid])
def test_the_worst_case_of_separate_features_for_each_label_is_the_closed_form(norm, squash):
    weights, x = torch.randn(6, 5), 0.3 + 0.4 * torch.rand(200, 30)

    def logits(rows):
        return ((rows.view(-1, 6, 5) - 0.5) * weights).sum(2)

    eps, lead = {"linf": 0.03, "l2": 0.12}[norm], logits(x).abs()
    if norm == "linf":
        right = lead > eps * weights.abs().sum(1)
    else:  # the cheapest labels share the budget
        right = (lead / weights.norm(dim=1)).square().sort(1).values.cumsum(1) > eps**2
    found = rsbench.evaluate(lambda rows: squash(logits(rows)), x, logits(x) > 0, eps, norm=norm, queries=20)
    assert found.robust_accuracy == pytest.approx(float(right.float().mean()), abs=0.005)
    assert found.accuracy["exact_match"].iloc[-1] == pytest.approx(float(right.all(1).float().mean()), abs=0.005)


def test_the_figures_are_scikit_learns_and_every_source_gives_the_same(cli):
    layer, x, masks = linear(n=6)
    x = (255 * x).round().byte()
    small = Wrapped(layer, before=nn.AvgPool2d(2), after=lambda z: type("Output", (), {"logits": z})())
    answers = nn.functional.interpolate(small(x / 255).logits, 24, mode="bilinear").argmax(1)[masks != 255]
    found, truth = rsbench.evaluate(small, x, masks, 0.01, attack="fgsm"), masks[masks != 255]
    clean = found.accuracy.iloc[0]
    expected = [score(truth, answers, average="macro") for score in (metrics.jaccard_score, metrics.f1_score)]
    assert (
        clean[["miou", "dice"]].tolist() == pytest.approx(expected)
        and clean["miou_low"] < clean["miou"] < clean["miou_high"]
    )
    assert found.classes["iou"][:4].tolist() == pytest.approx(metrics.jaccard_score(truth, answers, average=None))
    loader = DataLoader(TensorDataset(x, masks[:, None]), 4)
    assert rsbench.evaluate(small, loader, eps=0.01, attack="fgsm").robust_accuracy == found.robust_accuracy

    expected = rsbench.evaluate(layer, x, masks, 0.01, attack="fgsm").robust_accuracy
    torch.jit.script(layer).save("net.pt")
    np.savez("masks.npz", x_test=x.movedim(1, -1), y_test=masks.masked_fill(masks == 255, 9))
    for part in ("images", "masks"):
        Path("scenes", part).mkdir(parents=True)
    for k, (image, mask) in enumerate(zip(x, masks, strict=True)):
        Image.fromarray(image.movedim(0, -1).numpy()).save(f"scenes/images/{k}.png")
        (picture := Image.fromarray(mask.byte().numpy())).putpalette(bytes(range(256)) * 3)
        picture.save(f"scenes/masks/{k}.png")
    settings = {"model": "net.pt", "eps": 0.01, "attack": "fgsm"}
    assert rsbench.attack(data="masks.npz", ignore_label=9, **settings).robust_accuracy == expected
    assert rsbench.attack(data="scenes", **settings).robust_accuracy == expected
    assert "fails the gate" in cli("attack", "--out", "runs/scenes", "--fail-under", 99, status=3)
    assert "--ignore-label" in cli("attack", "--data", "masks.npz", "--model", "net.pt", "--out", "other", status=2)
    for mask, cause in (
        (np.zeros((24, 20)), "and its mask (24, 20)"),
        (np.random.rand(24, 24, 3) * 255, "holds colours"),
    ):
        Image.fromarray(mask.astype(np.uint8)).save("scenes/masks/0.png")
        assert cause in cli("attack", "--out", "runs/scenes", status=2)
    Path("scenes/masks/0.png").unlink()
    assert "no mask of the same name" in cli("attack", "--out", "runs/scenes", status=2)


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_limit_draws_fairly_from_rows_that_are_sorted_by_label(as_loader):
    y = torch.tensor([[1, 1, 0]] * 200 + [[0, 1, 1]] * 200)
    model = nn.Linear(3, 3)  # right on the first half, and on one label of the second
    model.weight.data, model.bias.data = torch.eye(3) / 10, torch.tensor([2.0, 2.0, -2.0])
    x = torch.rand(400, 3, generator=torch.Generator().manual_seed(0))
    data = (DataLoader(TensorDataset(x, y), 32), None) if as_loader else (x, y)
    found = rsbench.evaluate(model, *data, eps=0, limit=100, attack="fgsm", task="multilabel", bounds=(0, 1))
    assert found.accuracy["n"].max() == 100
    assert found.robust_accuracy == pytest.approx(2 / 3, abs=0.08)


@pytest.mark.parametrize(("task", "shape"), [("multilabel", (2,)), ("segmentation", (4, 4))])
def test_listed_samples_are_shuffled_only_if_their_labels_are_sorted(task, shape, tmp_path):
    y = np.zeros((80, *shape), np.uint8)
    y[40:] = 1
    np.savez(tmp_path / "d.npz", x_test=np.zeros((80, 4, 4, 3), np.uint8), y_test=y)
    (tmp_path / "rows.txt").write_text("\n".join(map(str, range(80))))
    view = View(task=task, samples=str(tmp_path / "rows.txt"))
    index = load_dataset(str(tmp_path / "d.npz"), for_training=False, view=view).test.index
    assert (index.tolist() == [*range(80)]) == (task == "segmentation")


def test_black_and_white_masks_have_two_classes_and_a_black_box_is_searched():
    layer, x, masks = linear(1, side=6)
    masks = 255 * (layer(x)[:, 0] > 0).byte()
    found = rsbench.evaluate(lambda images: layer(images).numpy(), x, masks, 0.05, attack="adaptive")
    assert found.accuracy["accuracy"][0] == 1 and "only random search" in str(found)
    assert found.robust_accuracy == pytest.approx(closed_form(layer, x, masks.long() // 255, 0.05), abs=0.03)


def test_referral_is_fitted_on_validation_and_attacked_to_its_closed_form():
    layer, x, masks = linear(1, n=8)
    found = rsbench.evaluate(layer, x[:4], masks[:4], 0.15, validation=(x[4:], masks[4:]), accept=0.8, attack="fgsm")
    logits, scored = layer(x)[:, 0], masks != 255
    sure = logits[4:][scored[4:]].abs().quantile(0.2)
    wrong_lead = (logits * (1 - 2 * masks))[:4][scored[:4]]
    expected = [float((wrong_lead + eps * layer.weight.abs().sum() > sure).float().mean()) for eps in (0, 0.15)]
    assert found.referral["wrong_accepted"].tolist() == pytest.approx(expected, abs=0.005)
    assert found.referral["referred"][0] == pytest.approx(0.2, abs=0.03)


def test_a_random_model_is_judged_by_its_mean():
    layer, x, masks = linear(side=8)
    noisy = Wrapped(layer, after=lambda z: z + 0.01 * torch.randn_like(z))
    found = rsbench.evaluate(noisy, x, masks, 0.05, attack="adaptive", effort="quick")
    assert found.robust_accuracy == pytest.approx(closed_form(layer, x, masks, 0.05), abs=0.03)


@pytest.mark.slow
@pytest.mark.draws
def test_competitors_train_on_masks_and_predict_writes_review_masks(cli):
    masks = torch.randint(3, (48, 2, 2)).repeat_interleave(8, 1).repeat_interleave(8, 2)
    x = (0.6 * torch.eye(3)[masks] + 0.4 * torch.rand(48, 16, 16, 3)).numpy()
    masks[:, 0] = 255
    np.savez("tiles.npz", x_train=x[8:], y_train=masks[8:], x_test=x[:8], y_test=masks[:8])
    settings = {"data": "tiles.npz", "epochs": 12, "learning_rate": 0.02, "eps": 0.3, "effort": "quick", "out": "out"}
    models = "cnn,mc-dropout,ensemble,edl,rsnn,edl+pgd,cnn+fast,rsnn+trades"
    found = rsbench.run(
        model=models,
        attack="adaptive",
        option=["ensemble.members=2", "edl+pgd.steps=2", "rsnn+trades.steps=2"],
        **settings,
    )
    table = found.accuracy.query("attack == 'adaptive'").pivot_table("accuracy", "model", "eps")
    assert len(table) == 8 and (table[0] > 0.8).all() and (table[0.3] < table[0] - 0.1).all()
    assert all(
        word in Path("out/report.html").read_text() for word in ("Referral", "mIoU", "Focal sets", "first test image")
    )
    Image.fromarray((255 * x[0]).astype(np.uint8)).save("new.png")
    row = rsbench.predict("new.png", out="out").iloc[0]
    assert (np.asarray(Image.open(row["mask"])) == masks[0].numpy()).mean() > 0.7
    assert np.asarray(Image.open(row["review"])).mean() == row["referred"] and Path(row["uncertainty"]).exists()
    again = rsbench.evaluate(rsbench.load_model("out", "rsnn"), x[:8].transpose(0, 3, 1, 2), masks[:8], 0)
    assert again.robust_accuracy == pytest.approx(table[0]["rsnn"], abs=0.01)
    for model in ("bnn", "cnn+ibp", "edl+acet"):
        assert "takes one class a sample" in cli("train", "--out", "out", "--model", model, status=2)


def test_several_target_columns_train_a_beta_for_each_label(cli):
    rows = pd.DataFrame(np.random.default_rng(0).random((300, 3)), columns=[*"abc"])
    rows.assign(p=(rows["a"] > 0.5).astype(int), q=rows["b"] > 0.7).to_csv("rows.csv", index=False)
    flags = ["--model", "cnn,edl", "--epochs", 15, "--eps", 0.1, "--attack", "adaptive", "--effort", "quick"]
    assert "Exact match" in cli("run", "--verbose", "--data", "rows.csv", "--target", "p", "--target", "q", *flags)
    worst = pd.read_csv("runs/rows/accuracy.csv").query("attack == 'worst-case'")
    assert worst["accuracy"].tolist() == pytest.approx([1, 0.8] * 2, abs=0.08)
    assert rsbench.predict("rows.csv", out="runs/rows")["label"][:2].tolist() == ["p", "q"]

    attacked = Path("runs/rows/accuracy.csv").read_bytes()
    assert "exact_match" in cli("train", "--out", "runs/rows")
    assert rsbench.train(out="runs/rows")["accuracy"].tolist() == pytest.approx(worst["accuracy"][::2].tolist())
    assert Path("runs/rows/accuracy.csv").read_bytes() == attacked and Path("runs/rows/clean.csv").exists()
    assert "again, attack with --model cnn,edl" in cli("attack", "--out", "runs/rows", "--model", "cnn")

    grid = rsbench.attack(out="runs/rows", epochs=[1, 15]).table.set_index(["epochs", "metric", "eps"])["mean"]
    assert grid["15", "accuracy:worst-case", 0.1] == pytest.approx(worst["accuracy"].iloc[1])
    trained = rsbench.train(out="runs/rows", epochs=[1, 15])
    assert "exact_match" in str(trained) and set(trained.table["metric"]) == {"accuracy", "f1", "exact_match"}


@pytest.mark.parametrize(
    ("call", "settings", "cause"),
    [
        (rsbench.evaluate, {"attack": "transfer"}, "fgsm, pgd, square, adaptive"),
        (rsbench.evaluate, {"norm": "l1"}, "linf or l2"),
        (rsbench.evaluate, {"toward": 1}, "does not apply to segmentation"),
        (rsbench.evaluate, {"task": "classification"}, "holds masks"),
        (rsbench.evaluate, {"task": "multilabel"}, "a 0 or a 1 for each label"),
        (rsbench.audit, {}, "audit takes one class"),
        (rsbench.certify, {}, "certify takes one class"),
        (rsbench.uncertainty, {}, "needs validation samples"),
        (rsbench.perturb, {}, "use evaluate"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(call, settings, cause):
    with pytest.raises(rsbench.InputError, match=cause):
        call(*linear(side=8), 0.1, **settings)


@pytest.mark.parametrize("kind", [rsbench.BeliefHead, rsbench.MassHead])
def test_random_set_heads_take_dense_features(kind):
    head, features, masks = (
        kind(8, rsbench.FocalSets(3, [(0, 1)])),
        torch.randn(2, 5, 6, 8),
        torch.randint(3, (2, 5, 6)),
    )
    dense, flat = (head.predict_with_uncertainty(one) for one in (features, features.flatten(0, 2)))
    assert torch.equal(dense.classes.flatten(), flat.classes) and dense.uncertainty["entropy"].shape == masks.shape
    masks[0] = 255
    assert head.get_loss(head(features), masks) == head.get_loss(head(features[1]).flatten(0, 1), masks[1].flatten())
    with pytest.raises(rsbench.InputError, match="movedim"):
        head(features.movedim(-1, 1))


def test_a_regressor_is_no_classifier():
    assert not issubclass(Regressor, Classifier)
