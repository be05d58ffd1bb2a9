"""The names of ``--score``, and the user's functions among them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rsbench.attacks.libraries.own import FROM_PYTHON
from rsbench.core.errors import InputError
from rsbench.core.user_code import importing_from, load_function, users_code
from rsbench.uq.record import SAMPLE_COLUMNS
from rsbench.uq.scores import EVERY_SCORE, KNOWN

Functions = Mapping[str, Callable[..., Any]]


def score_name(asked: str) -> str:
    """A user's function may not pass for one of our scores, or for a column of the tables."""
    function = asked.rpartition(":")[2]
    return f"own_{function}" if ":" in asked and function in (*KNOWN, *SAMPLE_COLUMNS, EVERY_SCORE) else function


def score_names(asked: Sequence[str] | None) -> list[str]:
    return [*map(score_name, asked or ())]


def users_scores(asked: Sequence[str] | None, passed: Functions | None = None) -> dict[str, Callable[..., Any]]:
    """By their names. ``passed`` has those that came from Python. A class is instantiated."""
    found: dict[str, Callable[..., Any]] = {}
    for spec in (one for one in asked or () if ":" in one):
        if (name := score_name(spec)) in found:
            raise InputError(f"Two scores would share the name {name!r}. Rename one.")
        if spec.startswith(FROM_PYTHON) and spec not in (passed or {}):
            raise InputError(f"The score {name} was passed from Python. Give it again as --score.")
        function = (passed or {}).get(spec) or load_function(spec, "score")[0]
        with importing_from(None), users_code(f"Calling {name}()"):
            found[name] = function() if isinstance(function, type) else function
    return found
