import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Bernoulli, kl_divergence
from torch.nn import functional as F

import rsbench
from rsbench.attacks.losses import Outputs, input_gradient
from rsbench.core.compute import Batcher
from rsbench.core.course import Batch, Course
from rsbench.core.domain import Domain
from rsbench.data.named import load_digits
from rsbench.models.competitor import Blueprint, Validation
from rsbench.models.intervals import Box, propagate
from rsbench.training.loop import Recipe, Trainer
from rsbench.training.methods import METHODS
from rsbench.training.methods.acet import blurred_noise, shuffled_columns
from rsbench.training.methods.trades import away_from
from rsbench.training.registry import COMPETITORS

LABELS = torch.tensor([0, 1, 2, 0, 1, 2])
TRUTH = F.one_hot(LABELS).float()
SLOPE = torch.tensor([1.0, -2, 3, -4])
TINY = {"backbone": "mlp", "epochs": 1, "train_limit": 100, "method": "confusion"}


def make(name, backbone="mlp", shape=(1, 1, 4), classes=3, kind="table", **options):
    torch.manual_seed(0)
    blueprint = Blueprint(backbone, shape, classes, rsbench.FocalSets(classes, [(0, 1)]), kind=kind)
    return COMPETITORS[name](blueprint, COMPETITORS[name].options_type(**options))


def batch_of(run, x, progress=1.0):
    course = Course(LABELS, 1, Domain.of("table"), None)
    return Batch(x, LABELS, torch.ones(6), None, progress, course, torch.Generator().manual_seed(0), run)


def trained_on(method, model, batch):
    """The inputs that the competitor's own loss gets."""
    return METHODS[method].loss(model, batch, lambda given: given.x).flatten(1)


@pytest.mark.parametrize("name", ["cnn-adv", "rsnn+pgd", "edl+pgd"])
def test_pgd_finds_the_worst_point_where_the_models_own_loss_is_flat(name):
    model, x = make(name, eps="1/10"), torch.zeros(6, 1, 1, 4, requires_grad=True)

    def saturated(points, draws=()):
        scores = 1e9 * TRUTH.double() - 1e4 + (1 - TRUTH) * (points.flatten(1) @ SLOPE)[:, None]
        return torch.cat([scores, scores[:, :2].amax(1, keepdim=True)], dim=1) if "rsnn" in name else scores

    assert torch.autograd.grad(model.loss(saturated(x), LABELS).sum(), x)[0].abs().max() < 1e-30
    batch = batch_of(saturated, x.detach())
    assert torch.allclose(trained_on("pgd", model, batch), 0.1 * SLOPE.sign().expand(6, -1))
    assert model.training and trained_on("pgd", model, replace(batch, progress=0.1)).abs().max() == pytest.approx(0.05)


def test_fast_takes_one_whole_step_from_noise_of_twice_eps():
    calls = []

    def linear(points, draws=()):
        calls.append(points.detach().flatten(1))
        return (1 - TRUTH) * (points.flatten(1) @ SLOPE)[:, None]

    points = trained_on("fast", make("cnn+fast", eps=0.1), batch_of(linear, torch.zeros(6, 1, 1, 4)))
    (noisy,) = calls
    assert 0.15 < noisy.abs().max() <= 0.2 and torch.allclose(points - noisy, 0.1 * SLOPE.sign().expand(6, -1))


@pytest.mark.parametrize("lead", [0, 60])
def test_the_attack_of_trades_follows_the_kl_divergence_even_where_both_predictions_are_sure(lead):
    clean, scores = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(0)) + lead * TRUTH
    outputs = Outputs(make("cnn"), scores.requires_grad_(), LABELS, torch.arange(6))
    exact = scores.double().softmax(1) - clean.double().softmax(1)
    exact = (exact * (1 - TRUTH) - TRUTH * (exact * (1 - TRUTH)).sum(1, keepdim=True)).detach()
    found = input_gradient(away_from(clean)(outputs), scores)
    assert torch.allclose(F.normalize(found).double(), F.normalize(exact, eps=1e-300), atol=1e-4)


def test_trades_adds_the_divergence_to_the_clean_loss():
    model, x = make("cnn+trades", eps=0.5, trades_weight=2), torch.randn(6, 1, 1, 4)
    seen = []
    loss = model.training_loss(batch_of(lambda points, draws=(): seen.append(points) or model(points), x))
    clean, moved = model(x).log_softmax(1), model(seen[-1]).log_softmax(1)
    divergence = F.kl_div(moved, clean, log_target=True, reduction="batchmean")
    assert divergence > 0 and torch.allclose(loss, F.nll_loss(clean, LABELS) + 2 * divergence)
    first, second = torch.randn(2, 6, 4)
    beliefs = kl_divergence(Bernoulli(logits=first), Bernoulli(logits=second)).sum(1)
    assert torch.allclose(make("rsnn").divergence(first, second), beliefs, atol=1e-5)


