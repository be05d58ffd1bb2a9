"""Models that are no ``nn.Module``, or that want their inputs laid out otherwise, as modules."""

import sys
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.core.compute import is_out_of_memory
from rsbench.core.errors import InputError, summary
from rsbench.data.layout import Layout
from rsbench.data.names import class_places, column_places
from rsbench.models.external.text import FromTransformers, as_scores
from rsbench.models.external.words import check_spellings, needs_categories, with_categories


def as_module(model: Any, called: str = "The model") -> nn.Module:
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Model) and isinstance(model, nn.Module):
        return FromKeras(model)
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if "transformers" in sys.modules and type(model).__name__ == "TextClassificationPipeline":
        return FromTransformers.of_pipeline(model)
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

    If that call fails on float64, it is given float32. A table comes as a data frame if it has words, or if all
    these fail.
    """

    dtype: torch.dtype | None = None
    form: str | None = None
    """Of its input, once that is known: tensor, array, data frame or texts."""
    layout: Layout | None = None
    is_black_box = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    @property
    def most_retries(self) -> int:
        """Of the next call."""
        return 2 * len(self._forms) - 1 if self.form is None else 0

    @property
    def _forms(self) -> tuple[str, ...]:
        if not self.layout:
            return "tensor", "array"
        return ("data frame",) if self.layout.with_words else ("tensor", "array", "data frame")

    def take_table(self, layout: Layout | None) -> None:
        self.layout = layout

    def forward(self, x: Tensor | list[str]) -> Any:
        if isinstance(x, list):
            self.form, outputs = "texts", as_scores(self.function(x))
        else:
            outputs = self._first_call(x) if self.form is None else self._call(x)
        if isinstance(outputs, np.ndarray | pd.DataFrame | pd.Series):
            self.is_black_box = True
            return torch.tensor(np.asarray(outputs))
        return outputs

    def _call(self, x: Tensor) -> Any:
        if self.layout and self.form == "data frame":
            self.is_black_box = True
            return self.function(self.layout.rows(x))
        x = x.to(self.dtype or x.dtype)
        return self.function(x.numpy(force=True) if self.form == "array" else x)

    def _first_call(self, x: Tensor) -> Any:
        errors, forms = {}, self._forms
        for self.form, self.dtype in product(forms, dict.fromkeys((x.dtype, torch.float32))):
            try:
                return self._call(x)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors[self.form] = summary(error)
        self.form = None
        raise ValueError(
            "; ".join(f"with {'an' if form == 'array' else 'a'} {form}, {why}" for form, why in errors.items())
        )


class FromEstimator(FromFunction):
    """scikit-learn's interface. Inputs of another shape than rows are flattened, if it was fitted on rows."""

    form, is_black_box = "array", True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator.predict_proba)
        self.estimator = estimator
        self.is_flat, self.own_predict = hasattr(estimator, "n_features_in_"), getattr(estimator, "predict", None)
        self.columns = [*map(str, getattr(estimator, "feature_names_in_", ()))]
        self.classes = np.asarray(getattr(estimator, "classes_", ()))
        self._places: list[int] | slice = slice(None)
        self._takes_categories: bool | None = None

    def take_table(self, layout: Layout | None) -> None:
        """Its columns may be in another order than those that it was fitted on."""
        self.layout, self._takes_categories = layout, None
        if self.columns and layout and layout.is_named:
            self._places = column_places(layout.names, self.columns, "the data", "The model")
        if layout and layout.with_words:
            check_spellings(self.estimator, layout)

    def table(self, x: Any) -> Any:
        """What the estimator is given for the user's own rows, or for a tensor of their numbers."""
        if self.form == "texts":
            return x
        if isinstance(x, Tensor):
            x = self.layout.frame(x) if self.layout else x.numpy(force=True)
        elif self._takes_categories and self.layout:
            x = self.layout.frame(self.layout.numbers(pd.DataFrame(x)))
        if not isinstance(x, pd.DataFrame):
            x = x.reshape(len(x), -1) if self.is_flat else x
            return pd.DataFrame(x, columns=self.columns).infer_objects() if self.columns else x
        if self.columns:
            return x.iloc[:, self._places].set_axis(self.columns, axis=1)
        is_only_form = self.layout and self.layout.is_named and self.layout.with_words and not self.is_flat
        return x if is_only_form else x.to_numpy()

    def _call(self, x: Tensor) -> Any:
        if self._takes_categories is None and self.layout and self.layout.with_words:
            self._takes_categories = False
            self._takes_categories = needs_categories(lambda rows: self.function(self.table(rows)), self.layout, x)
            self.layout = with_categories(self.layout) if self._takes_categories else self.layout
        return np.asarray(self.function(self.table(x)))

    def gives_classes(self, x: Tensor) -> bool:
        """Whether it has a ``predict`` that answers with labels. Some give probabilities again."""
        if not self.own_predict:
            return False
        labels = np.asarray(self.own_predict(self.table(x)))
        return labels.size == len(x) and (labels.dtype.kind != "f" or bool(len(self.classes)))

    def decisions(self, x: Any) -> Tensor:
        """[B]: the output that stands for each label of its own ``predict``."""
        assert self.own_predict
        labels = np.asarray(self.own_predict(self.table(x))).reshape(len(x))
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
