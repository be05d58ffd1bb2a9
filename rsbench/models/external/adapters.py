"""Models that are no ``nn.Module``, or that want their inputs laid out otherwise, as modules."""

import sys
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.core.compute import is_out_of_memory
from rsbench.core.errors import InputError, summary
from rsbench.data.names import class_places, column_places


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
    """It is given tensors; or NumPy arrays, if its first call fails on those. Without tensors it is a black box.

    If that call fails on float64, it is given float32.
    """

    dtype: torch.dtype | None = None
    takes_arrays: bool | None = None
    is_black_box = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    @property
    def most_retries(self) -> int:
        """Of the next call."""
        return 3 if self.takes_arrays is None else 0

    def forward(self, x: Tensor) -> Any:
        outputs = self._first_call(x) if self.takes_arrays is None else self._call(x)
        if isinstance(outputs, np.ndarray | pd.DataFrame):
            self.is_black_box = True
            return torch.tensor(np.asarray(outputs))
        return outputs

    def _call(self, x: Tensor) -> Any:
        x = x.to(self.dtype or x.dtype)
        return self.function(x.numpy(force=True) if self.takes_arrays else x)

    def _first_call(self, x: Tensor) -> Any:
        errors = {}
        for self.takes_arrays, self.dtype in product((False, True), dict.fromkeys((x.dtype, torch.float32))):
            try:
                return self._call(x)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors[self.takes_arrays] = summary(error)
        self.takes_arrays = None
        raise ValueError(f"with a tensor, {errors[False]}; with an array, {errors[True]}")


class FromEstimator(FromFunction):
    """scikit-learn's interface. Inputs of another shape than rows are flattened, if it was fitted on rows."""

    takes_arrays = is_black_box = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator.predict_proba)
        self.is_flat, self.own_predict = hasattr(estimator, "n_features_in_"), getattr(estimator, "predict", None)
        self.columns = [*map(str, getattr(estimator, "feature_names_in_", ()))]
        self.classes = np.asarray(getattr(estimator, "classes_", ()))
        self._places: list[int] | slice = slice(None)

    def take_columns(self, columns: Sequence[str]) -> None:
        """The data's own, which may be in another order than it was fitted on."""
        if self.columns and columns:
            self._places = column_places(columns, self.columns, "the data", "The model")

    def _table(self, x: Any) -> Any:
        if isinstance(x, pd.DataFrame):
            return x.iloc[:, self._places] if self.columns else x.to_numpy()
        rows = x.numpy(force=True) if isinstance(x, Tensor) else x
        rows = rows.reshape(len(rows), -1) if self.is_flat else rows
        return pd.DataFrame(rows[:, self._places], columns=self.columns) if self.columns else rows

    def _call(self, x: Tensor) -> Any:
        return np.asarray(self.function(self._table(x)))

    def gives_classes(self, x: Tensor) -> bool:
        """Whether it has a ``predict`` that answers with labels. Some give probabilities again."""
        if not self.own_predict:
            return False
        labels = np.asarray(self.own_predict(self._table(x)))
        return labels.size == len(x) and (labels.dtype.kind != "f" or bool(len(self.classes)))

    def decisions(self, x: Any) -> Tensor:
        """[B]: the output that stands for each label of its own ``predict``."""
        assert self.own_predict
        labels = np.asarray(self.own_predict(self._table(x))).reshape(len(x))
        places = class_places(labels.tolist(), self.classes.tolist(), "Its predict") if len(self.classes) else labels
        return torch.from_numpy(places.astype(np.int64))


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
        others = [x.permute(0, 2, 3, 1), *([x[:, 0], x.flatten(1)] if x.shape[1] == 1 else [])] if x.ndim == 4 else []
        with sys.modules["keras"].device(str(x.device)):
            return self.model(next(filter(self._fits, [x, *others]), x), training=False)
