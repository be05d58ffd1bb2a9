"""The part of ``rsbench verify`` that checks the attacks on uncertainty: each score at its witness, then the tables."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.threats.base import ThreatGrid
from rsbench.core.classifier import rival_margin
from rsbench.core.errors import InputError, summary
from rsbench.data.dataset import as_pixels
from rsbench.report.claims import BORDER, Verification
from rsbench.report.tables import as_text, csv_bytes
from rsbench.report.uncertainty import score_tables
from rsbench.storage import keys
from rsbench.storage.store import Entry, Store
from rsbench.uq import goals
from rsbench.uq.mahalanobis import Gaussians
from rsbench.uq.record import ScoreRecord
from rsbench.uq.scores import ScoreFunction

_HOLDS, _BORDERLINE = 1e-4, 1e-2  # by how much of its value a score may fall short under other rounding
_NEGLIGIBLE = 1e-9
_COLUMNS = ["model", "seed", "attack", "index", "broken_at", "status", "lead", "score"]
Checked = tuple[ScoreRecord, list[pd.DataFrame]]


def check_scores(
    store: Store, listed: dict[str, Any], model: DeployedModel, grid: ThreatGrid, device: torch.device
) -> Checked:
    """A claim is a score that an attack moved at some ε. Its ``lead`` is how much further the witness moves it."""
    scores, witnesses = keys.of_scores(listed["key"])

    def get(namespace: str, key: str) -> Entry:
        if (entry := store.get(namespace, key)) is None:
            raise InputError(f"{store.root / namespace / key}.safetensors is missing or was changed. Copy it again.")
        return entry

    card, tensors = vars(get(witnesses, listed["evidence"])).values()
    record = ScoreRecord.unpacked(
        listed["name"], listed["seed"], card, {name: t.numpy() for name, t in tensors.items()}
    )
    function = ScoreFunction(model, card["gaussians"] and Gaussians(**get(scores, card["gaussians"]).tensors))
    done: dict[tuple[str, str], int] = {}
    claims = []
    for attack in card["attacks"]:
        aim, saved = goals.AIMS[attack["aim"]], get(witnesses, attack["key"])
        names, index = record.kinds if aim is goals.UNCOVERED else record.names, np.array(saved.card["index"])
        start = done.get(part := (aim.name, attack["ood"]), 0)
        done[part] = start + len(index)
        claimed = aim.sign * _scores_of(record, aim, attack["ood"])[start : done[part]]
        rows, levels, columns = cells = np.nonzero(claimed[:, 1:] != claimed[:, :-1])
        places = torch.full(claimed.shape, -1).index_put_(tuple(saved.tensors["cells"].T), saved.tensors["places"])[
            cells
        ]
        status, lead = np.full(len(rows), "missing", object), np.full(len(rows), np.nan)
        if (has := (places >= 0).numpy()).any():
            x, labels = as_pixels(saved.tensors["clean"], device)[rows[has]], saved.tensors["labels"][rows[has]]
            points, value = saved.tensors["points"][places[has]].to(device), claimed[rows, levels + 1, columns][has]
            raw, found = function.read(names, points, labels.to(device))
            log_probs, found = (
                model.model.log_probs(raw).cpu(),
                aim.sign * found.cpu().numpy()[range(len(x)), columns[has]],
            )
            lead[has] = np.where(found == value, 0.0, found - np.where(found == value, 0.0, value))
            inside, allowed = (
                grid.contains(points, x, torch.tensor(levels[has] + 1)).cpu(),
                aim.allows(log_probs, labels),
            )
            nearly = allowed | (rival_margin(log_probs, labels).abs() < BORDER)
            within = [
                lead[has] >= -share * np.nan_to_num(np.abs(value), posinf=0) - _NEGLIGIBLE
                for share in (_HOLDS, _BORDERLINE)
            ]
            tests = [(inside & allowed).numpy() & within[0], (inside & nearly).numpy() & within[1]]
            status[has] = np.select(tests, ["holds", "borderline"], "false")
        who = as_text(record.model), record.seed, ":".join(filter(None, part))
        values = *who, index[rows], np.array(grid.eps, float)[levels + 1], status, lead, np.array(names)[columns]
        claims.append(pd.DataFrame(dict(zip(_COLUMNS, values, strict=True))))
    return record, claims


def _scores_of(record: ScoreRecord, aim: goals.Aim, ood: str) -> np.ndarray:
    if aim.answer == "label":
        return record.ranking[record.right == (aim is goals.UNDERCONFIDENT)]
    return record.ood[ood] if aim is goals.FAMILIAR else record.uncovered if aim is goals.UNCOVERED else record.hidden


def check_tables(folder: Path, checked: Sequence[Checked], grid: ThreatGrid, problems: Sequence[str]) -> Verification:
    """The tables must be those that the checked scores give."""
    problems, tables = [*problems], score_tables([record for record, _ in checked], grid.eps)
    for name, table in zip(("ood.csv", "calibration.csv"), tables, strict=True) if not problems else ():
        try:
            expected = pd.read_csv(io.BytesIO(csv_bytes(table)))
            pd.testing.assert_frame_equal(pd.read_csv(folder / name)[expected.columns], expected, check_dtype=False)
        except (AssertionError, KeyError, OSError, ValueError) as error:
            problems.append(f"{name} disagrees with the stored scores ({summary(error)}).")
    claims = [table for _, found in checked for table in found if len(table)]
    return Verification(pd.concat(claims or [pd.DataFrame(columns=_COLUMNS)]), tuple(problems))
