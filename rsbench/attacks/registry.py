"""The attacks and the goals by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from rsbench.attacks.adaptive.cascade import adaptive, adaptive_passes
from rsbench.attacks.attack import Attack
from rsbench.attacks.black_box import CORNERS, noise, square, transfer
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.goals import MISCLASSIFICATION, Misclassification
from rsbench.attacks.gradient import PUBLISHED_STEP, fgsm, margin, pgd, pgd_own
from rsbench.attacks.ledger import RESERVED
from rsbench.attacks.libraries import art, autoattack, torchattacks
from rsbench.attacks.libraries.bridge import parse_call
from rsbench.attacks.libraries.own import own_attack
from rsbench.attacks.targeted import NEXT, PREFIX, RANDOM, Toward, is_targeted
from rsbench.attacks.text.answers import greedy
from rsbench.core.errors import InputError, unknown
from rsbench.threats import Linf, Threat, ThreatGrid
from rsbench.threats.text import TextThreat


def _stepped(config: AttackConfig, grid: ThreatGrid) -> int:
    return 2 * config.steps * len(grid)


_Aimable = partial(Attack, takes_target=True)
_OURS = (
    _Aimable("fgsm", fgsm, "One step on the cross-entropy", lambda _, grid: 2 + len(grid), stands_alone=True),
    Attack(
        "pgd-published",
        partial(pgd_own, step=PUBLISHED_STEP),
        "The RS-NN paper's protocol: 10 steps of 1/255 on the model's own loss",
        lambda _, grid: 19 * len(grid),
        threat=Linf,
        stands_alone=True,
    ),
    Attack(
        "pgd-own", pgd_own, "10 steps of ε/4 on the model's own loss", lambda _, grid: 19 * len(grid), stands_alone=True
    ),
    _Aimable("pgd", pgd, "PGD on the cross-entropy, from a random start", _stepped, ("steps",)),
    _Aimable("margin", margin, "PGD on the margin of scores that do not saturate", _stepped, ("steps",), any_goal=True),
    _Aimable(
        "square",
        square,
        "Black-box random search",
        lambda config, _: config.queries,
        ("queries",),
        any_goal=True,
        descends=True,
        version="2",
        needs_gradient=False,
    ),
    _Aimable(
        "transfer",
        transfer,
        "Examples made on a surrogate model",
        _stepped,
        ("steps",),
        needs_surrogate=True,
        needs_gradient=False,
    ),
    _Aimable(
        "noise",
        noise,
        "Random corners of the ball, or random parameters",
        threat=Threat,
        passes=lambda _, grid: CORNERS * len(grid),
        any_goal=True,
        needs_gradient=False,
    ),
    _Aimable(
        "greedy",
        greedy,
        "For texts: TextFooler's search, with words ranked by their deletion",
        lambda *_: 40,
        threat=TextThreat,
        needs_gradient=False,
    ),
    _Aimable(
        "adaptive",
        adaptive,
        "Gradient and black-box search in turn; the strongest",
        adaptive_passes,
        ("effort",),
        threat=Threat,
        descends=True,
        version="3",
        needs_gradient=False,
    ),
)
ATTACKS = {attack.name: attack for attack in _OURS}
GOALS: dict[str, Misclassification] = {
    "misclassification": MISCLASSIFICATION,
}
LIBRARIES = {"torchattacks": torchattacks, "art": art}
Functions = Mapping[str, Callable[..., Any]]
"""The attacks that were passed from Python, by the text that stands for them among the settings."""


def find_attacks(specs: Sequence[str] | None, norm: type[Threat], functions: Functions | None = None) -> list[Attack]:
    """The named attacks, each once; by default all of our own that work in ``norm``."""
    if specs is None:
        return [attack for attack in _OURS if issubclass(norm, attack.threat)]
    found: dict[str, Attack] = {}
    for spec in specs:
        is_users = ":" in spec and not is_from_library(spec)
        attack = own_attack(spec, (functions or {}).get(spec)) if is_users else find_attack(spec, norm)
        if is_users and attack.name in (*ATTACKS, *RESERVED, *found):
            raise InputError(f"The name {attack.name!r} of your attack is taken. Give its function another.")
        if not issubclass(norm, attack.threat):
            able = ", ".join(one.name for one in find_attacks(None, norm))
            raise InputError(f"{attack.name} does not attack in {norm.symbol}. Choose from {able}.")
        found[attack.name] = attack
    return list(found.values())


def find_attack(name: str, norm: type[Threat]) -> Attack:
    if name == autoattack.NAME:
        return Attack(name, autoattack.adapt(norm), version=f"1+{metadata.version(autoattack.DISTRIBUTION)}")
    if is_from_library(name):
        call = parse_call(name)
        library = LIBRARIES[call.library]
        run, channels = library.adapt(call, norm), 3 * (call.name in torchattacks.NEED_COLOUR)
        version = f"2+{metadata.version(library.DISTRIBUTION)}"
        return Attack(str(call), run, channels=channels, version=version)
    plain, _, goal = name.partition("@")
    if plain not in ATTACKS:
        raise unknown("attack", name, ATTACKS, "autoattack, torchattacks:NAME, art:NAME or FILE.py:function")
    attack = ATTACKS[plain]
    if is_targeted(name):
        return aimed(attack, goal.removeprefix(PREFIX))
    if goal and goal not in GOALS:
        raise unknown("goal", goal, GOALS)
    if goal and not attack.any_goal:
        raise InputError(f"{plain} seeks any wrong answer, and takes no goal. Use margin@{goal}.")
    return replace(attack, name=name, goal=GOALS[goal], takes_target=False) if goal else attack


def aimed(attack: Attack, rule: str) -> Attack:
    """``rule`` is that of `Toward`."""
    if not attack.takes_target or not (rule in (NEXT, RANDOM) or rule.isdecimal()):
        raise InputError(f"There is no attack {attack.name}@{PREFIX}{rule}. Use --attack adaptive with --toward.")
    return replace(attack, name=f"{attack.name}@{PREFIX}{rule}", goal=Toward(rule), takes_target=False)


def is_from_library(name: str) -> bool:
    return name.partition(":")[0] in LIBRARIES
