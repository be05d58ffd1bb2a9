"""``rsbench.perturb``: one attack on one batch, with no run folder and no tables."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.judge import Judge
from rsbench.attacks.libraries.own import FROM_PYTHON, name_of
from rsbench.attacks.registry import aimed, find_attacks
from rsbench.attacks.targeted import Toward, rule_for
from rsbench.config.fields import plain
from rsbench.config.settings import Settings, checked_settings
from rsbench.core.classifier import decide
from rsbench.core.compute import batcher_for
from rsbench.core.errors import InputError, unknown
from rsbench.core.seeds import make_generator
from rsbench.core.texts import are_texts
from rsbench.data.dataset import as_pixels
from rsbench.data.loaders import is_loader
from rsbench.inputs.handles import ModelHandle
from rsbench.inputs.in_memory import Passed
from rsbench.pipeline.in_memory import keywords_of
from rsbench.pipeline.preflight import check_threat
from rsbench.report.results import Examples

_OF_RUNS = {
    "seeds",
    "limit",
    "shard_size",
    "save_adversarial",
    "claimed",
    "time_limit",
    "max_queries",
    "expect_clean",
    "name",
    "task",
    "ignore_label",
}


@dataclass(frozen=True)
class Perturbed:
    x: Any
    """Like the inputs: each one's adversarial example, else the attack's strongest point within ε."""
    success: Tensor
    """[n] bool: where the model's answer for ``x`` is wrong, or with ``toward``, the target."""
    passes: int
    """The forward and backward passes of the attack, counted for each sample."""


def perturb(
    model: Any, x: Any, y: Any, eps: Any, attack: Any = None, norm: Any = None, seed: int = 0, **settings: Any
) -> Perturbed:
    """Attack a batch ``x`` [n, ...] with true labels ``y`` [n]. The settings are those of `evaluate`.

    It writes and prints nothing, and leaves the model's mode and gradients as they were. A sample that is wrong
    already is returned as it is. The default is ``pgd`` in L∞, or for texts ``adaptive`` on words.
    """
    known = [name for name in keywords_of("attack") if name not in _OF_RUNS]
    if strange := settings.keys() - {*known}:
        raise unknown("keyword", min(strange), known)
    if is_loader(x):
        raise InputError("perturb takes one batch. Call it for each batch of the loader, or use evaluate.")
    attack = attack or ("adaptive" if are_texts(x) else "pgd")
    passed, spec = Passed(model, x, y, settings), FROM_PYTHON + name_of(attack) if callable(attack) else attack
    values = settings | {"eps": eps, "norm": norm, "attack": spec, "seeds": seed}
    checked = checked_settings({name: plain(value) for name, value in values.items() if value is not None})
    grid = checked.grid()
    attacks = find_attacks(checked.attack, grid.norm, {spec: attack} if callable(attack) else None)
    if len(grid) > 1 or len(attacks) > 1 or len(checked.seeds) > 1 or eps is None:
        raise InputError("perturb takes one ε, one attack and one seed. For several, use evaluate.")
    if np.ndim(y) > 2:
        raise InputError("perturb takes one class a sample. For masks, use evaluate.")
    with passed.opened(checked, "attack") as given:
        handle, test = given.model, given.model.dataset.test
        grid = replace(grid, domain=handle.dataset.domain)
        check_threat(handle.dataset, grid)
        deployed = DeployedModel(handle.load(), checked.draws, batcher_for(checked.batch_size, given.device))
        surrogate = replace(deployed, model=given.surrogate.load()) if given.surrogate else None
        if attacks[0].needs_surrogate and not surrogate:
            raise InputError(f"{attacks[0].name} needs a surrogate. Pass a second model as surrogate=...")
        clean, labels = as_pixels(test.images(), given.device), test.labels.to(given.device)
        chosen, targets = _aimed(attacks[0], checked, handle)
        log_probs, excess = (one.to(given.device) for one in deployed.answers(clean, is_clean=True))
        answers, points = decide(log_probs), clean.clone()
        success = (answers != labels if targets is None else answers == targets.to(labels)) & ~(excess > 0)
        rows = (~success & bool(grid.eps[0])).nonzero()[:, 0]
        if targets is not None:
            rows = rows[(targets.to(labels) != labels)[rows]]
            chosen = replace(chosen, goal=replace(chosen.goal, target_classes=targets.to(labels)[rows]))  # type: ignore[type-var]
        arguments = (
            grid,
            checked.attack_config,
            make_generator(checked.seeds[0], chosen.name, checked.norm, 0),
            surrogate,
        )
        result = run_attack(chosen, deployed, clean[rows], labels[rows], *arguments, prepare=Judge.keep_strongest)
        success[rows] = result.broken[:, 0].to(success)
        points[rows] = grid.norm.apply(clean[rows], result.judge.strongest())
    order, nothing = test.index.argsort(), np.zeros(len(test))
    found = given.given.like(
        x, Examples(clean.cpu(), points.cpu(), nothing, nothing, 0), test.index, passed.takes_tensors
    )
    success = success[torch.from_numpy(order)].to(found.points.device)
    return Perturbed(found.as_given(found.points), success, result.judge.counter.passes)


def _aimed(attack: Attack, settings: Settings, model: ModelHandle) -> tuple[Attack, Tensor | None]:
    if not settings.toward:
        return attack, None
    rule, test = rule_for(settings.toward, model.dataset.class_names), model.dataset.test
    if rule.isdecimal() and int(rule) not in model.answers:
        raise InputError(
            f"{model.name} never answers with class {rule}. Give --toward one of 0 to {model.answers[-1]}."
        )
    return aimed(attack, rule), Toward(rule).targets_of(test.labels, test.index, model.answers)
