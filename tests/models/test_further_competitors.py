"""The further competitors: their formulas, their training, and their way through every stage."""

import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional as F
from toys import COMPETITORS as USUAL

import rsbench
from rsbench.core.classifier import margin_against
from rsbench.core.course import Batch, Course
from rsbench.core.domain import Domain
from rsbench.data.dataset import as_pixels
from rsbench.data.named import load_digits
from rsbench.models.competitor import Blueprint
from rsbench.models.competitors.self_paced import sample_weights
from rsbench.storage.store import Store
from rsbench.training.registry import COMPETITORS, registry_with

FURTHER = [name for name in COMPETITORS if name not in USUAL]
LABELS = torch.tensor([0, 1, 2, 0, 1, 2])
TRUTH = F.one_hot(LABELS).double()


def make(name, kind="image", **options):
    blueprint = Blueprint("mlp", (1, 1, 4), 3, rsbench.FocalSets(3, [(0, 1)]), kind=kind)
    return COMPETITORS[name](blueprint, COMPETITORS[name].options_type(**options))


def batch_of(run, x=None, progress=1.0, weights=1.0, outliers=None, course=None):
    course = course or Course(LABELS, 7, Domain(), None, epoch=6)
    return Batch(x, LABELS, weights * torch.ones(6), outliers, progress, course, torch.Generator(), run)


def wrong_kl(alpha):
    return kl_divergence(Dirichlet(TRUTH + (1 - TRUTH) * alpha), Dirichlet(torch.ones_like(alpha)))


def squared_error(alpha):
    return ((TRUTH - Dirichlet(alpha).mean) ** 2 + Dirichlet(alpha).variance).sum(1)


@pytest.fixture
def z():
    return (2 * torch.randn(6, 3, dtype=torch.float64)).requires_grad_()


def assert_same_with_gradient(found, expected, z):
    assert torch.allclose(found, expected)
    assert torch.allclose(*(torch.autograd.grad(value.sum(), z, retain_graph=True)[0] for value in (found, expected)))


@pytest.mark.parametrize("activation", ["softplus", "relu", "exp", "elu"])
@pytest.mark.parametrize("fit", ["digamma", "squared", "log"])
@pytest.mark.parametrize("kl_on", ["wrong", "all"])
def test_the_adaptive_evidential_loss_in_all_its_options(z, activation, fit, kl_on):
    alpha = 1 + {"softplus": z.exp().log1p(), "relu": z.relu(), "exp": z.exp(), "elu": F.elu(z) + 1}[activation]
    right, strength, weights = alpha[range(6), LABELS], alpha.sum(1), torch.rand(6)
    fits = {"digamma": strength.digamma() - right.digamma(), "squared": squared_error(alpha)}
    fits["log"] = -Dirichlet(alpha).mean[range(6), LABELS].log()
    kl = wrong_kl(alpha) if kl_on == "wrong" else kl_divergence(Dirichlet(alpha), Dirichlet(alpha**0))
    model = make("edl-adaptive", activation=activation, fit=fit, kl_on=kl_on, kl_weight=0.5)
    found = model.training_loss(batch_of(lambda _: z, progress=0.25, weights=weights))
    assert_same_with_gradient(found, (fits[fit] + 0.25 * 0.5 * weights * kl).mean(), z)


@pytest.mark.parametrize("consistency", ["epochs", "augmentations"])
def test_the_adaptive_weight_is_the_share_of_right_answers_whatever_the_vacuity(consistency):
    right = torch.tensor([[1, 1, 0, 0, 1, 0], [1, 0, 0, 1, 1, 0], [1, 1, 0, 0, 1, 1]])
    for scale in (0.1, 50):
        answers, asked = iter(scale * F.one_hot((LABELS + 1 - right) % 3).float()), []
        course = Course(LABELS, 9, Domain(), lambda augmented, a=answers, b=asked: b.append(augmented) or next(a))
        model = make("edl-adaptive", consistency=consistency, views=3)
        for course.epoch in range(10):
            model.between_epochs(course)
            expected = right.float().mean(0) if course.epoch >= 3 else torch.ones(6)
            assert torch.allclose(course.weights_of(torch.arange(6)), expected)
        assert asked == [consistency == "augmentations"] * 3 and len(course.rows) == 6


