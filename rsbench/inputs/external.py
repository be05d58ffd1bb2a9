"""The users' own models of a run: from the flags and ``[[models]]`` to handles, each with its view of the data."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from rsbench.config.sections import ExternalModelConfig, ImageFiles, InputsAndOutputs
from rsbench.config.settings import FOR_ONE_MODEL, Settings
from rsbench.core.deadline import QueryBudget
from rsbench.core.errors import InputError
from rsbench.core.user_code import load_function
from rsbench.data.dataset import Columns, Dataset, View
from rsbench.data.lists import relabelled
from rsbench.data.names import are_numbers, class_places
from rsbench.data.pictures import Framing, PixelFormat, resized_and_cropped
from rsbench.inputs.handles import ModelHandle, from_module
from rsbench.inputs.scores import Functions, score_name
from rsbench.models.backbones import TEXT_ENCODER, TEXT_TOKENS
from rsbench.models.external.adapters import FromEstimator
from rsbench.models.external.loaders import build, row_name
from rsbench.models.external.loaders.base import Built
from rsbench.models.external.spec import ModelSpec
from rsbench.models.external.weights import load_weights
from rsbench.storage.focal_file import output_sets
from rsbench.training.registry import Registry
from rsbench.uq.scores.own import reads_features

log = logging.getLogger(__name__)


def configs_of(settings: Settings, registry: Registry) -> list[ExternalModelConfig]:
    """Those of ``--model``, then the listed ones: all, unless ``--model`` names some."""
    listed = [config.model_copy(update={"name": config.name or row_name(config.factory)}) for config in settings.models]
    asked, known = settings.model or (), {config.name for config in listed}
    specs = [spec for spec in asked if spec not in registry and spec not in known]
    given = {name: getattr(settings, name) for name in FOR_ONE_MODEL if getattr(settings, name) is not None}
    if len(specs) != 1 and (setting := next(iter(given), "")):
        raise InputError(
            f"--{setting.replace('_', '-')} serves exactly one model of your own, and --model names {len(specs)}. "
            "Give one as FILE.py:factory, or list each with its settings under [[models]] in a settings file."
        )
    configs = [ExternalModelConfig(name=row_name(spec), factory=spec, **given) for spec in specs]
    rows = [*(name for name in asked if name in registry), *(config.name for config in (*configs, *listed))]
    for name, count in Counter(rows).items():
        if count > 1:
            raise InputError(f"Two models would share the row {name!r}. Give them different names.")
    return configs + ([config for config in listed if config.name in asked] or listed)


def checkpoints_of(config: ExternalModelConfig, settings: Settings) -> dict[str | None, tuple[int, ...]]:
    """The seeds of each weights file. A single one serves every seed; several get one each."""
    files = config.weights
    if len(files) < 2:
        return {files[0] if files else None: settings.seeds}
    seeds = settings.seeds if "seeds" in settings.model_fields_set else range(len(files))
    if len(seeds) != len(files) or len(set(files)) < len(files):
        raise InputError(
            f"{config.name} has {len(set(files))} different weights files for {len(seeds)} seeds. Give one for each "
            "seed, or one for all."
        )
    return {file: (seed,) for file, seed in zip(files, seeds, strict=True)}


def view_of(settings: Settings, own: ImageFiles, usual: Framing | None) -> View:
    """A model's own settings come before the run's, and those before ``usual``, which its config gives."""
    chosen = own if own.resize or own.crop else settings
    interpolation = own.interpolation or settings.interpolation
    if chosen.resize or chosen.crop:
        usual = resized_and_cropped(chosen.resize, chosen.crop, interpolation)
    elif usual and interpolation:
        raise InputError("The model's config chooses its own interpolation. For another, also give --resize.")
    columns = None
    if settings.target:
        encoder = (settings.backbone or TEXT_ENCODER).removeprefix("hf:")
        columns = Columns(
            settings.target,
            settings.text,
            settings.ignore,
            settings.decimal,
            encoder,
            settings.max_tokens or TEXT_TOKENS,
            settings.keep,
        )
    classes = own.classes or settings.classes
    parts = settings.split, settings.test_share, settings.bounds, settings.fixed
    return View(
        usual,
        interpolation,
        classes,
        settings.samples,
        None,
        columns,
        *parts,
        PixelFormat(settings.bit_depth, settings.background),
        unknown=settings.unknown,
        task=settings.task,
        ignore_label=settings.ignore_label,
    )


def spec_of(
    own: InputsAndOutputs,
    dataset: Dataset,
    made: Built | None = None,
    scores: Sequence[str] | None = None,
    functions: Functions | None = None,
) -> ModelSpec:
    """``scores`` are those of ``--score``, and ``functions`` the user's own among them."""
    of_outputs = {name: one for name, one in (functions or {}).items() if not reads_features(one)}

    sets = output_sets(Path(own.focal_sets), dataset.class_names) if own.focal_sets else None
    mean, std = (made.mean, made.std) if made else (None, None)
    size = made.framing.size if made and made.framing else None
    size = own.input_size or (size if size != dataset.shape[1:] else None)
    loss = load_function(own.loss, "loss")[0] if own.loss else None
    return ModelSpec(
        *(own.mean or mean, own.std or std, own.output_key, own.output, sets, own.threshold, size, loss),
        is_array=dataset.kind != "image" or None,
        scale=dataset.scale.record if dataset.scale else None,
        given=dataset.given_values,
        layout=dataset.layout,
        is_text=dataset.kind == "text" or None,
        reject_class=own.reject_class,
        reject_above=own.reject_above,
        reject_by=score_name(scores[0]) if scores and own.reject_above is not None else None,
        scores=of_outputs or None,
    )


