"""``timm:NAME`` and ``hf:NAME``, with the preprocessing that their own configs give."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.data.pictures import Framing
from rsbench.data.tokens import from_hub
from rsbench.models.backbones import timm_model
from rsbench.models.external.loaders.base import Built, Loader
from rsbench.models.external.text import FromTransformers
from rsbench.models.external.weights import ADAPTER_CONFIG, IS_AN_ADAPTER

_COLOUR = (200, 100, 50)


class _Hub(Loader):
    def matches(self, spec: str) -> bool:
        return spec.startswith(self.form.removesuffix("NAME"))

    def row_name(self, spec: str) -> str:
        hub, _, name = spec.partition(":")
        return f"{hub}:{Path(name).name}" if Path(name).is_absolute() else spec


class Timm(_Hub):
    form, summary = "timm:NAME", "A pretrained image classifier from timm"

    def load(self, spec: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
        return _from_timm(spec.partition(":")[2], pretrained, arguments)


class HuggingFace(_Hub):
    form, summary = "hf:NAME", "A pretrained image or text classifier from Hugging Face"

    def anchored(self, spec: str, absolute: Callable[[str], str]) -> str:
        return f"hf:{folder}" if Path(folder := absolute(spec.partition(":")[2])).is_dir() else spec

    def load(self, spec: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
        return _from_hugging_face(spec.partition(":")[2], pretrained, arguments)


def timm_framing(name: str, config: dict[str, Any]) -> Framing:
    from timm.data import create_transform, resolve_data_config

    resolved = resolve_data_config(pretrained_cfg=config)
    transform = create_transform(**resolved, normalize=False)
    channels, *size = resolved["input_size"]
    details = ", ".join(f"{key} {resolved[key]}" for key in ("crop_pct", "crop_mode", "interpolation"))
    words = f"brought to {size[0]}×{size[1]} as timm does for {name} ({details})"
    return Framing(words, tuple(size), lambda image: transform(image).permute(1, 2, 0), channels)


def _from_timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    module = timm_model(name, pretrained=pretrained, **arguments)
    config = dict(getattr(module, "pretrained_cfg", {}))
    if pretrained and arguments.get("num_classes", config.get("num_classes")) != config.get("num_classes"):
        raise InputError(f"With other num_classes, timm:{name} gets an untrained head. Give its weights.")
    channels, *size = config["input_size"]
    size = np.broadcast_to(arguments.get("img_size", size), 2).tolist()
    config["input_size"] = (arguments.get("in_chans", channels), *size)
    mean, std = (config[key] if len(config[key]) == config["input_size"][0] else None for key in ("mean", "std"))
    framing = timm_framing(name, config | {"mean": mean or (0,), "std": std or (1,)})
    return Built(module, f"timm:{name}", mean, std, framing, tuple(config.get("label_names") or ()))


def _from_hugging_face(name: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    """``name`` is a repository or a folder. Its own code is never run."""
    if (Path(name) / ADAPTER_CONFIG).is_file() and not (Path(name) / "config.json").is_file():
        raise InputError(f"{name} {IS_AN_ADAPTER}")
    config, transformers = from_hub("AutoConfig", name), import_extra("transformers", "hf")
    if any(one.endswith("ForSemanticSegmentation") for one in config.architectures or ()):
        processor = from_hub("AutoImageProcessor", name)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
        return Built(_classifier("SemanticSegmentation", name, pretrained, arguments), f"hf:{name}", (*mean,), (*std,))
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return _of_images(name, _classifier("ImageClassification", name, pretrained, arguments))
    module = FromTransformers(
        _classifier("SequenceClassification", name, pretrained, arguments), from_hub("AutoTokenizer", name)
    )
    return Built(module, f"hf:{name}", class_names=tuple(module.classes.tolist()))


def _classifier(of: str, name: str, pretrained: bool, arguments: dict[str, Any]) -> Any:
    module, loading = from_hub(f"AutoModelFor{of}", name, **arguments, output_loading_info=True)
    if not arguments.keys() & {"dtype", "torch_dtype"}:
        module.float()  # transformers keeps the type in which it was saved
    misfits = [key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]]
    if pretrained and (missing := sorted([*loading["missing_keys"], *misfits])):
        raise InputError(f"hf:{name} has no trained weights for {missing[0]}. Choose a model with a classifier.")
    return module


def _of_images(name: str, module: Any) -> Built:
    processor = from_hub("AutoImageProcessor", name)

    def frame(image: Image.Image) -> torch.Tensor:
        pixels = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
        return pixels.float().round().clamp(0, 255).byte().permute(1, 2, 0)

    wide, tall = (Image.new("RGB", size, _COLOUR) for size in ((90, 60), (60, 90)))
    try:
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
        framed, fed = frame(wide), processor(wide, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
        expected = (torch.tensor(_COLOUR) / 255 - torch.tensor(mean)) / torch.tensor(std)
        if frame(tall).shape != framed.shape or not torch.allclose(fed, expected.expand_as(fed), atol=0.03):
            raise ValueError("it gives other pixels")
    except Exception as error:  # each processor has code of its own
        raise InputError(
            f"The image processor of hf:{name} does more than resize, crop and standardise ({summary(error)}). Write "
            "a factory that does its steps inside the model. A timm repository loads as timm:hf-hub:ORG/NAME."
        ) from error
    config, (height, width) = processor.to_dict(), framed.shape[:2]
    details = ", ".join(
        f"{key} {config[key]}" for key in ("size", "crop_size", "crop_pct", "resample") if key in config
    )
    framing = Framing(
        f"brought to {height}×{width} as {type(processor).__name__} does ({details})", (height, width), frame, 3
    )
    labels = module.config.id2label
    return Built(module, f"hf:{name}", tuple(mean), tuple(std), framing, tuple(labels[k] for k in sorted(labels)))