@pytest.mark.parametrize("variant", ["table", "image"])
def test_the_uaspl_loss_and_ranking(z, variant):
    alpha = 1 + (z.relu() if variant == "table" else z.exp())
    u, model = 3 / alpha.sum(1), make("uaspl", kind=variant)
    is_right = (alpha[range(6), LABELS] > (alpha * (1 - TRUTH)).amax(1)).double()
    assert 0 < is_right.sum() < 6
    penalty = (is_right * u + (1 - is_right) * (1 - u)) * wrong_kl(alpha)
    expected = ranking = squared_error(alpha) + penalty
    if variant == "image":
        expected = squared_error(alpha) + 0.1 * penalty + u.detach() * (-z[range(6), LABELS]).relu()
        loss, sure = ((v - v.min()) / (v.max() - v.min()) for v in (expected, 1 - u))
        ranking = 4 / 6 * loss + 2 / 6 * sure
    assert_same_with_gradient(model.loss(z, LABELS), expected, z)
    assert torch.allclose(model.difficulty(z, LABELS, 1), ranking)


@pytest.mark.parametrize(
    ("weighting", "expected"),
    [("hard", [1, 0, 1, 1, 1]), ("linear", [0.25, 0, 1, 0.75, 0]), ("mixture", [1 / 3, 0, 1, 1, 0])],
)
def test_the_three_sample_weightings(weighting, expected):
    weights, chosen = sample_weights(torch.tensor([3.0, 9, 0, 1, 4]), 0.8, weighting)
    assert weights.tolist() == pytest.approx(expected) and chosen.tolist() == [True, False, True, True, True]


def test_rounds_take_the_easiest_samples_and_note_mrlv(z):
    model, labels, margins, sizes = make("spl"), torch.zeros(100, dtype=torch.long), torch.linspace(0, 1, 100), []
    course = Course(labels, 14, Domain(), lambda _: F.pad(course.epoch * margins[:, None], (0, 2)))
    for course.epoch in range(15):
        model.between_epochs(course)
        sizes.append(len(course.rows))
        assert course.rows.max() == 99 and course.rows.min() == 100 - sizes[-1]
    assert sizes[:14:2] == sizes[1:14:2] == [100, 25, 40, 55, 70, 85, 100]
    before, after = ((2 * (-epoch * margins[75:]).exp()).log1p() for epoch in (2, 4))
    assert [note[0] for note in course.notes()] == [4, 6, 8, 10, 12, 14]
    assert course.notes()[0][1:] == ("mrlv", pytest.approx(float((1 - after / before).mean()), abs=1e-5))
    warming = batch_of(lambda _: z, course=replace(course, epoch=1))
    assert torch.allclose(make("uaspl").training_loss(warming), F.cross_entropy(z, LABELS))
    weights = torch.rand(6)
    weighted = model.training_loss(batch_of(lambda _: z, weights=weights))
    assert torch.allclose(weighted, -(weights * z.softmax(1)[range(6), LABELS].log()).mean())


def test_the_prior_networks_loss(z):
    outside, model = torch.randn_like(z), make("prior-net", precision=20, outlier_weight=2)
    alpha, flat = z.exp() + 1, Dirichlet(torch.ones(3).double())
    # KL[Dir(α) ‖ Dir(β)] = −H[Dir(α)] + log B(β) − Σ (β − 1)·E[log p]
    log_beta = math.lgamma(21) - math.lgamma(23)
    sharp = -Dirichlet(alpha).entropy() + log_beta - 20 * (alpha[range(6), LABELS].digamma() - alpha.sum(1).digamma())
    expected = sharp.mean() + 2 * kl_divergence(Dirichlet(outside.exp() + 1), flat).mean()
    assert_same_with_gradient(model.training_loss(batch_of(lambda x: x, z, outliers=outside)), expected, z)


