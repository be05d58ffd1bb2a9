"""Finished work, filed under a hash of all that decides it.

An entry is ``KEY.safetensors`` and the card ``KEY.json``. The card is renamed into place last, and holds the
tensors' checksum, so an entry is either whole or absent.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.storage.files import json_bytes, write_atomically

log = logging.getLogger(__name__)
STORE_FORMAT = 1
Card = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    card: dict[str, Any]
    tensors: dict[str, Tensor]


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = FileLock(root / ".lock")

    def claim(self) -> None:
        """One command at a time writes to a run folder. The lock ends with `release`, or with the process."""
        if self._lock.is_locked:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            log.info("Another command is working in %s. Waiting for it to end.", self.root.parent)
            self._lock.acquire()

    def release(self) -> None:
        self._lock.release()

    def get(self, namespace: str, key: str) -> Entry | None:
        """The entry, or None if it is absent or was damaged after it was written."""
        card_path, tensor_path = self._paths(namespace, key)
        if not card_path.exists():
            return None
        try:
            card, content = json.loads(card_path.read_bytes()), tensor_path.read_bytes()
            if card["sha256"] == hashlib.sha256(content).hexdigest():
                return Entry(card, safetensors.torch.load(content))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            pass
        log.warning("%s does not match its card, so it is not used.", tensor_path)
        return None

    def put(self, namespace: str, key: str, card: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Entry:
        """Store an entry, and return it as `get` would, so that a resumed run sees just what this one does."""
        content = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()})
        text = json_bytes({"format": STORE_FORMAT, **card, "sha256": hashlib.sha256(content).hexdigest()})
        card_path, tensor_path = self._paths(namespace, key)
        write_atomically({tensor_path: content, card_path: text})
        return Entry(json.loads(text), safetensors.torch.load(content))

    def require(self, namespace: str, key: str) -> Entry:
        if (entry := self.get(namespace, key)) is None:
            raise InputError(f"{self._paths(namespace, key)[1]} is missing or was changed. Copy the whole run folder.")
        return entry

    def get_or_put(self, namespace: str, key: str, make: Callable[[], tuple[Any, Any]]) -> Entry:
        """``make`` gives the card and the tensors."""
        return self.get(namespace, key) or self.put(namespace, key, *make())

    def entries(self, namespace: str) -> list[Entry]:
        return [entry for key in self.list_keys(namespace) if (entry := self.get(namespace, key))]

    def list_keys(self, namespace: str) -> list[str]:
        return sorted(path.stem for path in (self.root / namespace).glob("[!.]*.json"))

    def discard(self, namespace: str, key: str) -> None:
        for path in self._paths(namespace, key):
            path.unlink(missing_ok=True)

    def discard_namespace(self, namespace: str) -> None:
        shutil.rmtree(self.root / namespace, ignore_errors=True)

    def _paths(self, namespace: str, key: str) -> tuple[Path, Path]:
        return self.root / namespace / f"{key}.json", self.root / namespace / f"{key}.safetensors"
