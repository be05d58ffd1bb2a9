"""A user's own attack: ``function(model, x, y, eps) -> x_adv``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack
from rsbench.attacks.context import AttackContext
from rsbench.attacks.libraries.bridge import CountedModule, flag_missing_gradients, isolated
from rsbench.core.code_digest import code_digest, source_digest
from rsbench.core.errors import InputError
from rsbench.core.user_code import load_function, users_code

FROM_PYTHON = "python:"
VERSION_PREFIX = "own+"
_changed_by_itself: dict[str, str] = {}
"""A function may count its calls or fill a cache. Its digest after a run then stands for the one before."""


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if not name.isidentifier():
        raise InputError(f"An attack's row is named after its function, and {name} is no name. Define it with def.")
    return name


def own_attack(spec: str, function: Callable[..., Any] | None) -> Attack:
    """``spec`` is ``FILE.py:function``, or ``python:NAME`` for the given ``function``."""
    name = spec.rpartition(":")[2]
    if spec.startswith(FROM_PYTHON):
        if function is None:
            raise InputError(f"The attack {name} was passed from Python. Pass it again, or name others with --attack.")
        version = _changed_by_itself.get(found := code_digest(function), found)
    else:
        function, home = load_function(spec, "attack")
        version = source_digest(home.__file__)

    def run(context: AttackContext) -> None:
        _sweep(context, name, function)
        if spec.startswith(FROM_PYTHON):
            _changed_by_itself[code_digest(function)] = version

    return Attack(name, run, version=VERSION_PREFIX + version)


def _sweep(context: AttackContext, name: str, function: Callable[..., Any]) -> None:
    """Up the grid, on the samples that are still unbroken."""
    model = CountedModule(context, context.oracle.model.class_scores)

    def call(eps: float, x: Tensor, labels: Tensor) -> tuple[Tensor]:
        with users_code(f"The attack {name}(model, x, y, eps)"), isolated(context):
            found = function(model, x.clone(), labels.clone(), eps)
        if not isinstance(found, Tensor | np.ndarray) or found.shape != x.shape:
            given = f"shape {tuple(found.shape)}" if hasattr(found, "shape") else f"a {type(found).__name__}"
            raise InputError(f"The attack {name} returned {given}. Return x_adv alone, of shape {tuple(x.shape)}.")
        return (torch.as_tensor(found).detach().to(x),)

    for rows, levels in context.unbroken():
        eps = float(context.grid.eps[levels[0]])
        (points,) = context.oracle.batcher.map(partial(call, eps), context.x[rows], context.labels[rows])
        context.counter.flag("nan_point", rows, points.isnan().flatten(1).any(1))
        context.judge.submit(rows, points, levels)
    flag_missing_gradients(context)