@pytest.mark.parametrize("backbone", ["strided-cnn", "small-cnn", "tiny-cifar", "fast-cifar", "mlp"])
@pytest.mark.parametrize("name", ["cnn", "rsnn"])
@torch.no_grad()
def test_intervals_hold_every_point_of_the_ball_and_are_exact_without_one(name, backbone):
    model, x = make(name, backbone, (1, 8, 8), kind="image").eval(), torch.rand(6, 1, 8, 8)
    assert torch.allclose(model.worst_outputs(propagate(model.backbone, Box(x, 0 * x)), LABELS), model(x), atol=1e-5)
    features = propagate(model.backbone, Box(x, torch.full_like(x, 0.002)))
    worst = model.loss(model.worst_outputs(features, LABELS), LABELS)
    for _ in range(10):
        points = x + 0.002 * torch.randn_like(x).sign()
        assert ((model.backbone(points) - features.middle).abs() <= features.radius + 1e-5).all()
        assert (model.loss(model(points), LABELS) <= worst).all()


def test_the_last_layer_is_folded_into_the_margins():
    model, features = make("cnn"), Box(torch.rand(6, 128), torch.rand(6, 128))
    worst = model.worst_outputs(features, LABELS)
    for row, label in enumerate(LABELS):
        towards = (model.head.weight - model.head.weight[label]).sign()
        corners = model.head(features.middle[row] + towards * features.radius[row])
        assert torch.allclose(worst[row] - worst[row, label], corners.diagonal() - corners[:, label], atol=1e-5)


@pytest.mark.parametrize(("name", "score"), [("edl", "vacuity"), ("rsnn", "credal_width"), ("cnn", "entropy")])
def test_the_outlier_loss_is_least_where_the_model_knows_nothing(name, score):
    model = make(name)
    raw = torch.randn(6, model(torch.zeros(1, 1, 1, 4)).shape[1], requires_grad=True)
    optimiser = torch.optim.Adam([raw], 0.1)
    for step in range(200):
        optimiser.zero_grad()
        optimiser.param_groups[0]["lr"] = 0.5 * (1 - step / 200)
        model.outlier_loss(raw).sum().backward()
        optimiser.step()
    assert torch.allclose(
        model.uncertainty(raw)[score], torch.tensor(np.log(3) if name == "cnn" else 1.0).float(), atol=0.02
    )


def test_made_outliers_keep_the_range_and_lose_the_content():
    x, generator = load_digits().test[:64].images().float(), torch.Generator().manual_seed(0)
    x = x / x.max()
    noise = blurred_noise(x, generator)
    assert noise.shape == x.shape and 0 <= noise.min() < noise.max() <= 1
    assert abs(np.corrcoef(noise.flatten(), x.flatten())[0, 1]) < 0.15
    rows = shuffled_columns(x, generator)
    assert torch.equal(rows.sort(0).values, x.sort(0).values) and not torch.equal(rows, x)


@pytest.mark.parametrize("name", ["bnn+pgd", "mc-dropout+pgd", "epinet+pgd"])
def test_a_random_model_is_attacked_on_a_fresh_draw_at_each_step(name):
    model, seeds = make(name), []
    batch = batch_of(lambda points, draws=(): seeds.extend(draws) or model(points, draws), torch.randn(6, 1, 1, 4))
    model.training_loss(batch).backward()
    assert len(set(seeds)) == len(seeds) == 7 and all(seed % 2 for seed in seeds)


def test_every_competitor_trains_with_every_method_or_says_why_not():
    refused = set()
    for plain in (
        name for name, kind in COMPETITORS.items() if not kind.methods and not kind.parts(kind.options_type())
    ):
        for name in (f"{plain}+{method}" for method in (*METHODS, "ibp+acet")):
            if (model := make(name)).why_untrainable():
                refused.add(name)
                continue
            batch = replace(batch_of(model.train(), torch.randn(6, 1, 1, 4)), outliers=torch.randn(6, 1, 1, 4))
            model.training_loss(batch).backward()
            assert all(one.grad.isfinite().all() for one in model.parameters() if one.requires_grad), name
    assert refused == {
        f"{plain}+{method}"
        for plain in ("bnn", "epinet", "mc-dropout", "edl-prototype")
        for method in ("ibp", "ibp+acet")
    }


