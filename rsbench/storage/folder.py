"""A run folder: its store, its files, and the manifest of what made them."""

import codecs
import hashlib
import logging
import os
import platform
import re
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from rsbench.core.errors import InputError
from rsbench.core.version import VERSION
from rsbench.storage import migrations
from rsbench.storage.files import json_bytes, read_versioned, write_atomically
from rsbench.storage.store import MemoryStore, Store

log = logging.getLogger(__name__)
FOLDER_FORMAT = 3
STUDY = "study"
_PACKAGES = ("torch", "torchvision", "numpy", "pandas", "scikit-learn", "umap-learn", "timm", "transformers")
_FRACTION = re.compile(rb"\b\d+(\.\d+([eE][+-]?\d+)?|[eE][+-]\d+)")
_REMEDY = "Choose another --out, or remove that file; finished work in store/ stays usable."


def _checksum(name: str, content: bytes) -> str:
    """A table keeps it when a spreadsheet saves it again, with other line ends, quotes and digits."""
    if name.endswith(".csv"):
        content = content.removeprefix(codecs.BOM_UTF8).translate(None, b'"\r').rstrip(b"\n")
        content = _FRACTION.sub(lambda number: b"%.6g" % float(number[0]), content)
    return hashlib.sha256(content).hexdigest()


class RunFolder:
    """Opening one writes nothing. A run of a grid uses the store of the folder that holds it."""

    def __init__(self, path: Path, store: Store | None = None) -> None:
        self.path, self.is_on_disk = path, not isinstance(store, MemoryStore)
        self.store = store or Store(Path(os.path.normpath(path / self.read("settings.json").get("store", "store"))))
        self.stages = self._records()
        """The record of each stage, in the order in which they ran."""

    @classmethod
    def finished(cls, path: str | Path) -> "RunFolder":
        """One that holds the tables of a single run."""
        folder = cls(Path(path))
        if not folder.stages:
            raise InputError(f"{path} is not a run folder: it has no manifest.json. Check the path.")
        if list(folder.stages) == [STUDY]:
            example = folder.path / "cells" / folder.stages[STUDY]["cells"][0]
            raise InputError(f"{path} holds a grid of runs. Name one of them, such as {example}.")
        return folder

    def runs_by_norm(self) -> list[Path]:
        """Its own path; or for a grid whose only axis is the norm, those of its runs."""
        cells = self.stages[STUDY]["cells"] if list(self.stages) == [STUDY] else []
        is_by_norm = cells and all(re.fullmatch(r"norm=\w+", cell) for cell in cells)
        return [self.path / "cells" / cell for cell in cells] if is_by_norm else [self.path]

    def read(self, name: str) -> dict[str, Any]:
        is_there = self.is_on_disk and (self.path / name).is_file()
        return read_versioned(self.path / name, FOLDER_FORMAT, _REMEDY) if is_there else {}

    def _records(self) -> dict[str, dict[str, Any]]:
        return {name: migrations.stage(name, one) for name, one in self.read("manifest.json").get("stages", {}).items()}

    def check_writable(self) -> None:
        existing = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"Cannot write to {self.path}: {existing} is not a writable folder. Choose another --out.")

    def claim(self) -> None:
        self.store.claim()
        self.stages = self._records()  # another command may have just ended

    def changed(self, stage: str) -> list[str]:
        """Its files that are gone, or not as they were written.

        Two stages may write one file, which is then the later one's.
        """
        sums = {name: value for one in self.stages.values() for name, value in one["checksums"].items()}

        def is_intact(name: str) -> bool:
            content = (self.path / name).read_bytes()
            if name in sums:
                return _checksum(name, content) == sums[name]
            return migrations.is_intact_without_checksum(name, content)

        return [name for name in self.stages[stage]["files"] if not ((self.path / name).is_file() and is_intact(name))]

    def holds(self, stage: str, record: Mapping[str, Any], files: Mapping[str, bytes]) -> bool:
        """Whether the stage's files are all here, and were published with this record and these among them."""
        earlier = self.stages.get(stage, {})
        whole = earlier and not self.changed(stage) and all((self.path / name).is_file() for name in files)
        same = whole and json_bytes(record) == json_bytes({name: earlier.get(name) for name in record})
        return bool(same and all((self.path / name).read_bytes() == content for name, content in files.items()))

    def withdraw(self, stage: str) -> None:
        """Remove a stage's files that no longer hold. Its work stays in the store."""
        self._remove(self.stages.pop(stage)["files"])

    def publish(self, stage: str, record: Mapping[str, Any], files: Mapping[str, bytes] | None) -> None:
        """Write a stage's files together with its record in the manifest. With None, its files stay."""
        versions = {"rsbench": VERSION, "python": platform.python_version()}
        versions |= {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
        names = self.stages[stage]["files"] if files is None else sorted(files)
        written = files or {name: (self.path / name).read_bytes() for name in names}
        sums = {name: _checksum(name, written[name]) for name in names}
        made = {**record, "packages": versions, "files": names, "checksums": sums}
        # A folder shows a grid or a single run, never one's tables beside the other's.
        replaced = {name: old for name, old in self.stages.items() if name == stage or STUDY in (name, stage)}
        stages = {name: old for name, old in self.stages.items() if name not in replaced} | {stage: made}
        latest = {name: made[name] for name in ("settings", "data", "device", "packages")}
        contents = {**(files or {}), "manifest.json": json_bytes({"format": FOLDER_FORMAT, **latest, "stages": stages})}
        write_atomically({self.path / name: content for name, content in contents.items()})
        self.stages = self._records()
        self._remove({name for old in replaced.values() for name in old["files"]} - set(names))
        if replaced.keys() - {stage}:
            log.info("The earlier tables of %s are removed. Their work stays in the store.", self.path)
            self._remove(["report.html"])

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.path / name).resolve().is_relative_to(self.path.resolve()):
                (self.path / name).unlink(missing_ok=True)
