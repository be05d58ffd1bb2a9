"""Models that are no ``nn.Module``, or that want their inputs laid out otherwise, as modules."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.core.compute import is_out_of_memory
from rsbench.core.errors import InputError, summary


def as_module(model: Any, called: str = "The model") -> nn.Module:
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Model) and isinstance(model, nn.Module):
        return FromKeras(model)
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if hasattr(model, "predict_proba"):
        return FromEstimator(model)
    if callable(model) and not isinstance(model, type):
        return FromFunction(model)
    raise InputError(
        f"{called} is a {type(model).__name__}. It must be a torch.nn.Module, a function of a batch, or an object "
        "with predict_proba."
    )


class FromFunction(nn.Module):
    """It is given tensors; or NumPy arrays, if its first call fails on those. Without tensors it is a black box."""

    takes_arrays: bool | None = None
    is_black_box = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        outputs = self._first_call(x) if self.takes_arrays is None else self._call(x)
        if isinstance(outputs, np.ndarray | pd.DataFrame):
            self.is_black_box = True
            return torch.tensor(np.asarray(outputs))
        return outputs

    def _call(self, x: Tensor) -> Any:
        return self.function(x.numpy(force=True) if self.takes_arrays else x)

    def _first_call(self, x: Tensor) -> Any:
        errors = []
        for self.takes_arrays in (False, True):
            try:
                return self._call(x)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(summary(error))
        self.takes_arrays = None
        raise ValueError(f"with a tensor, {errors[0]}; with an array, {errors[1]}")


class FromEstimator(FromFunction):
    """scikit-learn's interface. Inputs of another shape than rows are flattened, if it was fitted on rows."""

    takes_arrays = is_black_box = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator.predict_proba)
        self.is_flat = hasattr(estimator, "n_features_in_")
        self.columns = [*map(str, getattr(estimator, "feature_names_in_", ()))]
        self.classes = np.asarray(getattr(estimator, "classes_", ()))

    def _call(self, x: Tensor) -> Any:
        rows = (x.flatten(1) if self.is_flat else x).numpy(force=True)
        return np.asarray(self.function(pd.DataFrame(rows, columns=self.columns) if self.columns else rows))

    def check_data(self, columns: Sequence[str], class_names: Sequence[str]) -> None:
        """Other columns or classes than its own, or another order, would give a confident wrong table."""
        if self.columns and columns and [*columns] != self.columns:
            raise InputError(
                f"The model was fitted on the columns {', '.join(self.columns[:20])}, and the data has "
                f"{', '.join(columns[:20])}. Give the same in the same order; --ignore leaves one out."
            )
        if self.classes.dtype.kind in "OU" and class_names and [*map(str, self.classes)] != [*class_names]:
            raise InputError(
                f"The model's classes are {', '.join(map(str, self.classes[:20]))}, and the data's "
                f"{', '.join(class_names[:20])}. List the model's in a file, and give it as --classes."
            )


class FromKeras(nn.Module):
    """Keras 3 on its torch backend. Images (C, H, W) are turned to channels-last if its input is declared so."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, inputs = model, getattr(model, "inputs", None) or ()
        if len(inputs) > 1:
            raise InputError(f"The Keras model has {len(inputs)} inputs, and rsbench attacks one.")
        self.wanted = tuple(inputs[0].shape[1:]) if inputs else None

    def _fits(self, x: Tensor) -> bool:
        if self.wanted is None or len(self.wanted) != x.ndim - 1:
            return self.wanted is None
        return all(size in (None, given) for size, given in zip(self.wanted, x.shape[1:], strict=True))

    def forward(self, x: Tensor) -> Any:
        others = [x.permute(0, 2, 3, 1), *[x[:, 0], x.flatten(1)] * (x.shape[1] == 1)] if x.ndim == 4 else []
        with sys.modules["keras"].device(str(x.device)):
            return self.model(next(filter(self._fits, [x, *others]), x), training=False)
