"""Models of timm and transformers, made here with random weights."""

import json
from pathlib import Path

import pytest
import torch

from rsbench import InputError
from rsbench.models.external.loaders import build

pytestmark = pytest.mark.slow


@pytest.fixture
def transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=4)
    transformers.ResNetForImageClassification(config).bfloat16().save_pretrained("tiny")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("tiny")
    return transformers


def test_weights_saved_in_bfloat16_run_in_float32_and_an_untrained_head_is_refused(transformers):
    assert {weight.dtype for weight in build("hf:tiny", True).module.parameters()} == {torch.float32}
    with pytest.raises(InputError, match="no trained weights for classifier"):
        build("hf:tiny", True, {"num_labels": 3, "ignore_mismatched_sizes": True})


def test_a_processor_that_does_more_is_refused_with_its_error(transformers):
    transformers.EfficientNetImageProcessor().save_pretrained("tiny")
    with pytest.raises(InputError, match=r"does more than resize, crop and standardise \(.+\)"):
        build("hf:tiny", True)


def test_timm_loads_a_fine_tuned_model_from_a_folder():
    timm = pytest.importorskip("timm")
    tuned = timm.create_model("test_resnet", num_classes=3)
    timm.models._hub.save_for_hf(tuned, "tuned", safe_serialization=True)
    assert json.loads(Path("tuned/config.json").read_text())["num_classes"] == 3
    assert torch.equal(build("timm:local-dir:tuned", True).module.fc.weight, tuned.fc.weight)


def test_the_advice_for_a_failed_download_names_the_repository_with_its_tag(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", lambda *_, **__: 1 / 0)
    with pytest.raises(InputError, match=r"hf download timm/resnet18\.a1_in1k"):
        build("timm:resnet18", True)
