"""The attack, audit and uncertainty stages for a module and two tensors that are already in memory."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rsbench.config.request import Request
from rsbench.core.compute import device_of
from rsbench.core.errors import InputError, unknown
from rsbench.core.focal_sets import FocalSets
from rsbench.data.arrays import checked_images, checked_labels
from rsbench.data.dataset import Dataset, Split
from rsbench.data.unlabelled import fitted, without_labels
from rsbench.models.external.modes import borrowed
from rsbench.models.external.spec import ModelSpec
from rsbench.stages.command import run_here
from rsbench.stages.context import Context
from rsbench.stages.external import spec_of
from rsbench.stages.handles import ModelHandle, from_module

Array = Tensor | np.ndarray
_SHARED = (
    *("name", "out", "norm", "effort", "draws", "seeds", "limit", "batch_size", "shard_size", "save_adversarial"),
    *("mean", "std", "input_size", "output", "output_key", "focal_sets", "threshold", "loss", "expect_clean"),
)
_KEYWORDS = {
    "attack": ("attack", "steps", "queries", "surrogate"),
    "audit": ("steps", "queries", "surrogate"),
    "uncertainty": ("ood", "validation", "train", "data_root", "score", "accept", "coverage", "tau", "joint_weights"),
}


def run_in_memory(command: str, model: nn.Module, x: Array, y: Array, eps: Any, **settings: Any) -> Any:
    for keyword in settings.keys() - {*_SHARED, *_KEYWORDS[command]}:
        raise unknown("keyword", keyword, (*_KEYWORDS[command], *_SHARED))
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    name, out, surrogate = (settings.pop(keyword, None) for keyword in ("name", "out", "surrogate"))
    if settings.get("save_adversarial") and out is None:
        raise InputError("save_adversarial needs a folder to save into. Pass out=...")
    more = {role: _split(role, pair) for role in ("validation", "train") if (pair := settings.pop(role, None))}
    dataset = Dataset("tensors", _split("test", (x, y)), more.get("train"), more.get("validation"))
    ood = settings.pop("ood") if isinstance(settings.get("ood"), Array | Mapping) else {}
    objects, device = _objects(settings), device_of(model)
    given = {key: value for key, value in settings.items() if key not in objects}
    given |= {"eps": eps.tolist() if isinstance(eps, Array) else eps, "data": dataset.name, "device": device.type}
    given |= {"audit_limit": given.get("limit")} if command == "audit" else {}
    with contextlib.ExitStack() as stack:
        request = Request(given, Path(out or stack.enter_context(tempfile.TemporaryDirectory())), None, forget=True)
        context = Context(command, request)
        context.data, context.device, context.competitors = dataset, device, []
        context.in_memory, context.publishes = True, out is not None
        sets = ood.items() if isinstance(ood, Mapping) else [("ood", ood)]
        context.ood = [fitted(str(key), without_labels(_images(images, key)), dataset.shape) for key, images in sets]

        def enter(label: str, module: nn.Module, spec: ModelSpec) -> ModelHandle:
            if device_of(module).type != device.type and [*module.parameters()]:
                raise InputError(f"The model is on {device}, and {label} on {device_of(module)}. Move one of them.")
            stack.enter_context(borrowed(module))
            return from_module(label, module, spec, type(module).__qualname__, dataset, device)

        stack.enter_context(torch.inference_mode(False))
        handle = enter(name or type(model).__name__, model, replace(spec_of(request.settings, dataset), **objects))
        context.externals = [replace(handle, seed=seed) for seed in request.settings.seeds]
        context.external_surrogate = None if surrogate is None else enter("the surrogate", surrogate, ModelSpec())
        return run_here(context, remember=False)


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    """What the command line takes as files, Python may pass as it is."""
    sets, found = settings.get("focal_sets"), {}
    if isinstance(sets, FocalSets | list | tuple):
        found["focal_sets"] = sets.sets if isinstance(sets, FocalSets) else tuple(map(tuple, sets))
    return found | ({"loss": settings["loss"]} if callable(settings.get("loss")) else {})


def _array(values: Array) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _images(x: Array, name: str) -> Tensor:
    pixels = _array(x)
    if pixels.ndim != 4 and pixels.size:
        raise InputError(f"{name} has shape {pixels.shape}. Pass 2-D images as (n, C, H, W), not 3-D volumes.")
    return checked_images(pixels, name)


def _split(role: str, pair: tuple[Array, Array]) -> Split:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"Pass {role} as a pair: (images, labels).")
    x, y = ("x", "y") if role == "test" else (f"{role}[0]", f"{role}[1]")
    labels, images = checked_labels(_array(pair[1]), y), _images(pair[0], x)
    if len(images) != len(labels):
        raise InputError(f"{x} has shape {tuple(images.shape)} and {y} {tuple(labels.shape)}. Pass a label an image.")
    return Split(np.arange(len(labels)), labels, lambda rows: images[rows].contiguous())
