"""Work of earlier formats, brought up to date as it is read. No other file knows an earlier format.

Format 1 has no checksums of cards or tables, no records of users' models' behaviour, and no sizes of examples in other
norms than their own. Neither it nor format 2 keeps the values that a user gave for a table, or the kinds of its
columns, which were all real.
"""

from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rsbench.core.code_digest import source_digest
from rsbench.core.digest import digest
from rsbench.data.given_values import GivenValues
from rsbench.data.layout import EVERY_COLUMN, Column, Layout

Card = dict[str, Any]
_RESULT_KEY = ("attack", "version", "eps", "knobs", "shard", "surrogate")


def card(content: Card, key: str, checksum: Callable[[Card], str]) -> Card:
    """One without a checksum gets it, unless it is a result that does not give its own key."""
    if "gaussians" in content:  # the evidence of the attacks on uncertainty
        is_whole = content.get("card_sha256", checksum(content)) == checksum(content)
        content = content | {"fitted": {"mahalanobis": content["gaussians"]} if content["gaussians"] else {}}
        content["card_sha256"] = checksum(content) if is_whole else ""
    if "card_sha256" in content or content["format"] != 1:
        return content
    is_result = content.keys() & {"knobs", "surrogate"}
    is_whole = not is_result or digest({name: content[name] for name in _RESULT_KEY}) == key
    return content | {"card_sha256": checksum(content) if is_whole else ""}


def stage(name: str, record: Card) -> Card:
    """A stage's record in the manifest, with the fields that were added later."""
    if "checksums" not in record:  # nor did an audit then follow the ledger
        record = record | {"checksums": {}, "follows_ledger": name == "attack"}
    if name == "attack":
        asked = record["settings"]["attack"] or ["transfer"]
        record = {"own_attacks": {}, "transfers": "transfer" in asked} | record
    if name == "uncertainty":
        record = {"has_witnesses": False} | record
    data: Any = record.get("data") or {}
    if "features" in data and "layout" not in data:
        record = record | {"data": data | {"layout": Layout(tuple(map(Column, data["features"]))).recorded()}}
    if "test" in record:
        models: Any = record["models"]
        record = record | {"models": [{"test": record["test"], "overlapping": []} | one for one in models]}
    return record


def memory(content: Card, stages: Container[str], data: Any) -> Card:
    """What ``settings.json`` holds. ``data`` is that of the command, which may be the same file in a new place."""
    settings = content.get("settings", {})
    if content.get("format", 3) < 3 and ("regress" in stages or (settings.get("target") and not settings.get("text"))):
        has_moved = isinstance(data, str) and Path(data).name == Path(str(settings.get("data"))).name
        return content | {"settings": settings | {"real": [EVERY_COLUMN]} | ({"data": data} if has_moved else {})}
    return content


def report_options(folder: Path) -> Card:
    """A report did not record them. One that has no pictures of samples must not gain any."""
    images = not (folder / "report.html").exists() or any(folder.glob("report/example_*.png"))
    return {"images": images, "baseline": None, "names": {}}


def is_intact_without_checksum(name: str, content: bytes) -> bool:
    """Only a table's cut-off line shows."""
    return not name.endswith(".csv") or content.endswith(b"\n")


def earlier_version_of(competitor_file: str) -> str:
    """Checkpoints hashed only the modules that lie beside the file or in the working folder."""
    return source_digest(competitor_file, further=[])


def checkpoint_key(description: Card, stored: Container[str]) -> str:
    """Adversarial training kept its last epoch, so its keys lack the validation split and the domain."""
    earlier = digest({name: value for name, value in description.items() if name not in ("validation", "domain")})
    return earlier if earlier in stored else digest(description)


def contradicts(stored: Iterable[Tensor | None], answers: Iterable[Tensor]) -> bool:
    """A user's model adopts the results that format 1 filed under its key, unless their clean answers are others."""
    return any(old is not None and not torch.equal(old, new) for old, new in zip(stored, answers, strict=True))


def given_values(shares: Tensor, scale: Any) -> GivenValues:
    """A table's value was rounded if a whole number lay within 5e-7 of its range."""
    low, span = torch.tensor(scale)[:, torch.tensor(scale[1]) > 0]
    rows = torch.addcmul(low, shares.flatten(1), span)
    return GivenValues([(shares, rows.round().where((rows.round() - rows).abs() <= 5e-7 * span, rows).numpy())])


def ood_table(written: Any, recomputed: Any) -> Any:
    """``ood.csv`` had no OSCR."""
    return written.assign(oscr=recomputed["oscr"]) if "oscr" in recomputed and "oscr" not in written else written
