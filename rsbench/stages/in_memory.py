"""The attack, audit, uncertainty and certify stages for a model and data that are already in memory."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.libraries.own import FROM_PYTHON
from rsbench.config.fields import plain
from rsbench.config.request import Request
from rsbench.core.compute import device_of, resolve_device
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.focal_sets import FocalSets
from rsbench.core.rejection import scores_to_reject_by
from rsbench.data.bounds import with_domain
from rsbench.data.dataset import Dataset, as_pixels
from rsbench.data.loaders import is_loader
from rsbench.data.unlabelled import OODSet, fitted
from rsbench.models.external.adapters import FromEstimator, FromFunction, as_module
from rsbench.models.external.modes import borrowed
from rsbench.models.external.spec import ModelSpec
from rsbench.report.results import Results
from rsbench.stages.attack import AttackStage
from rsbench.stages.command import run_here
from rsbench.stages.context import Context
from rsbench.stages.examples import gathered
from rsbench.stages.external import score_names, spec_of
from rsbench.stages.given import Given
from rsbench.stages.handles import ModelHandle, from_module
from rsbench.stages.references import own_validation
from rsbench.uq.metrics import threshold

_SHARED = (
    *("name", "out", "norm", "effort", "draws", "seeds", "limit", "batch_size", "shard_size", "save_adversarial"),
    *("mean", "std", "input_size", "output", "output_key", "focal_sets", "threshold", "loss", "expect_clean"),
    *("bounds", "fixed", "device", "standardised", "score", "reject_class", "reject_above", "validation", "accept"),
)
_ATTACKING = ("steps", "queries", "surrogate", "claimed", "time_limit")
_KEYWORDS = {
    "attack": ("attack", "toward", *_ATTACKING),
    "audit": _ATTACKING,
    "certify": ("timeout", "smoothing", "smoothing_draws"),
    "uncertainty": ("ood", "train", "data_root", "coverage", "tau", "joint_weights", "corruptions"),
}
_NO_SETTINGS = ("name", "out", "surrogate", "device", "standardised", "validation", "train")


def run_in_memory(command: str, model: Any, x: Any, y: Any, eps: Any, **settings: Any) -> Any:
    for keyword in settings.keys() - {*_SHARED, *_KEYWORDS[command]}:
        raise unknown("keyword", keyword, (*_KEYWORDS[command], *_SHARED))
    module, own = as_module(model), {keyword: settings.pop(keyword, None) for keyword in _NO_SETTINGS}
    if settings.get("save_adversarial") and own["out"] is None:
        raise InputError("save_adversarial needs a folder to save into. Pass out=...")
    if is_loader(x) and y is not None:
        raise InputError("A loader has its own labels. Leave y out, and pass ε as eps=...")
    if np.ndim(plain(settings.get("toward"))):
        raise InputError("toward takes one class, next or random, and no target for each sample.")
    ood = settings.get("ood")
    is_in_memory = isinstance(ood, Tensor | np.ndarray | pd.DataFrame | Mapping) or is_loader(ood)
    ood = settings.pop("ood") if is_in_memory else {}
    objects, device = _objects(settings), _device(module, x, own["device"])
    settings |= {"eps": eps, "data": "tensors", "device": device.type}
    settings |= {"audit_limit": settings.get("limit")} if command == "audit" else {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = Context(command, Request(settings, Path(own["out"] or scratch / "run"), None, forget=True))
        classes, columns = (module.classes, module.columns) if isinstance(module, FromEstimator) else (np.empty(0), [])
        columns = [*x.columns] if isinstance(x, pd.DataFrame) else columns
        given = Given(context.settings, bool(own["standardised"]), classes, columns, scratch)
        context.data = dataset = _dataset(given, x, y, own)
        context.device, context.competitors, context.in_memory = device, [], True
        context.publishes, context.keeps_examples = own["out"] is not None, command == "attack" and not is_loader(x)
        context.ood = [*_ood_sets(given, ood if isinstance(ood, Mapping) else {"ood": ood}, dataset)]

        def enter(label: str, one: nn.Module, spec: ModelSpec) -> ModelHandle:
            if own["device"] and [*one.parameters(), *one.buffers()]:
                stack.callback(one.to, device_of(one))
                one.to(device)
            if device_of(one).type != device.type and [*one.parameters()]:
                raise InputError(f"The model is on {device}, and {label} on {device_of(one)}. Move one of them.")
            stack.enter_context(borrowed(one))
            return from_module(label, one, spec, type(one).__qualname__, dataset, device)

        stack.enter_context(torch.inference_mode(False))
        name = own["name"] or (model.__name__ if inspect.isroutine(model) else type(model).__name__).strip("<>")
        spec = spec_of(context.settings, dataset, None, context.settings.score or (), objects.pop("score", None))
        handle = enter(name, module, spec := replace(spec, channels_last=given.channels_last or None, **objects))
        if command != "uncertainty" and spec.reject_above is None and (context.settings.score or dataset.validation):
            by = next(iter(score_names(context.settings)), None)
            handle = enter(name, module, replace(spec, reject_by=by, reject_above=_fitted_limit(context, handle, by)))
        context.externals = [replace(handle, seed=seed) for seed in context.settings.seeds]
        other, bare = (
            own["surrogate"],
            ModelSpec(is_array=spec.is_array, channels_last=spec.channels_last, given=spec.given),
        )
        context.external_surrogate = None if other is None else enter("the surrogate", as_module(other), bare)
        result = run_here(context, remember=False)
        return _with_examples(result, context, given, x) if context.keeps_examples else result


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    """What the command line takes as files, Python may pass as it is. These leave the ``settings``."""
    sets, scores, found = settings.get("focal_sets"), settings.get("score"), dict[str, Any]()
    if isinstance(sets, FocalSets | list | tuple):
        del settings["focal_sets"]
        found["focal_sets"] = sets.sets if isinstance(sets, FocalSets) else tuple(map(tuple, sets))
    if callable(settings.get("loss")):
        found["loss"] = settings.pop("loss")
    scores = [*scores] if isinstance(scores, list | tuple) else [scores]
    for place, function in ((place, one) for place, one in enumerate(scores) if callable(one)):
        if found.setdefault("score", function) is not function:
            raise InputError("score takes one function of your own.")
        scores[place] = FROM_PYTHON + (name if (name := getattr(function, "__name__", "")).isidentifier() else "score")
        settings["score"] = scores
    return found


def _device(module: nn.Module, x: Any, asked: Any) -> torch.device:
    """By default that of the weights. A function has none, and runs where its inputs are."""
    if asked is None:
        return x.device if isinstance(module, FromFunction) and isinstance(x, Tensor) else device_of(module)
    try:
        return resolve_device("auto") if asked == "auto" else torch.device(asked)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device cannot be {asked!r} ({summary(error)}).") from error


def _dataset(given: Given, x: Any, y: Any, own: Mapping[str, Any]) -> Dataset:
    settings = given.settings
    test = given.split("test", x if is_loader(x) else (x, y), settings.limit)
    train, validation = (
        None if own[role] is None else given.split(role, own[role]) for role in ("train", "validation")
    )
    dataset = Dataset("tensors", test, train, validation, tuple(map(str, given.classes)) or None)
    dataset = replace(dataset, kind="array") if settings.bounds or len(dataset.shape) != 3 else dataset
    columns = tuple(map(str, x.columns)) if isinstance(x, pd.DataFrame) else ()
    return with_domain(replace(dataset, features=columns, given_values=given.values), settings.bounds, settings.fixed)


def _ood_sets(given: Given, sets: Mapping[Any, Any], like: Dataset) -> Iterator[OODSet]:
    for name, inputs in sets.items():
        yield fitted(
            str(name), given.unlabelled(str(name), inputs, given.settings.limit), like.shape, like.kind == "image"
        )


@torch.no_grad()
def _fitted_limit(context: Context, handle: ModelHandle, name: str | None) -> float:
    """The score up to which the share ``accept`` of the validation samples is accepted."""
    if (validation := own_validation(context, context.data, context.settings.limit)) is None:
        raise InputError("A score rejects by a threshold. Pass reject_above=U, or validation=(x, y) to fit one on.")
    model = DeployedModel(handle.load(), context.settings.draws, context.batcher)
    scores = scores_to_reject_by(model.model, validation.map(model.outputs, context.device, context.batcher))
    own = getattr(model.model, "own_score", None)
    if (name := name or (own[0] if own else "entropy")) not in scores:
        raise unknown("score to reject by", name, scores)
    return float(threshold(scores[name].cpu().numpy(), context.settings.accept))


def _with_examples(result: Results, context: Context, given: Given, x: Any) -> Results:
    stage, found = AttackStage("attack", context), {}
    for slot in context.datasets():
        runner = stage.runner(*slot)
        where = context.store, runner.listed(), context.settings.norm, replace(stage.grid, domain=runner.dataset.domain)
        found[slot] = given.like(x, gathered(*where, as_pixels(runner.test.images())), runner.test.index)
    return replace(result, examples=found.__getitem__)
