"""``focal_sets.json``: the chosen sets, for people to read and for their own heads to load."""

import math
from pathlib import Path

from rsbench.budgeting.choice import Budget, embedding_of
from rsbench.core.errors import InputError, summary
from rsbench.core.focal_sets import FocalSets
from rsbench.runs.files import json_bytes, read_versioned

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
