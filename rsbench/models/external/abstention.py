"""A user's own uncertainty score, and the rule by which their model abstains."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rsbench.core.errors import InputError, unknown
from rsbench.core.rejection import RejectRule, scores_to_reject_by
from rsbench.core.seeds import seeded
from rsbench.core.user_code import users_code
from rsbench.models.external.spec import ModelSpec
from rsbench.models.external.wrapper import Wrapped, named_tensors

OUTPUT_KEY = "uncertainty"


def add_score_and_rule(model: Wrapped, spec: ModelSpec, sample: Tensor) -> None:
    if spec.scores:
        model.own_scores = {name: partial(_called, function) for name, function in spec.scores.items()}
    else:
        with torch.no_grad(), seeded(0, sample.device):
            given = named_tensors(model.module(model.fed(sample[:1])))
        if OUTPUT_KEY in given and given[OUTPUT_KEY].numel() == 1 and model.output_key != OUTPUT_KEY:
            model.own_scores = {OUTPUT_KEY: _under_its_key}
    raw = model.deployed_outputs(sample, 1) if model.own_scores or spec.reject_above is not None else None
    if spec.reject_class is None and spec.reject_above is None:
        return
    if spec.reject_class is not None and not (model.n_classes > 2 and abs(spec.reject_class + 0.5) < model.n_classes):
        raise InputError(
            f"--reject-class cannot be {spec.reject_class}: it must be one of the model's {model.n_classes} outputs, "
            "counted from 0, beside at least two classes."
        )
    name = spec.reject_by or next(iter(model.own_scores), "entropy")
    if raw is not None and spec.reject_above is not None and name not in (offered := scores_to_reject_by(model, raw)):
        raise unknown("score to reject by", name, offered)
    which = None if spec.reject_class is None else spec.reject_class % model.n_classes
    model.reject_rule = RejectRule(which, name, spec.reject_above)


def _called(function: Any, outputs: Any) -> Any:
    with users_code("The call score(outputs)"):
        return function(outputs)


def _under_its_key(outputs: Any) -> Tensor:
    return named_tensors(outputs)[OUTPUT_KEY]
