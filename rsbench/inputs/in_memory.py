"""A model and data that are passed from Python, as a handle and a dataset."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.attacks.deployed import DeployedModel
from rsbench.config.settings import Settings, take_objects
from rsbench.core.compute import batcher_for, device_of, resolve_device
from rsbench.core.deadline import QueryBudget
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.focal_sets import FocalSets
from rsbench.core.rejection import scores_to_reject_by
from rsbench.core.texts import are_texts
from rsbench.data.bounds import with_domain
from rsbench.data.dataset import Dataset
from rsbench.data.elements import dataset_of
from rsbench.data.loaders import is_loader
from rsbench.data.unlabelled import OODSet, fitted
from rsbench.inputs.external import spec_of
from rsbench.inputs.given import Given
from rsbench.inputs.handles import ModelHandle, from_module
from rsbench.inputs.references import own_validation
from rsbench.inputs.scores import score_names, users_scores
from rsbench.models.external.adapters import FromEstimator, FromFunction, as_module
from rsbench.models.external.modes import borrowed
from rsbench.models.external.spec import ModelSpec
from rsbench.models.external.text import FromTransformers
from rsbench.tasks import TASKS, ElementTask
from rsbench.uq.metrics import threshold

NO_SETTINGS = ("name", "surrogate", "device", "standardised", "validation", "train")
"""Keywords that are objects here, and so are no part of the settings."""


@dataclass(frozen=True)
class InMemory:
    model: ModelHandle
    surrogate: ModelHandle | None
    ood: list[OODSet]
    device: torch.device
    given: Given
    keeps_examples: bool


class Passed:
    """Making one takes all that is no setting out of the ``keywords``."""

    def __init__(self, model: Any, x: Any, y: Any, keywords: dict[str, Any]) -> None:
        if is_loader(x) and y is not None:
            raise InputError("A loader has its own labels. Leave y out, and pass ε as eps=...")
        self.module, self.x, self.y = as_module(model), x, y
        self.own, ood = {name: keywords.pop(name, None) for name in NO_SETTINGS}, keywords.get("ood")
        self.name = self.own["name"] or (model if inspect.isroutine(model) else type(model)).__name__.strip("<>")
        is_in_memory = isinstance(ood, Tensor | np.ndarray | pd.DataFrame | Mapping) or is_loader(ood)
        if are_texts(x):
            is_in_memory, keywords["text"], keywords["target"] = ood is not None, "x", "y"
        ood = keywords.pop("ood") if is_in_memory else {}
        self.ood = ood if isinstance(ood, Mapping) else {"ood": ood}
        self.named = take_objects(keywords)
        self.objects, self.device = _objects(keywords), _device(self.module, x, self.own["device"])

    @property
    def takes_tensors(self) -> bool:
        return not isinstance(self.module, FromFunction) or self.module.form == "tensor"

    @contextlib.contextmanager
    def opened(self, settings: Settings, command: str, budget: QueryBudget | None = None) -> Iterator[InMemory]:
        """Afterwards the model is as it was, and a loader's samples are gone from the disk."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            module, x, objects = self.module, self.x, dict(self.objects)
            classes, columns = (module.classes, module.columns) if isinstance(module, FromEstimator) else ((), ())
            if isinstance(module, FromTransformers) and are_texts(self.y):
                classes = module.classes
            columns = [*x.columns] if isinstance(x, pd.DataFrame) else columns
            given = Given(settings, bool(self.own["standardised"]), np.asarray(classes), columns, stack)
            dataset = self._dataset(given)
            ood = []
            for name, one in self.ood.items():
                split = given.unlabelled(name := str(name), one, settings.limit)
                is_image = dataset.kind == "image"
                ood.append(OODSet(name, split) if dataset.fits(split) else fitted(name, split, dataset.shape, is_image))

            def enter(label: str, one: nn.Module, spec: ModelSpec) -> ModelHandle:
                if self.own["device"] and [*one.parameters(), *one.buffers()]:
                    stack.callback(one.to, device_of(one))
                    one.to(self.device)
                if device_of(one).type != self.device.type and [*one.parameters()]:
                    raise InputError(f"The model is on {self.device}, and {label} on {device_of(one)}. Move one.")
                stack.enter_context(borrowed(one))
                spec = replace(spec, channels_last=given.channels_last or None)
                return from_module(label, one, spec, type(one).__qualname__, dataset, self.device)

            spec = replace(
                spec_of(
                    settings, dataset, None, settings.score, users_scores(settings.score, self.named.get("scores"))
                ),
                budget=budget,
                max_tokens=settings.max_tokens,
                **objects,
            )
            handle = enter(self.name, module, spec)
            may_reject = command != "uncertainty" and not dataset.target_shape
            if may_reject and spec.reject_above is None and (settings.score or dataset.validation):
                by = next(iter(score_names(settings.score)), None)
                limit = _fitted_limit(settings, handle, by, self.device)
                calls, handle = handle.calls, enter(self.name, module, replace(spec, reject_by=by, reject_above=limit))
                handle.calls.forwards += calls.forwards
            other, bare = self.own["surrogate"], ModelSpec(is_array=spec.is_array, given=spec.given, layout=spec.layout)
            surrogate = None if other is None else enter("the surrogate", as_module(other), bare)
            yield InMemory(
                handle, surrogate, ood, self.device, given, command == "attack" and may_reject and not is_loader(x)
            )

    def _dataset(self, given: Given) -> Dataset:
        settings, x, rules = given.settings, self.x, given.settings.row_rules(self.named.get("valid"))
        if isinstance(TASKS[settings.task], ElementTask):
            splits = {"test": x if is_loader(x) else (x, self.y), "validation": self.own["validation"]}
            sources = {role: given.source(role, one, settings.limit) for role, one in splits.items() if one is not None}
            dataset = dataset_of("tensors", sources, settings.task, settings.ignore_label)
            dataset = replace(dataset, kind="array") if settings.bounds or len(dataset.shape) != 3 else dataset
            return with_domain(dataset, settings.bounds, settings.fixed, rules)
        pairs = {role: self.own[role] for role in ("train", "validation") if isinstance(self.own[role], tuple | list)}
        given.read_layout(x, {f"{role}[0]": pair[0] for role, pair in pairs.items() if pair} | dict(self.ood), rules)
        test = given.split("test", x if is_loader(x) else (x, self.y), settings.limit)
        train, validation = (
            None if self.own[role] is None else given.split(role, self.own[role]) for role in ("train", "validation")
        )
        dataset = Dataset("tensors", test, train, validation, tuple(map(str, given.classes)) or None)
        dataset = replace(dataset, kind="array") if settings.bounds or len(dataset.shape) != 3 else dataset
        dataset = replace(dataset, name="texts", kind="text") if settings.text else dataset
        dataset = replace(dataset, layout=given.layout, given_values=given.values)
        return with_domain(
            dataset, settings.bounds, settings.fixed, rules, settings.lexicon(self.named.get("synonyms"))
        )


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    """What the command line takes as files, Python may pass as it is. These leave the ``settings``."""
    sets, found = settings.get("focal_sets"), dict[str, Any]()
    if isinstance(sets, FocalSets | list | tuple):
        del settings["focal_sets"]
        found["focal_sets"] = sets.sets if isinstance(sets, FocalSets) else tuple(map(tuple, sets))
    if callable(settings.get("loss")):
        found["loss"] = settings.pop("loss")
    return found


def _device(module: nn.Module, x: Any, asked: Any) -> torch.device:
    """By default that of the weights. A function has none, and runs where its inputs are."""
    if asked is None:
        return x.device if isinstance(module, FromFunction) and isinstance(x, Tensor) else device_of(module)
    try:
        return resolve_device("auto") if asked == "auto" else torch.device(asked)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device cannot be {asked!r} ({summary(error)}).") from error


@torch.no_grad()
def _fitted_limit(settings: Settings, handle: ModelHandle, name: str | None, device: torch.device) -> float:
    """The score up to which the share ``accept`` of the validation samples is accepted."""
    if (validation := own_validation(settings, handle.dataset, settings.limit, None)) is None:
        raise InputError("A score rejects by a threshold. Pass reject_above=U, or validation=(x, y) to fit one on.")
    model = DeployedModel(handle.load(), settings.draws, batcher_for(settings.batch_size, device))
    scores = scores_to_reject_by(model.model, validation.map(model.outputs, device, model.batcher))
    if (name := name or next(iter(getattr(model.model, "own_scores", ())), "entropy")) not in scores:
        raise unknown("score to reject by", name, scores)
    return float(threshold(scores[name].cpu().numpy(), settings.accept))
