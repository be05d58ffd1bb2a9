"""``focal_sets.json``: the chosen sets, for people to read and for their own heads to load."""

import math
from collections.abc import Sequence
from pathlib import Path

from rsbench.budgeting.choice import Budget, embedding_of
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.focal_sets import FocalSets
from rsbench.data.lists import composed, read_list
from rsbench.storage.files import json_bytes, read_versioned

FOCAL_SETS_FORMAT = 1
_REMEDY = "'rsbench budget' writes such a file."


def focal_sets_bytes(budget: Budget, class_names: tuple[str, ...], method: str, extractor: str) -> bytes:
    sets = [
        {
            "classes": scored.members,
            "names": [class_names[k] for k in scored.members],
            "overlap": scored.overlap,
            "bhattacharyya": scored.distance if math.isfinite(scored.distance) else None,
            "confusion": scored.confusion,
            "added_by_hand": scored.added,
        }
        for scored in budget.sets
    ]
    made = {"method": method, "embedding": embedding_of(method), "extractor": extractor}
    return json_bytes({"format": FOCAL_SETS_FORMAT, **made, "class_names": class_names, "sets": sets})


def output_sets(path: Path, class_names: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """The classes of each of a model's outputs: by a ``focal_sets.json``, or by a JSON list of lists in that order."""
    content = read_list(path)
    if isinstance(content, dict):
        return load_focal_sets(path).sets
    if not isinstance(content, list) or not content or not all(isinstance(members, list) for members in content):
        raise InputError(
            f"{path} is no focal_sets.json. For other sets, save a .json file with one list an output, such as "
            '[["cat"], ["dog"], ["cat", "dog"]].'
        )
    numbers = {str(k): k for k in range(len(class_names))} | {composed(name): k for k, name in enumerate(class_names)}

    def number(member: object) -> int:
        if not isinstance(member, int) and composed(member) not in numbers:
            raise unknown(f"class in {path}", str(member), class_names)
        return member if isinstance(member, int) else numbers[composed(member)]

    return tuple(tuple(map(number, members)) for members in content)


def load_focal_sets(path: str | Path) -> FocalSets:
    """The family in a ``focal_sets.json``: its singletons and its compound sets."""
    content = read_versioned(Path(path), FOCAL_SETS_FORMAT, _REMEDY)
    try:
        names = content["class_names"]
        for entry in content["sets"]:
            named = [names[k] for k in entry["classes"]]
            if sorted(entry.get("names", named)) != sorted(named):
                raise InputError(
                    f"In {path}, the classes {entry['classes']} are {named}, not {entry['names']}. Make them agree."
                )
        return FocalSets(len(names), [entry["classes"] for entry in content["sets"]])
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(f"{path} does not list class_names and sets of them ({summary(error)}). {_REMEDY}") from error
