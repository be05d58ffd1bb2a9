"""From ``FILE.py:factory``, ``package.module:factory`` or a hub's name to a module."""

from pathlib import Path
from typing import Any

from rsbench.core.digest import digest
from rsbench.core.seeds import seeded
from rsbench.core.user_code import importing_from, load_function, loaded_sources, users_code
from rsbench.models.external.adapters import as_module
from rsbench.models.external.hubs import Built, from_hugging_face, from_timm
from rsbench.models.external.saved import SUFFIXES, from_file

FORMS = "FILE.py:factory, package.module:factory, timm:NAME, hf:NAME, or a .keras, .h5, .pt2 or TorchScript file"
_HUBS = {"timm": from_timm, "hf": from_hugging_face}


def is_external(spec: str) -> bool:
    return ":" in spec or spec.endswith(".py") or is_file(spec)


def is_file(spec: str) -> bool:
    """Whether it names a whole model that was saved."""
    return spec.lower().endswith(SUFFIXES) and spec.partition(":")[0] not in _HUBS


def row_name(spec: str) -> str:
    hub, _, name = spec.partition(":")
    if hub in _HUBS:
        return f"{hub}:{Path(name).name}" if Path(name).is_absolute() else spec
    return Path(spec).stem if is_file(spec) else spec.rpartition(":")[2]


def build(spec: str, pretrained: bool, arguments: dict[str, Any] | None = None) -> Built:
    """Factories run seeded, so that one whose weights are random gives the same model each time."""
    (hub, _, name), arguments = spec.partition(":"), arguments or {}
    if hub in _HUBS:
        with seeded(0):
            return _HUBS[hub](name, pretrained, arguments)
    if is_file(spec):
        return from_file(Path(spec))
    name = row_name(spec)
    factory, home = load_function(spec, "model", FORMS)
    given = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    with importing_from(None), users_code(f"Calling {name}({given})"), seeded(0):
        model = factory(**arguments)
    return Built(
        as_module(model, f"What {name}() returned"), digest([name, loaded_sources(home), *[given] * bool(given)])
    )
