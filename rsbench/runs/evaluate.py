"""The attack and audit stages for a module and two tensors that are already in memory."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rsbench.attacks.catalogue import find_attacks
from rsbench.core.errors import InputError, unknown
from rsbench.data.arrays import checked_images, checked_labels
from rsbench.data.dataset import Dataset, Split
from rsbench.models.foreign.examine import Reading
from rsbench.models.foreign.wrapper import borrowed
from rsbench.report.audit import Audit
from rsbench.report.tables import Results
from rsbench.runs import contenders
from rsbench.runs.audit_stage import audit_entrants, checked_audit_settings
from rsbench.runs.folder import RunFolder
from rsbench.runs.pipeline import Pipeline

_SETTINGS = (
    *("attack", "norm", "effort", "steps", "queries", "draws", "seeds", "limit", "batch_size", "shard_size"),
    *("mean", "std", "output_key", "save_adversarial"),
)


def evaluate(
    model: nn.Module,
    x: Tensor | np.ndarray,
    y: Tensor | np.ndarray,
    eps: Any = None,
    *,
    name: str | None = None,
    surrogate: nn.Module | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Results:
    """Attack ``model`` on images ``x`` [n, C, H, W] (floats in [0, 1], or uint8) with true labels ``y`` [n].

    The model runs where its weights are, and is left as it was found. With ``out`` the files of
    ``rsbench attack`` are written there, and a second call resumes.
    """
    with _entered(model, x, y, eps, name, surrogate, out, settings, _SETTINGS) as (pipeline, entrants):
        chosen = pipeline.settings
        attacks = find_attacks(chosen.attack, chosen.norm)
        return pipeline.contest(pipeline.campaign(chosen, False), entrants, attacks, publish=out is not None)


def audit_module(
    model: nn.Module,
    x: Tensor | np.ndarray,
    y: Tensor | np.ndarray,
    eps: Any = None,
    *,
    name: str | None = None,
    surrogate: nn.Module | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Audit:
    known = [setting for setting in _SETTINGS if setting != "attack"]
    with _entered(model, x, y, eps, name, surrogate, out, settings, known) as (pipeline, entrants):
        pipeline.settings = pipeline.settings.model_copy(update={"audit_limit": pipeline.settings.limit})
        campaign = pipeline.campaign(checked_audit_settings(pipeline, has_attacked=False), False)
        return audit_entrants(pipeline, campaign, entrants, {}, publish=out is not None)


@contextlib.contextmanager
def _entered(
    model: nn.Module,
    x: Tensor | np.ndarray,
    y: Tensor | np.ndarray,
    eps: Any,
    name: str | None,
    surrogate: nn.Module | None,
    out: str | Path | None,
    settings: dict[str, Any],
    known: Sequence[str],
) -> Iterator[tuple[Pipeline, list[contenders.Contender]]]:
    for setting in settings.keys() - set(known):
        raise unknown("keyword", setting, known)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if settings.get("save_adversarial") and out is None:
        raise InputError("save_adversarial needs a folder to save into. Pass out=...")
    dataset, device, name = _in_memory(x, y), device_of(model), name or type(model).__name__
    with contextlib.ExitStack() as stack:
        place = Path(out or stack.enter_context(tempfile.TemporaryDirectory()))
        given = {**settings, "eps": _as_text(eps), "data": dataset.name, "device": device.type}
        pipeline = Pipeline(RunFolder(given, place, None, forget=True), dataset)
        pipeline.device, chosen = device, pipeline.settings

        def enter(label: str, module: nn.Module, reading: Reading) -> contenders.Contender:
            stack.enter_context(borrowed(module))
            return contenders.from_module(label, module, reading, type(module).__qualname__, dataset, device)

        stack.enter_context(torch.inference_mode(False))
        contender = enter(name, model, Reading(chosen.mean, chosen.std, chosen.output_key))
        stand_in = None if surrogate is None else enter("the surrogate", surrogate, Reading())
        yield pipeline, [replace(contender, seed=seed, surrogate=stand_in) for seed in chosen.seeds]


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def _as_text(eps: Any) -> Any:
    return eps.tolist() if isinstance(eps, Tensor | np.ndarray) else eps


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _in_memory(x: Tensor | np.ndarray, y: Tensor | np.ndarray) -> Dataset:
    pixels, labels = _array(x), checked_labels(_array(y), "y")
    if pixels.ndim != 4 or len(pixels) != len(labels):
        raise InputError(f"x has shape {pixels.shape} and y {tuple(labels.shape)}. Pass (n, C, H, W) and (n,).")
    images = checked_images(pixels, "x")
    return Dataset("tensors", Split(np.arange(len(labels)), labels, lambda rows: images[rows].contiguous()))