def test_prototype_evidence_follows_the_cosine():
    model, x = make("edl-prototype", kappa=4), torch.rand(5, 1, 1, 4)
    cosine = F.cosine_similarity(model.backbone(x)[:, None], model.head.weight, dim=2)
    assert torch.allclose(model.concentration(model(x)), (4 * cosine).exp() + 1, atol=1e-4)


def test_the_epinet_stops_its_gradient_in_training_only():
    model, x = make("epinet"), torch.rand(5, 1, 1, 4, requires_grad=True)
    torch.nn.init.zeros_(model.head.weight)
    assert not torch.autograd.grad(model.train()(x).sum(), x)[0].any()
    assert torch.autograd.grad(model.eval()(x, [1, 3]).sum(), x)[0].all()


@pytest.mark.parametrize("layers", ["dense", "head"])
def test_dropout_keeps_the_mean_and_is_the_same_in_any_batch(layers):
    model, x = make("mc-dropout", layers=layers).eval(), torch.rand(5, 1, 1, 4)
    draws = model(x, range(400))
    assert torch.allclose(draws[2:3, :3], model(x[2:3], range(3)), atol=1e-6) and draws.std(1).min() > 0
    assert torch.allclose(draws.mean(1), model(x)[:, 0], atol=0.02)


@pytest.mark.slow
def test_every_further_competitor_learns_and_goes_through_every_stage(digits):
    np.savez("blots.npz", x=np.random.RandomState(0).rand(200, 8, 8).astype("float32"))
    settings = {"backbone": "mlp", "epochs": 10, "learning_rate": 0.005, "method": "confusion", "outliers": "blots.npz"}
    settings |= {"limit": 8, "eps": "0,0.3", "effort": "quick", "queries": 5, "draws": 4, "uncertainty_eps": 0}
    settings["options"] = {name: {"steps": 2} for name in FURTHER if name.endswith("-adv")}
    results = rsbench.run(model=FURTHER, out="out", **settings)
    assert set(results.audit.verdicts["model"]) == set(results.uncertainty.ood["model"]) == set(FURTHER)
    assert (results.accuracy.query("eps > 0 and attack == 'adaptive'")["correct"] <= 1).all()
    attacked = rsbench.uncertainty(out="out", score="entropy", eps="0,0.3").ood.pivot_table("auroc", "model", "eps")
    assert (attacked[0.3] < attacked[0] - 0.2).all()

    rsbench.train(model="cnn", out="out")
    (x, y), margins = digits, {}
    for name in (*FURTHER, "cnn"):
        model = rsbench.load_model("out", name)
        assert (model.predict(x).classes == y).float().mean() >= 0.85, name
        if name in ("cnn", "cnn-adv"):
            margins[name] = rsbench.evaluate(model, x, y, "0.1", attack="pgd").accuracy["accuracy"].min()
    assert margins["cnn-adv"] > margins["cnn"] + 0.1

    scaled, validation = rsbench.load_model("out", "temperature"), load_digits().for_training()[1]
    assert torch.equal(margin_against(scaled(x), y) < 0, margin_against(model(x), y) < 0)
    losses = [F.cross_entropy(scaled(as_pixels(validation.images())) * k, validation.labels) for k in (0.95, 1, 1.05)]
    assert losses[1] == min(losses)


