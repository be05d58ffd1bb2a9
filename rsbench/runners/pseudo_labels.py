"""Pseudo-labels: a model labels the pool samples of which it is surest, and is trained again on them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.core.classifier import complement
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split
from rsbench.data.pools import joined
from rsbench.runners.learner import Learner
from rsbench.uq.acquisition import read_pool

ACCEPTED_SHARES = (0.2, 0.4, 0.6)


def compare_filters(learner: Learner, labelled: Split, rest: Split, ood: Split) -> Iterator[dict[str, Any]]:
    """A row for no pseudo-labels, and for each filter and number accepted. The splits are `Learner.inputs`."""
    mixed = joined(rest, ood)

    def answers(deployed: DeployedModel) -> dict[str, Tensor]:
        raw = read_pool(deployed, mixed)
        log_probs, own = deployed.model.log_probs(raw), deployed.model.uncertainty(raw)
        found = {"classes": log_probs.argmax(1), "top_probability": complement(log_probs).amin(1)}
        return found | ({"vacuity": own["vacuity"]} if "vacuity" in own else {})

    first = learner.round(labelled, ["pseudo-labels", mixed.fingerprint], answers)
    yield {"filter": "none", "accepted": 0, "accuracy": first.card["accuracy"]}
    scores = dict(first.tensors)
    classes, shuffled = (
        scores.pop("classes"),
        torch.randperm(len(mixed), generator=make_generator(learner.seed, "ties")),
    )
    for name, score in sorted(scores.items()):
        surest = shuffled[score[shuffled].argsort(stable=True)].numpy()
        for count in dict.fromkeys(max(1, round(share * len(mixed))) for share in ACCEPTED_SHARES):
            accepted = np.sort(surest[:count])
            inside = accepted[accepted < len(rest)]
            again = learner.round(joined(labelled, replace(mixed, labels=classes)[accepted]), None, lambda _: {})
            yield {
                "filter": name,
                "accepted": count,
                "ood_let_in": (count - len(inside)) / len(ood),
                "ood_among_accepted": (count - len(inside)) / count,
                "label_accuracy": float((classes[inside] == rest.labels[inside]).double().mean()),
                "rarest_class": int(classes[accepted].bincount(minlength=learner.untrained.n_classes).min()),
                "accuracy": again.card["accuracy"],
            }
