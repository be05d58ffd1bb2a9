"""A user's score: ``function(outputs)``, ``function(outputs, features)``, or such an object with a ``fit``."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rsbench.core.code_digest import code_digest
from rsbench.core.errors import InputError
from rsbench.core.seeds import seeded
from rsbench.core.user_code import users_code
from rsbench.uq.scores.base import FEATURES, TRAINING_DATA, Fitted, Score, ScoreInputs


def reads_features(function: Callable[..., Any]) -> bool:
    if hasattr(function, "fit"):
        return True
    try:
        return "features" in inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # a function that is written in C
        return False


class UsersScore(Score):
    """It serves one model. What is stored is the training features, on which a copy of the object is fitted."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function, self.code = name, function, code_digest(function)
        needs = (
            {FEATURES, TRAINING_DATA} if hasattr(function, "fit") else {FEATURES} if reads_features(function) else ()
        )
        vars(self).update(needs={*needs}, stored_as="training features")
        self._ready: Callable[..., Any] | None = None if TRAINING_DATA in needs else function
        self._has_gradient = True

    def fit(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"features": features, "labels": labels}

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        given = [inputs.model.class_scores(inputs.raw), *([inputs.features] if self.needs else [])]
        with users_code(f"The score {self.name}"):
            if self._ready is None:
                own: Any = copy.deepcopy(self.function)
                with seeded(0), torch.enable_grad():
                    own.fit(fitted["features"].double().clone(), fitted["labels"].clone())
                self._ready = own
            values = torch.as_tensor(self._called(self._ready, given)).to(inputs.raw)
        if values.numel() != len(inputs.raw):
            raise InputError(
                f"{self.name} must give one value for each of {len(inputs.raw)} samples, not {(*values.shape,)}."
            )
        return values.flatten()

    def _called(self, function: Callable[..., Any], given: list[Tensor]) -> Any:
        """One that leaves PyTorch has no gradient, and is attacked by random search."""
        try:
            return function(*(one.clone() if self._has_gradient else one.detach().clone() for one in given))
        except RuntimeError as error:
            if not self._has_gradient or "requires grad" not in str(error):
                raise
        self._has_gradient = False
        return self._called(function, given)
