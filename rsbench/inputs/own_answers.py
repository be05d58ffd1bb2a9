"""Whether rsbench's clean answers are those of the user's model, called directly on the user's own values."""

import inspect
from contextlib import suppress
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.core.classifier import decide
from rsbench.core.compute import Batcher, full_precision, is_out_of_memory
from rsbench.core.errors import InputError, summary
from rsbench.data.dataset import Split, as_pixels
from rsbench.inputs.handles import ModelHandle
from rsbench.models.external.adapters import FromEstimator
from rsbench.models.external.wrapper import Wrapped

_FEW = 256
_BY_ESTIMATOR = "If it needs columns of particular types, give a data frame with those types."
_BY_ROUNDING = (
    "Attacks work in float32, which cannot tell some of these values apart; and for a file without --bounds, on "
    "shares of each column's range, which a constant column lacks. Centre such a column, or give --bounds."
)
_BY_PREDICT = (
    "Its predict does not choose the largest output. If that is by a threshold on one output, give --threshold; to "
    "measure its outputs as they are, say what they are, such as --output logits."
)


@torch.no_grad()
def check_own_answers(handle: ModelHandle, split: Split, device: torch.device, batcher: Batcher) -> None:
    model = handle.load()
    if not isinstance(model, Wrapped) or model.random or model.depends_on_batch:
        return
    is_estimator = isinstance(model.module, FromEstimator)
    asks_predict = (
        not is_estimator and _has_predict(model) and not handle.about["read_as"].keys() & {"output", "threshold"}
    )
    has_values = split.given is not None and handle.dataset.kind != "image"
    if is_estimator and model.decides and split.given and not (has_values or model.adapter.standardises):
        _check_grey_levels(handle, model, split[:_FEW], device)
    if not (asks_predict or has_values):
        return

    def compare(rows: Tensor) -> tuple[Tensor]:
        part = split[rows.numpy()]
        x, given = as_pixels(part.images(), device), part.given(part.index) if part.given and has_values else None
        direct = [(_BY_PREDICT, _predicted(model, x))] if asks_predict else []
        if is_estimator and given is not None and model.decides and not model.adapter.standardises:
            direct.append((_BY_ESTIMATOR if _is_exact(model, x, given) else _BY_ROUNDING, _estimated(model, given)))
        elif given is not None and not _is_exact(model, x, given):
            with mock.patch.object(model.adapter.units, "forward", lambda *_: _tensor(given, model, x)):
                direct.append((_BY_ROUNDING, _answers(model, x)))
        for cause, theirs in direct:
            if theirs is not None and len(odd := _differing(_answers(model, x), theirs)):
                raise InputError(
                    f"{handle.name} answers sample {part.index[odd[0]]} otherwise when it is called directly on your "
                    f"values than as rsbench would call it. {cause}"
                )
        return (rows,)

    batcher.map(compare, torch.arange(len(split)))


def _check_grey_levels(handle: ModelHandle, model: Wrapped, split: Split, device: torch.device) -> None:
    """Whole numbers are divided by 255, and an estimator may have been fitted on them as they are."""
    given, labels = split.given and split.given(split.index), split.labels
    if given is not None and given.dtype.kind in "ui":
        ours = _answers(model, as_pixels(split.images(), device))
        if (_estimated(model, given) == labels).sum() > (ours == labels).sum():
            raise InputError(
                f"{handle.name} is more often right on your whole numbers than on those divided by 255. Give their "
                "range as --bounds 0,255; or if it was fitted on [0, 1], pass floats."
            )


def _differing(ours: Tensor, theirs: Tensor) -> np.ndarray:
    """A tie is no answer, whichever class the model's own code picks."""
    return np.flatnonzero((ours != theirs) & (ours >= 0))


def _answers(model: Wrapped, x: Tensor) -> Tensor:
    return decide(model.log_probs(model.deployed_outputs(x))).cpu()


def _tensor(given: Any, model: Wrapped, x: Tensor) -> Tensor:
    dtype = torch.promote_types(model.input_dtype, torch.float32)
    layout = model.adapter.units.layout
    given = layout.numbers(pd.DataFrame(given)) if layout and not layout.is_plain else given
    return torch.tensor(np.asarray(given, np.float64)).to(dtype).to(x.device)


def _is_exact(model: Wrapped, x: Tensor, given: Any) -> bool:
    ours, theirs = model.adapter.units(x, model.input_dtype).flatten(1), _tensor(given, model, x).flatten(1)
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def _estimated(model: Any, given: Any) -> Tensor:
    model.adapter.calls.add(len(given))
    try:
        return model.module.decisions(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"The model's predict fails on your values as they are ({summary(error)}).") from error


def _has_predict(model: Wrapped) -> bool:
    """One that takes a batch and nothing else."""
    with suppress(AttributeError, TypeError, ValueError):
        inspect.signature(getattr(model.module, "predict")).bind(None)  # noqa: B009
        return True
    return False


def _predicted(model: Wrapped, x: Tensor) -> Tensor | None:
    """None unless its ``predict`` takes the inputs of its ``forward``, and gives a class number for each."""
    try:
        with full_precision(x.device):
            classes = torch.as_tensor(getattr(model.module, "predict")(model.fed(x))).cpu().flatten()  # noqa: B009
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    are_classes = len(classes) == len(x) and torch.isin(classes.double(), torch.arange(model.n_classes).double()).all()
    return classes.long() if are_classes and not (classes.is_floating_point() and model.n_outputs == 1) else None
