"""Each sample's adversarial example at its smallest ε, from the store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.core.texts import decoded
from rsbench.data.dataset import as_pixels
from rsbench.data.given_values import GivenValues
from rsbench.data.layout import Layout
from rsbench.data.units import OwnUnits
from rsbench.report.results import Examples
from rsbench.runners.breaks import broken_at, grid_of, under_any_norm
from rsbench.storage import keys, migrations
from rsbench.storage.folder import RunFolder
from rsbench.storage.store import Store
from rsbench.threats import ThreatGrid


def gathered(store: Store, listed: dict[str, Any], norm: str, grid: ThreatGrid, clean: Tensor) -> Examples:
    """``listed`` is a model as a manifest lists it, and ``clean`` its test samples. No example lies beyond the grid."""
    n, points, top = len(clean), clean.clone(), float(grid.eps[-1])
    found, claimed, attacks = np.full(n, np.inf), np.full(n, np.inf), np.full(n, "", object)
    for subject, start in _shards(store, listed):
        for entry, made_for in under_any_norm(store, keys.RESULTS, subject, listed["seed"]):
            rows, (_, eps) = start + entry.tensors["rows"].numpy(), broken_at(entry, made_for, norm, grid)
            np.minimum.at(claimed, rows[rows < n], eps[rows < n])
        for entry, made_for in under_any_norm(store, keys.WITNESSES, subject, listed["seed"]):
            rows, (attack, eps) = start + entry.tensors["rows"].numpy(), broken_at(entry, made_for, norm, grid)
            better = (rows < n) & (eps <= top) & (eps < found[rows.clip(max=n - 1)])
            points[rows[better]], found[rows[better]] = entry.tensors["points"][better], eps[better]
            attacks[rows[better]] = attack
    return Examples(clean, points, found, attacks, int(((claimed < found) & (claimed <= top)).sum()))


def _shards(store: Store, listed: dict[str, Any]) -> Iterator[tuple[str, int]]:
    sizes = [len(shard["index"]) for shard in store.require(keys.SHARDS, listed["test"]).card["shards"]]
    yield from zip(listed["subjects"], np.cumsum([0, *sizes[:-1]]).tolist(), strict=True)
    yield from ((subject, start) for subject, _, start in listed["overlapping"])


def attacked(out: Path) -> tuple[Store, dict[str, Any], dict[tuple[str, int], dict[str, Any]]]:
    """(the store, the record of the stage, its models). An audit serves if nothing else was attacked."""
    folder = RunFolder.finished(out)
    stages = (folder.stages.get(name) for name in ("attack", "audit"))
    if not (stage := next((one for one in stages if one and one["settings"]["save_adversarial"]), None)):
        raise InputError(f"{out} holds no saved adversarial examples. Attack with --save-adversarial first.")
    return folder.store, stage, {(one["name"], one["seed"]): one for one in stage["models"]}


def given_values(store: Store, stage: dict[str, Any], listed: dict[str, Any]) -> GivenValues | None:
    if "given" in listed:
        tensors = store.require(keys.GIVEN, listed["given"]).tensors
        return GivenValues([(tensors["stored"], tensors["given"].numpy())])
    if not (scale := stage["data"].get("scale")):
        return None
    shards = store.require(keys.SHARDS, listed["test"]).card["shards"]
    images = [store.require(keys.IMAGES, shard["images"]).tensors["images"] for shard in shards]
    return migrations.given_values(torch.cat(images), scale)


def saved(out: Path, slot: tuple[str, int]) -> Examples:
    return saved_with_labels(out, slot)[0]


def saved_with_labels(out: Path, slot: tuple[str, int]) -> tuple[Examples, dict[str, np.ndarray]]:
    """In the order of the source, and for a table in the file's units; with each sample's label and index."""
    store, stage, models = attacked(out)
    shards = store.require(keys.SHARDS, models[slot]["test"]).card["shards"]
    parts = [store.require(keys.IMAGES, shard["images"]).tensors for shard in shards]
    clean, labels = torch.cat([as_pixels(one["images"]) for one in parts]), torch.cat([one["labels"] for one in parts])
    found = gathered(store, models[slot], stage["settings"]["norm"], grid_of(stage, stage["eps"]), clean)
    index = np.concatenate([shard["index"] for shard in shards])
    order, layout = index.argsort(), Layout.from_record(stage["data"])
    about = {"y_test": labels.numpy()[order], "index": index[order]}
    as_given = decoded if stage["data"].get("kind") == "text" else layout.rows if layout else None
    units = OwnUnits(stage["data"].get("scale"), given_values(store, stage, models[slot]), layout)
    dtype = torch.float32 if not layout or layout.is_plain else torch.float64
    inputs = units(found.clean[order], dtype), units(found.points[order], dtype)
    return Examples(*inputs, found.eps[order], found.attacks[order], found.missing, as_given), about
