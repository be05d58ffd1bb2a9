"""Which stored results are this model's.

Floats differ in their last bits between machines, devices and thread counts, so a hash of a user's model's outputs
cannot find its results again. Each key therefore has a record of what its model gave, on fixed noise and on every test
sample that it was run on. A model with the same code and weights gets that key if it agrees with the whole record.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.core.classifier import decide
from rsbench.core.digest import digest
from rsbench.core.domain import Domain
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split, as_pixels
from rsbench.models.external.examine import Examined
from rsbench.storage import keys, migrations
from rsbench.storage.store import Store

_ROUNDING = {torch.float16: 1e-2, torch.bfloat16: 1e-1}  # of a row's length; otherwise 1e-4
_OF_GRADIENTS = 100  # times that, since rounding may tip a ReLU
_WIDTH, _PERTURBED, _AT_ONCE = 8, 32, 256


class Behaviour(NamedTuple):
    inputs: Tensor
    """[n]: a hash of each input."""
    outputs: Tensor
    """[n, 8]: a fixed projection of what the model gave for it."""
    slack: Tensor
    """[n]: how far rounding may move that."""

    def agrees_with(self, other: "Behaviour") -> bool:
        _, ours, theirs = np.intersect1d(self.inputs, other.inputs, return_indices=True)
        return bool(((self.outputs[ours] - other.outputs[theirs]).norm(dim=1) <= self.slack[ours]).all())


def _sketch(names: list[object], values: Tensor, rounding: float) -> Behaviour:
    values = values.detach().cpu().double().flatten(1).nan_to_num(-1.0, 1e3, -1e3)
    outputs = values @ torch.randn(values.shape[1], _WIDTH, generator=make_generator("sketch")).double()
    lengths = outputs.norm(dim=1)
    inputs = torch.tensor([int(digest(name)[:15], 16) for name in names])
    return Behaviour(inputs, outputs, rounding * lengths.clamp_min(lengths.median()))


def behaviour_of(
    seen: Examined, model: DeployedModel, test: Split, domain: Domain, device: torch.device
) -> tuple[Behaviour, Tensor]:
    """And the model's answers. A few samples are also perturbed, since a defence may leave clean ones alone."""
    rounding = _ROUNDING.get(getattr(seen.model, "input_dtype", torch.float32), 1e-4)
    parts = [
        _sketch(
            [[name, seen.probed] if seen.probed else name],
            values.flatten()[None],
            rounding * _OF_GRADIENTS ** (name == "gradient"),
        )
        for name, values in seen.probes.items()
    ]
    answers, once = [], replace(model, draws=1)
    for start in range(0, len(test), _AT_ONCE):
        x = as_pixels(test[start : start + _AT_ONCE].images())
        noise = torch.rand(x.shape[1:], generator=make_generator("sketch"))
        inputs = x if start else torch.cat([x, domain.nearby(x[:_PERTURBED], noise)])
        (raw,) = model.batcher.map(lambda part: (once.outputs(part.to(device)),), inputs)
        parts.append(_sketch([*inputs], seen.model.class_scores(raw), rounding))
        answers.append(decide(seen.model.log_probs(raw[: len(x)])).cpu())
    return Behaviour(*map(torch.cat, zip(*parts, strict=True))), torch.cat(answers)


def identify(store: Store, namespace: str, behaviour: Behaviour, exact: str | None) -> str:
    """The key of the recorded model that agrees, else a new one.

    ``exact`` is the hash of its outputs' bits, which serves unless another model has it.
    """
    records: dict[str, list[Behaviour]] = {}
    for entry in store.entries(namespace):
        records.setdefault(entry.card["model"], []).append(Behaviour(**entry.tensors))
    for key, known in sorted(records.items()):
        if all(map(behaviour.agrees_with, known)):
            return key
    return exact if exact and exact not in records else digest([namespace, *behaviour])


def record(store: Store, namespace: str, behaviour: Behaviour, key: str) -> None:
    """Call before any result is filed under the key. Records are only added, so processes need no lock."""
    store.get_or_put(namespace, digest([key, behaviour.inputs]), lambda: ({"model": key}, behaviour._asdict()))


def contradicts(store: Store, key: str, shards: list[Split], answers: Tensor) -> bool:
    """Whether the clean answers that are stored under the key for these first shards are others."""
    entries = (store.get(f"{keys.RESULTS}/{keys.subject(key, one.fingerprint, None)}", keys.CLEAN) for one in shards)
    stored = (entry.tensors["predictions"] if entry else None for entry in entries)
    return migrations.contradicts(stored, answers.split([len(shard) for shard in shards]))
