"""The competitors by name. A new one is a file in ``models/competitors`` and an entry here, or a user's file."""

import re
from collections.abc import Iterable, Mapping

from rsbench.core.code_digest import source_digest
from rsbench.core.errors import InputError
from rsbench.core.user_code import load_module
from rsbench.models.competitor import Competitor
from rsbench.models.competitors.bnn import BNN
from rsbench.models.competitors.cnn import CNN
from rsbench.models.competitors.edl import EDL
from rsbench.models.competitors.edl_adaptive import AdaptiveEDL
from rsbench.models.competitors.edl_prototype import PrototypeEDL
from rsbench.models.competitors.ensemble import Ensemble
from rsbench.models.competitors.epinet import Epinet
from rsbench.models.competitors.lb_bnn import LaplaceBridge
from rsbench.models.competitors.mc_dropout import MCDropout
from rsbench.models.competitors.prior_net import PriorNet
from rsbench.models.competitors.rsnn import RSNN
from rsbench.models.competitors.rsnn_mass import MassRSNN
from rsbench.models.competitors.self_paced import SPL
from rsbench.models.competitors.temperature import Temperature
from rsbench.models.competitors.uaspl import UASPL
from rsbench.training.methods import METHODS
from rsbench.training.methods.base import trained_by

Registry = Mapping[str, type[Competitor]]
_USUAL: tuple[type[Competitor], ...] = (CNN, RSNN, MassRSNN, BNN, LaplaceBridge, Ensemble, EDL)
_FURTHER: tuple[type[Competitor], ...] = (
    *(AdaptiveEDL, PrototypeEDL, PriorNet, UASPL, SPL),
    *(Epinet, MCDropout, Temperature),
    *(trained_by(method, suffix, kind) for suffix, method in METHODS.items() for kind in (CNN, RSNN, EDL)),
)
COMPETITORS: Registry = {kind.name: kind for kind in (*_USUAL, *_FURTHER)}
_RESERVED = ("surrogate",)


def registry_with(files: Iterable[str]) -> Registry:
    registry = dict(COMPETITORS)
    for file in files:
        for kind in _defined_in(file):
            if kind.name in (*registry, *_RESERVED):
                raise InputError(f"The name {kind.name!r} of a competitor in {file} is taken. Give it another.")
            registry[kind.name] = kind
    return registry


def default_names(registry: Registry) -> list[str]:
    """Those that run without ``--model``: the usual seven, and the user's."""
    return [name for name, kind in registry.items() if kind not in _FURTHER]


def _defined_in(file: str) -> list[type[Competitor]]:
    """Their version is a hash of the user's code, so that an edit trains them again."""
    module = load_module(file, "competitor")
    source = source_digest(module.__file__)
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Competitor)]
    kinds = [kind for kind in dict.fromkeys(classes) if kind.__module__ == module.__name__ and "name" in vars(kind)]
    if not kinds:
        raise InputError(f"{file} defines no competitor. Subclass rsbench.HeadOnBackbone, and give it a name.")
    for kind in kinds:
        if not re.fullmatch(r"\w[\w-]*", str(kind.name)):
            raise InputError(f"The name {kind.name!r} in {file} may hold only letters, digits, - and _.")
        kind.version, kind.file = source, file
    return kinds
