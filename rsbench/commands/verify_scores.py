"""The part of ``rsbench verify`` that checks the attacks on uncertainty: each score at its witness, then the tables."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.repair.taps import Tap
from rsbench.core.classifier import margin_against
from rsbench.core.errors import summary
from rsbench.data.dataset import as_pixels
from rsbench.inputs.scores import Functions
from rsbench.report.claims import BORDER, Verification
from rsbench.report.tables import read_table
from rsbench.report.uncertainty import score_tables
from rsbench.storage import keys, migrations
from rsbench.storage.store import Store
from rsbench.threats import ThreatGrid
from rsbench.uq import goals
from rsbench.uq.record import ScoreRecord
from rsbench.uq.scores.function import ScoreFunction, placed, with_users

_HOLDS, _BORDERLINE = 1e-4, 1e-2  # by how much of its value a score may fall short under other rounding
_NEGLIGIBLE = 1e-7  # rounding alone decides among smaller scores
_COLUMNS = ["model", "seed", "attack", "index", "broken_at", "status", "lead", "score"]
Checked = tuple[ScoreRecord, list[pd.DataFrame]]


def check_scores(
    store: Store, listed: dict[str, Any], model: DeployedModel, grid: ThreatGrid, own: Functions
) -> Checked:
    """A claim is a score that an attack moved at some ε. Its ``lead`` is how much further the witness moves it."""
    scores, witnesses = keys.of_scores(listed["key"], grid.domain.recorded())
    evidence = store.require(witnesses, listed["evidence"])
    card, arrays = evidence.card, {name: tensor.numpy() for name, tensor in evidence.tensors.items()}
    record = ScoreRecord.unpacked(listed["name"], listed["seed"], card, arrays)
    assert model.probe is not None
    fitted = {
        name: placed(store.require(scores, key).tensors, model.probe.device) for name, key in card["fitted"].items()
    }
    function = ScoreFunction(model, fitted, card["layer"] and Tap(*card["layer"]), with_users(model.model, own))
    done, claims = Counter[str](), []
    for attack in card["attacks"]:  # one for each shard
        aim, saved = goals.AIMS[attack["aim"]], store.require(witnesses, attack["key"])
        names, index = record.kinds if aim is goals.UNCOVERED else record.names, np.array(saved.card["index"])
        name = f"{aim.name}:{attack['ood']}".removesuffix(":")
        claimed = aim.sign * _scores_of(record, aim, attack["ood"])[done[name] :][: len(index)]
        done[name] += len(index)
        rows, levels, columns = cells = np.nonzero(claimed[:, 1:] != claimed[:, :-1])
        table = pd.DataFrame({"index": index[rows], "broken_at": np.array(grid.eps, float)[levels + 1]})
        table = table.assign(status="missing", lead=np.nan, score=np.array(names)[columns])
        places = torch.full(claimed.shape, -1).index_put_(tuple(saved.tensors["cells"].T), saved.tensors["places"])
        if (has := (places[cells] >= 0).numpy()).any():
            x, labels = as_pixels(saved.tensors["clean"])[rows[has]], saved.tensors["labels"][rows[has]]
            points, values = saved.tensors["points"][places[cells][has]], claimed[:, 1:][cells][has]
            inside = grid.contains(points, x, torch.tensor(levels[has] + 1)).numpy()
            status, table.loc[has, "lead"] = _weigh(function, aim, names, points, labels, columns[has], values)
            table.loc[has, "status"] = np.where(inside, status, "false")
        claims.append(table.assign(model=record.model, seed=record.seed, attack=name))
    return record, claims


def _weigh(
    function: ScoreFunction, aim: goals.Aim, names: list[str], x: Tensor, labels: Tensor, columns: Any, claimed: Any
) -> tuple[np.ndarray, np.ndarray]:
    """(status, lead) of each witness."""
    assert function.deployed.probe is not None
    raw, scores = function.read(names, x.to(function.deployed.probe.device), labels)
    log_probs, found = function.model.log_probs(raw).cpu(), aim.sign * scores.cpu().numpy()[range(len(x)), columns]
    lead = np.subtract(found, claimed, out=np.zeros_like(found), where=found != claimed)
    shortfall = -lead / (np.nan_to_num(np.abs(claimed), posinf=0) + _NEGLIGIBLE)
    allowed, at_border = (
        aim.allows(log_probs, labels).numpy(),
        (margin_against(log_probs, labels).abs() < BORDER).numpy(),
    )
    tests = [allowed & (shortfall <= _HOLDS), (allowed | at_border) & (shortfall <= _BORDERLINE)]
    return np.select(tests, ["holds", "borderline"], "false"), lead


def _scores_of(record: ScoreRecord, aim: goals.Aim, ood: str) -> np.ndarray:
    if aim.answer == "label":
        return record.ranking[record.right == (aim is goals.UNDERCONFIDENT)]
    return record.ood[ood] if aim is goals.FAMILIAR else record.uncovered if aim is goals.UNCOVERED else record.hidden


def check_tables(folder: Path, checked: Sequence[Checked], grid: ThreatGrid, problems: Sequence[str]) -> Verification:
    """The tables must be those that the checked scores give."""
    problems, tables = [*problems], score_tables([record for record, _ in checked], grid.eps)
    for name, table in zip(("ood.csv", "calibration.csv"), tables, strict=True) if not problems else ():
        try:
            written = migrations.ood_table(read_table(folder / name), table)
            pd.testing.assert_frame_equal(written[table.columns], table, check_dtype=False)
        except (AssertionError, KeyError) as error:
            problems.append(f"{name} disagrees with the stored scores ({summary(error)}).")
    claims = [table[_COLUMNS] for _, found in checked for table in found if len(table)]
    return Verification(pd.concat(claims or [pd.DataFrame(columns=_COLUMNS)]), tuple(problems))