def built(config: ExternalModelConfig, weights: str | None, device: torch.device) -> tuple[Built, str | None]:
    """The model on the device, and where in the file its weights were."""
    made = build(config.factory, weights is None, config.arguments)
    if config.weights_key and not weights:
        raise InputError("--weights-key names a part of a checkpoint. Give that as --weights.")
    place = load_weights(made.module, Path(weights), config.weights_key) if weights else None
    made.module.to(device)
    return made, place


def load(
    config: ExternalModelConfig,
    settings: Settings,
    data_for: Callable[[View], Dataset],
    device: torch.device,
    budget: QueryBudget,
    scores: Functions,
) -> list[ModelHandle]:
    """A handle for each seed."""
    found, name = [], str(config.name)
    for weights, seeds in checkpoints_of(config, settings).items():
        made, place = built(config, weights, device)
        if place:
            log.info("The weights of %s are those under %r in %s.", name, place, weights)
        dataset = data_for(view_of(settings, config, made.framing))
        if dataset.is_training_data:
            raise InputError(
                f"{dataset.name} has class folders only in train/, on which {name} may have been trained. Add val/ or "
                "test/ with class folders, or attack it in a run of its own with train/ itself as --data."
            )
        if not dataset.target_shape:
            dataset = _in_order_of(made, name, dataset, bool(config.classes or settings.classes))
        spec = replace(
            spec_of(config, dataset, made, settings.score, scores), budget=budget, max_tokens=settings.max_tokens
        )
        handle = from_module(name, made.module, spec, made.source, dataset, device)
        about = {"factory": config.factory, "arguments": config.arguments, "weights_file": weights}
        about |= {"weights_key": config.weights_key, "weights_under": place, **handle.about}
        settled = made.framing is not None and made.mean is not None and not (weights or config.mean or config.std)
        handle = replace(handle, about=about, expected=config.expect_clean, knows_normalisation=settled)
        found += [replace(handle, seed=seed) for seed in seeds]
    return found


def surrogate(spec: str, dataset: Dataset, device: torch.device) -> ModelHandle:
    """A surrogate, which must take the pixels of the model that it stands in for."""
    config = ExternalModelConfig(factory=spec)
    made = built(config, None, device)[0]
    return from_module(row_name(spec), made.module, spec_of(config, dataset, made), made.source, dataset, device)


def _in_order_of(made: Built, name: str, dataset: Dataset, has_list: bool) -> Dataset:
    """An estimator names the class of each output, and the data's classes are matched to those by name.

    If only one of the two has numbers from 0 for names, those are places in the other's order.
    """
    if not isinstance(made.module, FromEstimator) or not len(classes := made.module.classes.tolist()):
        _check_order(name, made, dataset)
        return dataset
    names, are_places = dataset.class_names, classes == [*range(len(classes))]
    if (are_places and (has_list or not are_numbers(names))) or not (dataset.declared_classes or are_numbers(classes)):
        return dataset
    splits = filter(None, (dataset.test, dataset.train, dataset.validation))
    present = sorted({label for split in splits for label in split.labels.tolist()})
    remedy = " If its classes stand for other names, list those in its order in a file, and give that as --classes."
    places = np.zeros(len(names), np.int64)
    places[present] = class_places([names[k] for k in present], classes, dataset.name, remedy if are_places else "")
    if len(names) == len(classes) and places[present].tolist() == present:
        return replace(dataset, assumes_order=False) if dataset.assumes_order else dataset
    return relabelled(dataset, places.tolist(), [*map(str, classes)])


def _check_order(name: str, made: Built, dataset: Dataset) -> None:
    own, data = ([one.casefold() for one in names] for names in (made.class_names, dataset.class_names))
    if own != data and sorted(own) == sorted(data):
        raise InputError(
            f"{name} orders its classes {', '.join(own[:5])}, and {dataset.name} {', '.join(data[:5])}. List the "
            "model's order in a file, and give it as --classes."
        )


def rebuilt(listed: dict[str, object], spec: str, weights: str | None, device: torch.device) -> nn.Module:
    """A model as the manifest lists it."""
    recorded = {key: listed[key] for key in ("arguments", "weights_key") if listed.get(key)}
    return built(ExternalModelConfig.model_validate({"factory": spec, **recorded}), weights, device)[0].module