def test_prior_net_needs_outliers_that_are_no_ood_set(cli):
    assert "prior-net needs outliers" in cli("train", "--model", "prior-net", status=2)
    images = np.random.RandomState(0).rand(50, 8, 8).astype("float32")
    np.savez("a.npz", x=images)
    np.savez("b.npz", x=images[:20])
    flags = ["--model", "prior-net", "--outliers", "a.npz", "--ood", "b.npz"]
    assert "b is among the --outliers" in cli("uncertainty", *flags, status=2)
    np.savez("c.npz", x=load_digits().test.images())
    assert "100% of --outliers" in cli("train", "--model", "prior-net", "--outliers", "c.npz", status=2)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("def loss(self, raw, labels): return super().loss(raw, labels).mean()", "loss has shape"),
        ("def log_probs(self, raw): return raw.softmax(1)", "sum to 1"),
        ("def log_probs(self, raw): return (-raw).log_softmax(1)", "push the wrong way"),
        ("def forward(self, x, draws=()): return super().forward(x + x.clone().normal_())", "random = True"),
    ],
)
def test_a_users_competitor_that_would_get_wrong_figures_is_refused(method, cause):
    Path("mine.py").write_text(f"import rsbench\nclass Mine(rsbench.HeadOnBackbone):\n name = 'mine'\n {method}")
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.train(competitor="mine.py", model="mine", backbone="mlp", epochs=1)


def test_a_competitors_version_follows_a_module_that_it_imports_late():
    Path("mine.py").write_text("import rsbench\nclass M(rsbench.HeadOnBackbone):\n name = 'm'\n def f(): import late")
    versions = {Path("late.py").write_text(f"a = {k}") and registry_with(["mine.py"])["m"].version for k in (1, 2, 1)}
    assert len(versions) == 2


def test_a_curriculum_with_sgd_resumes_after_any_epoch(monkeypatch):
    settings = {"model": "uaspl,edl-adaptive", "backbone": "mlp", "epochs": 8, "train_limit": 100, "optimiser": "sgd"}
    rsbench.train(out="whole", **settings)
    put = Store.put

    def put_then_die(*arguments):
        put(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("rsbench.runners.checkpoints.SAVE_EVERY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", put_then_die)
        for _ in range(18):
            with pytest.raises(KeyboardInterrupt):
                rsbench.train(out="broken", **settings)
    rsbench.train(out="broken", **settings)
    for file in (*Path("whole").glob("store/checkpoints/*.safetensors"), Path("whole/training.csv")):
        assert file.read_bytes() == Path("broken", *file.parts[1:]).read_bytes()


def test_the_worked_example_of_a_users_competitor(cli):
    page = (Path(__file__).parents[2] / "docs/extend/own-competitor.md").read_text(encoding="utf-8")
    for name, content in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.+?)```", page, re.DOTALL):
        Path(name).write_text(content)
    listing, run = (shlex.split(line)[1:] for line in re.search(r"```sh\n(.+?)```", page, re.DOTALL)[1].splitlines())
    listed = cli(*listing)
    assert all(f"  {name} " in listed for name in ("smoothed", *COMPETITORS, "adaptive", "cifar10", "FILE.csv"))
    cli(*run, "--backbone", "mlp", "--effort", "quick", "--queries", 5, "--limit", 16, "--save-adversarial")
    ood = pd.read_csv("runs/smoothing/ood.csv").query("score == 'closeness'")
    assert set(ood["model"]) == {"smoothed"} and ood["auroc"].iloc[1] < ood["auroc"].iloc[0] - 0.2
    assert "none false" in cli("verify", "--out", "runs/smoothing")
    assert "Training" not in cli("train", "--out", "runs/smoothing")

    file = Path("smoothing.py")
    file.write_text(file.read_text().replace("second - first", "second - 2 * first"))
    assert "has changed since smoothed was trained" in cli("verify", "--out", "runs/smoothing", status=2)
    assert re.findall(r"Training (\S+) \(", cli("train", "--out", "runs/smoothing")) == ["smoothed"]
    file.write_text(file.read_text().replace('"smoothed"', '"cnn"'))
    assert "is taken" in cli("train", "--out", "runs/smoothing", status=2)
    assert "smoothed" not in cli("list")