def test_the_best_epoch_after_the_ramp_is_kept_even_across_a_kill():
    data, accuracies = load_digits(), [1.0, 0.2, 0.6, 0.4, 0.1]
    train, validation = data.for_training(64)

    def start():
        model = make("cnn+fast", shape=(1, 8, 8), classes=10, kind="image")
        model.validation = lambda: Validation(
            "score", lambda batch: torch.arange(len(batch.x)) < accuracies[batch.course.epoch - 1] * len(batch.x), 0.3
        )
        return Trainer(model, train, Recipe(5, 32, 0.01, 0, 0, "none"), 0, Batcher(512), data.domain, None, validation)

    whole, resumed = start(), start()
    states = [{name: value.clone() for name, value in whole.state().items()} for _ in whole.epochs("whole")]
    resumed.resume(states[3])
    assert len(list(resumed.epochs("resumed"))) == 1
    for trainer in (whole, resumed):
        assert all(torch.equal(value, states[2][f"model/{name}"]) for name, value in trainer.model.state_dict().items())
        assert (5, "kept_epoch", 3) in trainer.course.notes()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--model cnn,bnn+ibp", "a random model has no bounds"),
        ("--model cnn,ensemble+ibp --backbone resnet18", "no intervals for a ResNet"),
        ("--model cnn+ibp --option cnn+ibp.norm=l2", "only L∞"),
        ("--model cnn+pgd --option cnn+pgd.eps=8", "write 8/255"),
        ("--model cnn+acet+pgd", "pgd cannot follow cnn+acet"),
        ("--model cnn-adv+trades", "trained by pgd already"),
        ("--model rsnn+trade", "trades"),
        ("--model rsnn+pgd+smoothing", "certify --model rsnn+pgd --norm l2 --smoothing"),
        ("--model cnn+fast --option cnn+fast.steps=3", "options.cnn+fast.steps"),
        ("--model cnn+fast --option eps=3", "MODEL.NAME=VALUE"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_trains(cli, flags, reason):
    printed = cli("train", *flags.split(), "--out", "out", status=2)
    assert reason in " ".join(printed.split()) and not Path("out/store/checkpoints").exists()


def test_parts_inherit_the_method_and_its_options_and_a_model_those_of_its_plain_form():
    options = {"ensemble": {"members": 2}, "ensemble+fast": {"eps": 0.25}, "lb-bnn+fast": {"eps": 0.05}}
    rsbench.train(model="ensemble+fast,lb-bnn+fast,cnn+fast", out="out", options=options, **TINY)
    cards = [pd.read_json(path, typ="series") for path in Path("out/store/checkpoints").glob("*.json")]
    found = [(card["name"], card["options"]["eps"] or 0) for card in cards if card["competitor"] == "cnn+fast"]
    assert sorted(found) == [("cnn+fast", 0), ("cnn+fast", 0.05), ("ensemble+fast", 0.25), ("ensemble+fast", 0.25)]
    assert len(rsbench.load_model("out", "ensemble+fast").members) == 2
    assert set(pd.read_csv("out/training.csv")["metric"]) == {"robust_validation_accuracy", "kept_epoch"}


def test_a_users_competitor_takes_any_method_unless_their_options_clash():
    Path("mine.py").write_text(
        "import rsbench\n"
        "class Steps(rsbench.Options):\n    steps: int = 1\n"
        "class Mine(rsbench.HeadOnBackbone):\n    name, options_type = 'mine', Steps\n"
    )
    rsbench.train(competitor="mine.py", model="mine+ibp+acet", out="out", **TINY)
    assert rsbench.load_model("out", "mine+ibp+acet").methods == ("ibp", "acet")
    with pytest.raises(rsbench.InputError, match="mine has an option 'steps', and so does pgd"):
        rsbench.train(model="mine+pgd", out="out")


@pytest.mark.slow
def test_the_command_in_the_audits_advice_trains_a_model_that_is_robust(cli):
    settings = TINY | {"epochs": 25, "train_limit": 1000, "learning_rate": 0.01, "limit": 80, "eps": 0.15, "sets": 5}
    audit = rsbench.audit(model="rsnn", out="out", options={"rsnn": {"clipped": False}}, effort="quick", **settings)
    command = str(audit).splitlines()[len(str(replace(audit, notes=())).splitlines()) - 1].strip()
    assert audit.verdicts["remedy"][0].endswith(command)
    cli(*shlex.split(command)[1:], "--skip", "uncertainty", "--attack", "adaptive", "--effort", "quick")
    robust = pd.read_csv("runs/robust/verdicts.csv").iloc[0]
    assert (
        robust["corrected_accuracy"] > audit.verdicts["corrected_accuracy"][0] + 0.2
        and "rsbench" not in robust["remedy"]
    )
    options = rsbench.load_model("runs/robust", "rsnn+pgd").options
    assert options.eps == 0.15 and not options.clipped


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rsnn+ibp", "edl+ibp"])
def test_training_on_intervals_gives_a_model_that_certify_proves(name):
    settings = {"backbone": "strided-cnn", "epochs": 40, "train_batch_size": 32, "learning_rate": 0.005, "sets": 5}
    found = rsbench.certify(model=name, method="confusion", eps=0.08, limit=40, timeout=1, out="out", **settings)
    assert found.certified.query("eps > 0")["certified"].item() >= 26


@pytest.mark.slow
def test_acet_keeps_outliers_apart_under_attack():
    np.savez("blots.npz", x=np.random.RandomState(0).rand(100, 8, 8).astype("float32") ** 2)
    settings = {"backbone": "mlp", "epochs": 30, "learning_rate": 0.005, "ood": "blots.npz", "score": "vacuity"}
    found = rsbench.uncertainty(model="edl+fast,edl+fast+acet", eps="0,0.1", limit=100, out="out", **settings)
    auroc = found.ood.query("eps > 0").set_index("model")["auroc"]
    assert auroc["edl+fast+acet"] > max(0.9, auroc["edl+fast"])
