"""A model's answers for single images, as a table and in words."""

from collections.abc import Sequence

import pandas as pd
from torch import Tensor

from rsbench.core.classifier import Classifier
from rsbench.models.external.wrapper import Wrapped
from rsbench.models.random_sets import RandomSetReader
from rsbench.uq.metrics import accepted
from rsbench.uq.record import Thresholds

_SETS = 3
_OWN_RULE = "its own rule"
_LIGHTEST = 0.005


def answers_table(
    model: Classifier,
    raw: Tensor,
    names: Sequence[str],
    scores: Tensor,
    thresholds: Thresholds | None,
    class_names: Sequence[str],
) -> pd.DataFrame:
    """The first of ``names`` decides what is accepted."""
    class_names = [*class_names, *map(str, range(len(class_names), model.n_classes))]
    classes = model.log_probs(raw).cpu().argmax(1)
    top = model.stated_log_probs(raw).cpu().gather(1, classes[:, None])[:, 0]
    values = scores.cpu().numpy()
    table = pd.DataFrame(
        {
            "class": [class_names[k] for k in classes.tolist()],
            "probability": top.exp().numpy(),
            "accepted": pd.array(
                accepted(values[:, 0], thresholds.scores[0]) if thresholds else [None] * len(raw), "boolean"
            ),
            "decided_by": names[0],
            "threshold": thresholds.scores[0] if thresholds else float("nan"),
            **dict(zip(names, values.T, strict=True)),
        }
    )
    if model.reject_rule:
        excess = model.reject_rule.excess(model, raw, model.log_probs(raw)).cpu().numpy()
        table = table.assign(accepted=pd.array(excess <= 0, "boolean"), decided_by=_OWN_RULE, threshold=float("nan"))
    if isinstance(reader := getattr(model, "readout", model), RandomSetReader) and not model.random:
        head = reader.head
        masses, sets = (
            head.masses(model.main(raw) if isinstance(model, Wrapped) else raw).cpu(),
            head.focal_sets.with_full_set().sets,
        )
        table["belief"] = masses.gather(1, classes[:, None])[:, 0].numpy()
        table["plausibility"] = head.plausibility(masses).gather(1, classes[:, None])[:, 0].numpy()
        table["sets"] = [_heaviest(row, sets, class_names) for row in masses]
    return table


def _heaviest(masses: Tensor, sets: Sequence[Sequence[int]], class_names: Sequence[str]) -> str:
    def words(members: Sequence[int]) -> str:
        return "any class" if len(members) == len(class_names) else " or ".join(class_names[k] for k in members)

    heavy, places = (part.tolist() for part in masses.topk(_SETS))
    shown = max(1, sum(mass >= _LIGHTEST for mass in heavy))
    return "; ".join(f"{words(sets[k])}: {mass:.2f}" for mass, k in zip(heavy[:shown], places, strict=False))


def in_words(table: pd.DataFrame) -> str:
    lines: list[str] = []
    last, others = None, ("file", "model", "seed", "class", "probability", "accepted", "decided_by", "threshold")
    scores = table.columns.difference([*others, "belief", "plausibility", "sets"], sort=False)
    for row in table.to_dict("records"):
        if row["file"] != last:
            lines += ([""] if lines else []) + [last := row["file"]]
        who = row["model"] + (f" (seed {row['seed']})" if table["seed"].nunique() > 1 else "")
        verdict = "no threshold to accept it by"
        if row["decided_by"] == _OWN_RULE:
            verdict = f"{'accept' if row['accepted'] else 'REJECT'} (by {_OWN_RULE})"
        elif not pd.isna(row["accepted"]):
            word, sign = ("accept", "≤") if row["accepted"] else ("REJECT", ">")
            verdict = f"{word} ({row['decided_by']} {row[row['decided_by']]:.3g} {sign} {row['threshold']:.3g})"
        lines.append(f"  {who}: {row['class']}, with probability {row['probability']:.3f}; {verdict}")
        lines.append("    " + ", ".join(f"{name} {row[name]:.3g}" for name in scores if pd.notna(row[name])))
        if pd.notna(row.get("sets")):
            lines.append(f"    belief to plausibility [{row['belief']:.3f}, {row['plausibility']:.3f}]; {row['sets']}")
    return "\n".join(lines)
