"""Writing files so that a kill or a full disk leaves the old ones whole, and reading versioned JSON."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rsbench.core.errors import InputError, summary


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are safely on disk; then they are renamed in the order given."""
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.tmp") for path in files}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as stream:
                stream.write(files[path])
                stream.flush()
                os.fsync(stream.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def read_versioned(path: Path, version: int, remedy: str) -> dict[str, Any]:
    """A JSON file of ours, whose ``format`` must be one that this release knows."""
    try:
        content = json.loads(path.read_bytes())
        found = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} as a file that rsbench wrote ({summary(error)}). {remedy}") from error
    if found > version:
        raise InputError(f"{path} has format {found}, and this rsbench reads up to {version}. Upgrade rsbench.")
    return content
