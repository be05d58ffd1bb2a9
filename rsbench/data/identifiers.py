"""Columns that number the rows. In a file that was once sorted by class, a model would learn the class from them."""

import logging
import re

import numpy as np
import pandas as pd

from rsbench.core.errors import InputError

log = logging.getLogger(__name__)
_INDEX = re.compile(r"|unnamed: ?\d+(\.\d+)?", re.IGNORECASE)  # what pandas and R write
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|idx|index|row|no\.?|nr\.?)|row_?(id|num|number)|#|level_0)|.*[a-z](Id|ID)")
_FEWEST_ROWS = 20
_REPEATS = 8  # that chance would bring about; with none, a column is no measurement


def without_row_numbers(file: str, frame: pd.DataFrame, keep: tuple[str, ...], for_training: bool) -> pd.DataFrame:
    """Leaves out those whose name and values both say so, and refuses those that might be a feature."""
    return frame[[name for name in frame if name in keep or _is_feature(file, name, frame[name], for_training)]]


def _is_feature(file: str, name: str, cells: pd.Series, for_training: bool) -> bool:
    if not pd.api.types.is_any_real_numeric_dtype(cells):
        if (for_training or not name) and cells.astype(str).nunique() > max(_FEWEST_ROWS, len(cells) / 2):
            raise InputError(
                f"The column {name!r} of {file} has another text in most rows, as an ID or a date has. Leave it out "
                "with --ignore, or to classify it give --text. If it is a category, name it in --keep."
            )
        return True
    values = cells.to_numpy(float, na_value=np.nan)
    n, steps = len(values), np.diff(values)
    are_distinct = bool((values == values.round()).all()) and len(np.unique(values)) == n
    counts = n >= _FEWEST_ROWS and bool((steps == 1).all())
    is_named_so = bool(_IDENTIFIER.fullmatch(name))
    if (_INDEX.fullmatch(name) and are_distinct) or (is_named_so and counts):
        log.info("The column %r only numbers the rows, so it is left out.", name)
        return False
    if not name:
        raise InputError(f"A column of {file} has no name. Name it, or remove it if it is an index.")
    is_ordered, is_dense = (steps > 0).all() or (steps < 0).all(), n * (n - 1) / 2 > _REPEATS * np.ptp(values)
    if counts or (for_training and n >= _FEWEST_ROWS and are_distinct and (is_named_so or is_ordered or is_dense)):
        raise InputError(
            f"The column {name!r} of {file} has another whole number in every row, as an ID has. If it is one, leave "
            "it out with --ignore. If it is a feature, such as a year, name it in --keep."
        )
    return True
