"""Finished work, filed under a hash of all that decides it.

An entry is ``KEY.safetensors`` and the card ``KEY.json``. The card is renamed into place last, and holds the
checksums of the tensors and of itself, so an entry is either whole or absent.
"""

import hashlib
import json
import logging
import multiprocessing
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from rsbench.core.errors import InputError, summary
from rsbench.storage import migrations
from rsbench.storage.files import json_bytes, write_atomically

log = logging.getLogger(__name__)
STORE_FORMAT = 2
WORKER, UNGUARDED = "rsbench-worker", 86
"""The name of a worker process, and its exit status if the script that it imports calls rsbench."""
Card = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    card: dict[str, Any]
    tensors: dict[str, Tensor]


def _checksum(card: Card) -> str:
    return hashlib.sha256(json_bytes({name: card[name] for name in card if name != "card_sha256"})).hexdigest()


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = FileLock(root / ".lock")

    def claim(self) -> None:
        """One command at a time writes to a run folder. The lock ends with `release`, or with the process."""
        if self._lock.is_locked:
            return
        if multiprocessing.current_process().name == WORKER and not multiprocessing.parent_process():
            raise SystemExit(UNGUARDED)  # it would wait for ever for its parent's lock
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
            card, content = (
                migrations.card(json.loads(card_path.read_bytes()), key, _checksum),
                tensor_path.read_bytes(),
            )
            is_whole = card["card_sha256"] == _checksum(card) and card["sha256"] == hashlib.sha256(content).hexdigest()
            cause = "a checksum differs"
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            is_whole, cause = False, summary(error)
        if not is_whole:
            log.warning("%s does not match its card (%s), so it is not used.", tensor_path, cause)
            return None
        if card["format"] > STORE_FORMAT:
            raise InputError(f"{card_path} has format {card['format']}, which a later release wrote. Upgrade rsbench.")
        return Entry(card, safetensors.torch.load(content))

    def put(self, namespace: str, key: str, card: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Entry:
        """Store an entry, and return it as `get` would, so that a resumed run sees just what this one does."""
        content = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()})
        whole = {**card, "format": STORE_FORMAT, "sha256": hashlib.sha256(content).hexdigest()}
        text = json_bytes(whole | {"card_sha256": _checksum(whole)})
        entry = Entry(json.loads(text), safetensors.torch.load(content))
        self._write(namespace, key, entry, text, content)
        return entry

    def _write(self, namespace: str, key: str, entry: Entry, card: bytes, tensors: bytes) -> None:
        card_path, tensor_path = self._paths(namespace, key)
        write_atomically({tensor_path: tensors, card_path: card})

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

    def has(self, namespace: str) -> bool:
        return (self.root / namespace).exists()

    def discard(self, namespace: str, key: str) -> None:
        for path in self._paths(namespace, key):
            path.unlink(missing_ok=True)

    def discard_namespace(self, namespace: str) -> None:
        shutil.rmtree(self.root / namespace, ignore_errors=True)

    def _paths(self, namespace: str, key: str) -> tuple[Path, Path]:
        return self.root / namespace / f"{key}.json", self.root / namespace / f"{key}.safetensors"


class MemoryStore(Store):
    """For a call that has no run folder. It touches no disk."""

    def __init__(self) -> None:
        self.root, self._entries = Path("store"), defaultdict[str, dict[str, Entry]](dict)

    def get(self, namespace: str, key: str) -> Entry | None:
        return self._entries[namespace].get(key)

    def _write(self, namespace: str, key: str, entry: Entry, card: bytes, tensors: bytes) -> None:
        self._entries[namespace][key] = entry

    def list_keys(self, namespace: str) -> list[str]:
        return sorted(self._entries[namespace])

    def has(self, namespace: str) -> bool:
        return any(name.startswith(namespace) and entries for name, entries in self._entries.items())

    def discard(self, namespace: str, key: str) -> None:
        self._entries[namespace].pop(key, None)

    def discard_namespace(self, namespace: str) -> None:
        self._entries[namespace].clear()
