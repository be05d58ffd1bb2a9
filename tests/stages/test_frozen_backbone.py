"""Training on a frozen backbone's stored features."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from toys import COMPETITORS

import rsbench
from rsbench import InputError
from rsbench.models.backbones import Backbone
from rsbench.runners.stored_features import StoredFeatures

FROZEN = {"backbone": "timm:test_resnet", "pretrained": True, "freeze_backbone": True, "dense": [32, 16]}
FROZEN |= {"train_limit": 200, "limit": 12, "epochs": 20, "learning_rate": 0.01, "method": "confusion", "out": "out"}


@pytest.fixture(autouse=True)
def weights(monkeypatch):
    """Random ones stand in for those that would be downloaded."""
    timm = pytest.importorskip("timm")
    create, state = timm.create_model, timm.create_model("test_resnet", num_classes=0, in_chans=1).state_dict()

    def offline(name, pretrained=False, **arguments):
        model = create(name, **arguments)
        if pretrained:
            model.load_state_dict(state)
        return model

    monkeypatch.setattr(timm, "create_model", offline)
    return state


def test_features_are_extracted_once_also_after_a_kill_and_the_backbone_stays(weights, monkeypatch):
    extract, counts = StoredFeatures._extract, []

    def counted(self, images):
        counts.append(len(images))
        if len(counts) == 2:
            raise KeyboardInterrupt
        return extract(self, images)

    monkeypatch.setattr(StoredFeatures, "_extract", counted)
    monkeypatch.setattr("rsbench.runners.stored_features._AT_ONCE", 100)
    settings = FROZEN | {"model": "cnn,rsnn", "seeds": [0, 1], "epochs": 1}
    with pytest.raises(KeyboardInterrupt):
        rsbench.train(**settings)
    rsbench.train(**settings)
    assert len(counts) - 1 == len([*Path("out/store/features").rglob("*.json")])
    assert sum(counts) - counts[1] == 200 + 143 + 12  # training, validation and test images
    backbone = rsbench.load_model("out", "rsnn", 1).backbone
    assert backbone.width == 16
    assert all(torch.equal(value, weights[name]) for name, value in backbone.net.state_dict().items())


def test_training_on_features_gives_the_model_that_images_give(digits, monkeypatch):
    settings = FROZEN | {"model": "cnn", "epochs": 2, "optimiser": "sgd", "label_noise": 0.2}
    rsbench.train(**settings)
    monkeypatch.setattr("rsbench.models.competitors.cnn.CNN.trains_on_pixels", True)
    rsbench.train(**settings | {"out": "pixels"})
    stored, direct = (rsbench.load_model(out, "cnn")(digits[0]) for out in ("out", "pixels"))
    torch.testing.assert_close(stored, direct, atol=1e-4, rtol=0)


@pytest.mark.parametrize("score", ["entropy,mahalanobis", "odin"])
def test_clean_scores_from_stored_features_are_those_of_the_pixels(monkeypatch, score):
    settings = FROZEN | {"model": "cnn", "epochs": 2, "score": score, "eps": 0}
    stored = rsbench.uncertainty(**settings)
    monkeypatch.setattr("rsbench.runners.attacks.AttackRunner.for_clean_pass", lambda _, split: split)
    direct = rsbench.uncertainty(**settings | {"out": "pixels"})
    pd.testing.assert_frame_equal(stored.calibration, direct.calibration, atol=1e-4)
    pd.testing.assert_frame_equal(stored.ood, direct.ood, atol=1e-4)


def test_a_frozen_transformer_runs_at_the_size_that_is_asked_for():
    frozen, learning = (Backbone("timm:test_vit", (3, 8, 8), 32, frozen=frozen) for frozen in (True, False))
    assert frozen.net.patch_embed.img_size == (32, 32) and frozen.resize.mode == "bicubic"
    assert learning.net[1].patch_embed.img_size == (160, 160) and learning.resize.mode == "bilinear"


@pytest.mark.slow
def test_every_kind_of_competitor_is_attacked_through_the_backbone_to_the_pixels(digits):
    models = [*COMPETITORS, "mc-dropout", "temperature", "cnn-adv"]
    settings = FROZEN | {"model": models, "eps": "0,0.5", "attack": "margin", "draws": 2, "save_adversarial": True}
    assert "features" in str(rsbench.estimate("attack", **settings))
    rsbench.attack(**settings)
    for model in models:
        x = digits[0][:4].clone().requires_grad_()
        assert torch.autograd.grad(rsbench.load_model("out", model)(x, [1]).sum(), x)[0].any(), model
    assert rsbench.verify("out").ok and "features" not in str(rsbench.estimate("attack", **settings))


def test_dense_layers_go_on_any_backbone():
    assert Backbone("mlp", (1, 8, 8), dense=(20, 7))(torch.rand(3, 1, 8, 8)).shape == (3, 7)


@pytest.mark.parametrize(
    ("change", "cause"), [({"pretrained": False}, "`pretrained`"), ({"augment": "shift"}, "rules out `augment`")]
)
def test_what_cannot_go_with_it_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        rsbench.train(**FROZEN | change)


def test_active_learning_extracts_each_feature_once(monkeypatch):
    extract, counts = StoredFeatures._extract, []
    monkeypatch.setattr(StoredFeatures, "_extract", lambda self, x: counts.append(len(x)) or extract(self, x))
    rsbench.active(**FROZEN | {"epochs": 1}, budget=30, model="rsnn,edl", strategy="entropy+diverse")
    assert counts == [200, 12]
