"""The forms of ``--model`` for a trained model. The first that matches is used."""

from collections.abc import Callable
from typing import Any

from rsbench.core.seeds import seeded
from rsbench.models.external.loaders.base import Built, Loader
from rsbench.models.external.loaders.factory import Factory
from rsbench.models.external.loaders.hubs import HuggingFace, Timm
from rsbench.models.external.loaders.onnx_file import OnnxFile
from rsbench.models.external.loaders.saved import SavedModel

LOADERS: tuple[Loader, ...] = (
    Timm(),
    HuggingFace(),
    OnnxFile(),
    SavedModel(),
    Factory(),
)
FORMS = ", ".join(loader.form for loader in LOADERS)


def _loader_of(spec: str) -> Loader:
    return next((loader for loader in LOADERS if loader.matches(spec)), LOADERS[-1])


def is_users(spec: str) -> bool:
    return _loader_of(spec).matches(spec)


def row_name(spec: str) -> str:
    return _loader_of(spec).row_name(spec)


def anchored(spec: str, absolute: Callable[[str], str]) -> str:
    return _loader_of(spec).anchored(spec, absolute)


def build(spec: str, pretrained: bool, arguments: dict[str, Any] | None = None) -> Built:
    with seeded(0):
        return _loader_of(spec).load(spec, pretrained, arguments or {})
