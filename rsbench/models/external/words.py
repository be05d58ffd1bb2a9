"""Words that reach an estimator otherwise than it saw them in training, as those of a CSV file may."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.data.layout import Layout
from rsbench.data.lists import composed


def with_categories(layout: Layout, order: int = 1) -> Layout:
    """With the columns of words as pandas categories."""
    columns = (
        replace(one, dtype=pd.CategoricalDtype(one.values[::order]))
        if one.has_words and one.dtype != "category"
        else one
        for one in layout.columns
    )
    return replace(layout, columns=tuple(columns))


def needs_categories(predict: Callable[[pd.DataFrame], Any], layout: Layout, numbers: Tensor) -> bool:
    """Whether it fails on text and takes pandas categories, as XGBoost and LightGBM do. It must go by their names."""
    try:
        predict(layout.frame(numbers))
    except (ValueError, TypeError) as on_text:
        try:
            first, second = (predict(with_categories(layout, order).frame(numbers)) for order in (1, -1))
        except (ValueError, TypeError):
            raise on_text from None
        if not np.array_equal(first, second):
            raise InputError(
                "The model reads categories by their order, which plain words do not have. Give the columns as the "
                "pandas categories that it was fitted on, in a data frame or a Parquet file."
            ) from on_text
        return True
    return False


def check_spellings(estimator: Any, layout: Layout) -> None:
    """A file's cells lose their outer spaces. An encoder that was fitted with those might pass over every word."""
    words = {value for column in layout.columns for value in column.values}
    known = {word for word in _known_words(estimator) if isinstance(word, str)}
    if odd := sorted(word for word in known - words if composed(word).strip() in words - known):
        raise InputError(
            f"The model was fitted on the word {odd[0]!r}, and gets it as {composed(odd[0]).strip()!r}. Give the rows "
            "as it saw them, in a data frame or a Parquet file."
        )


def _known_words(part: Any) -> Iterator[Any]:
    listed = getattr(part, "categories_", None) or getattr(getattr(part, "_Booster", None), "pandas_categorical", None)
    for words in listed or ():
        yield from words
    for step in (*getattr(part, "steps", ()), *getattr(part, "transformers_", ())):
        yield from _known_words(step[1])
