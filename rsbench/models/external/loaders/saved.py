"""Whole models in one file: Keras 3, ``torch.export`` and TorchScript. The last two can run code, as a factory does."""

import hashlib
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.models.external.adapters import as_module
from rsbench.models.external.loaders.base import Built, Loader
from rsbench.models.external.weights import EXPORT_MARKS

_KERAS = (".keras", ".h5", ".hdf5")
SUFFIXES = (*_KERAS, ".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript", ".pkl", ".pickle", ".joblib", ".safetensors")


class SavedModel(Loader):
    form, summary = "FILE.keras", "A whole model in a file: also .h5, .pt2 of torch.export, or TorchScript"

    def matches(self, spec: str) -> bool:
        return spec.lower().endswith(SUFFIXES)

    def row_name(self, spec: str) -> str:
        return Path(spec).stem

    def anchored(self, spec: str, absolute: Callable[[str], str]) -> str:
        return absolute(spec)

    def load(self, spec: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
        return from_file(Path(spec))


def from_file(path: Path) -> Built:
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. Check the path in --model.")
    try:
        model = _keras(path) if path.suffix.lower() in _KERAS else _program(path)
    except InputError:
        raise
    except Exception as error:  # the loaders' errors share no base class
        advice = (
            " Lambda layers hold code, and are refused: build the model in a factory." if "Lambda" in str(error) else ""
        )
        raise InputError(f"Cannot load {path} ({summary(error)}).{advice}") from error
    with path.open("rb") as stream:
        return Built(as_module(model), hashlib.file_digest(stream, "sha256").hexdigest())


def _keras(path: Path) -> Any:
    os.environ["KERAS_BACKEND"] = "torch"  # it is read once, on import
    keras = import_extra("keras", "keras")
    if keras.backend.backend() != "torch":
        raise InputError(f"Keras was imported for {keras.backend.backend()}. Set KERAS_BACKEND=torch before that.")
    return keras.saving.load_model(path, compile=False, safe_mode=True)


def _program(path: Path) -> Any:
    """What the archive holds decides, since people save both kinds under any of the suffixes."""
    names = set()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    if "constants.pkl" in names:
        return torch.jit.load(path, "cpu")
    if names & {*EXPORT_MARKS}:
        with path.open("rb") as stream:
            return torch.export.load(stream)
    raise InputError(
        f"{path.name} is no TorchScript or torch.export file, and rsbench unpickles nothing. Give weights as "
        "--weights, with --model FILE.py:factory. A factory may also load and return a scikit-learn model."
    )
