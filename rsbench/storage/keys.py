"""Every key and namespace of the store. Run folders depend on each word here, so none may change.

Raise a version when a change of code makes stored work stale. A later field goes in only when it is not at its default.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rsbench.attacks.attack import Attack
from rsbench.attacks.context import AttackConfig
from rsbench.core.digest import digest
from rsbench.models.competitor import Blueprint, Role
from rsbench.models.external.examine import Examined
from rsbench.threats import ThreatGrid
from rsbench.training.loop import Recipe
from rsbench.uq.attack import SCHEDULES

_BUDGET, _TRAINING, _JUDGE, _SCORES, _SCORE_ATTACK = 1, 1, 1, 1, 2  # the versions
_REGRESSOR, _REGRESSION_ATTACK, _ACTIVE, _PROOFS, _ELEMENTS = 1, 1, 1, 2, 1
_RECIPE = ("epochs", "batch_size", "learning_rate", "cooldown", "weight_decay", "augmentation")
BUDGETS, CHECKPOINTS, UNFINISHED, SHARDS, IMAGES = "budgets", "checkpoints", "unfinished", "shards", "images"
RESULTS, WITNESSES, SCORES, CLEAN = "attacks", "witnesses", "uncertainty", "clean"
REGRESSORS, REGRESSION, ROUNDS, GIVEN, SYNONYMS = "regressors", "regression", "active", "given", "synonyms"


def budget(method: str, count: int, added: Any, extractor: str, data: Sequence[Any]) -> dict[str, Any]:
    return {"version": _BUDGET, "method": method, "count": count, "added": added, "extractor": extractor, "data": data}


def checkpoint(
    version: int | str, role: Role, seed: int, options: Mapping[str, Any], plan: Blueprint, recipe: Recipe
) -> dict[str, Any]:
    """The caller adds the hashes of the data and of the parts."""
    sets = plan.focal_sets and {"n_classes": plan.focal_sets.n_classes, "compound": plan.focal_sets.compound}
    blueprint = {"backbone": plan.backbone, "shape": plan.shape, "n_classes": plan.n_classes, "focal_sets": sets}
    blueprint |= _unless_default(size=(plan.size, None), pretrained=(plan.pretrained, False), kind=(plan.kind, "image"))
    blueprint |= _unless_default(frozen=(plan.frozen, False), dense=([*plan.dense], []), labels=(plan.labels, 0))
    training: dict[str, Any] = {name: getattr(recipe, name) for name in _RECIPE}
    later = _unless_default(optimiser=(recipe.optimiser, "adam"), bfloat16=(recipe.bfloat16, None))
    later |= _unless_default(noise=(recipe.noise, 0))
    who = {"competitor": role.competitor, "name": role.name, "member": role.member, "seed": seed}
    how = {"options": options, "blueprint": blueprint, "recipe": training | later}
    return {"version": [_TRAINING, version], **who, **how}


def _unless_default(**fields: tuple[Any, Any]) -> dict[str, Any]:
    return {name: value for name, (value, default) in fields.items() if value != default}


def trained_model(card: Mapping[str, Any]) -> str:
    return digest([card[name] for name in ("competitor", "version", "options", "blueprint", "sha256")])


def external_model(source: str, examined: Examined) -> str:
    """That of a model which the store does not know yet. See `rsbench.runners.identity`."""
    return digest([source, examined.weights, examined.behaviour, examined.found])


def subject(model: str, images: str, draws: int | None, domain: Mapping[str, Any] = {}) -> str:
    """A model and a shard in a domain. What any attack has found for them stays true, whatever its settings were."""
    return digest([_JUDGE, model, images, draws, *([domain] if domain else [])])


def of_subject(kind: str, subject: str, norm: str, seed: int) -> str:
    """The namespace of the `RESULTS` or the `WITNESSES`."""
    return f"{kind}/{subject}/{norm}-{seed}"


def size(norm: str) -> str:
    """The tensor of a result that has the size of each row's example in this norm."""
    return f"size/{norm}"


def attack(attack: Attack, grid: ThreatGrid, config: AttackConfig, shard: int, surrogate: str | None) -> dict[str, Any]:
    settings = {"steps": config.steps, "queries": config.queries, "effort": config.effort}
    found = {"attack": attack.name, "version": attack.version, "eps": [*map(str, grid.eps)]}
    return found | {"knobs": {name: settings[name] for name in attack.reads}, "shard": shard, "surrogate": surrogate}


def of_proofs(subject: str, norm: str) -> str:
    """Its version is part of the namespace, since every proof in there counts, whatever its settings were."""
    return f"proofs/{subject}/{norm}-{_PROOFS}"


def proofs(grid: ThreatGrid, *settings: float) -> str:
    return digest([[*map(str, grid.eps)], [*map(float, settings)]])


def fitted(score: str, draws: int | None, train: str, layer: Sequence[Any] | None) -> str:
    """``layer`` is given unless it is the dense layer that runs last."""
    return digest([_SCORES, draws, score, train, *(layer or ())])


def clean_scores(draws: int | None, images: str, names: Sequence[str], fitted: str | None, tables: bool) -> str:
    return digest([_SCORES, draws, "clean", images, names, fitted, tables])


def attacked_scores(
    draws: int | None,
    aim: str,
    config: AttackConfig,
    where: tuple[int, int, str, Sequence[str], str],
    what: tuple[Sequence[str], Tensor, Tensor, str | None],
) -> str:
    """``where`` is (seed, shard, norm, ε, images), and ``what`` (scores, clean values, far enough, what they fit)."""
    schedule = SCHEDULES[config.effort]
    effort = schedule.rounds, schedule.steps, schedule.probe, schedule.queries, schedule.long_queries
    return digest([_SCORES, draws, aim, _SCORE_ATTACK, effort, *where, *what])


def of_scores(model: str, domain: Mapping[str, Any] = {}) -> tuple[str, str]:
    """The namespaces of a model's uncertainty scores, and of the witnesses of the attacks on them."""
    model = digest([model, domain]) if domain else model
    return f"{SCORES}/{model}", f"{SCORES}/{model}/{WITNESSES}"


def of_features(backbone: str) -> str:
    """The namespace of a frozen backbone's features. Each entry is filed under the hash of its images."""
    return f"features/{backbone}"


def of_behaviours(source: str, examined: Examined) -> str:
    """The namespace of the records that tell apart users' models with this code and these weights."""
    return f"models/{digest([source, examined.weights, examined.found])}"


def regressor(
    name: str, options: Mapping[str, Any], recipe: Mapping[str, Any], split: int, data: Sequence[Tensor]
) -> str:
    return digest([_REGRESSOR, name, options, recipe, split, *data])


def regression_result(
    weights: str, data: Sequence[Tensor], attack: tuple[str, Sequence[str], int], domain: Mapping[str, Any]
) -> str:
    """``attack`` is (norm, ε, steps)."""
    return digest([_REGRESSION_ATTACK, weights, *data, attack, *([domain] if domain else [])])


def of_elements(subject: str, seed: int) -> str:
    """The namespace of what attacks found of a model of masks or of several labels."""
    return f"elements/{subject}/{_ELEMENTS}-{seed}"


def active_round(checkpoint: str, test: str, draws: int, choice: Any) -> str:
    """``choice`` says what the model then does with the pool."""
    return digest([_ACTIVE, checkpoint, test, draws, choice])
