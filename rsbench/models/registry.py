"""The competitors by name. A new one is a file in this package and an entry here, or a user's own file."""

import re
from collections.abc import Iterable, Mapping

from rsbench.core.code_digest import source_digest
from rsbench.core.errors import InputError
from rsbench.core.user_code import load_module
from rsbench.models.adversarial import AdversarialCNN, AdversarialEDL, AdversarialRSNN
from rsbench.models.bnn import BNN
from rsbench.models.cnn import CNN
from rsbench.models.competitor import Competitor
from rsbench.models.edl import EDL
from rsbench.models.edl_adaptive import AdaptiveEDL
from rsbench.models.edl_prototype import PrototypeEDL
from rsbench.models.ensemble import Ensemble
from rsbench.models.epinet import Epinet
from rsbench.models.lb_bnn import LaplaceBridge
from rsbench.models.mc_dropout import MCDropout
from rsbench.models.prior_net import PriorNet
from rsbench.models.rsnn import RSNN
from rsbench.models.rsnn_mass import MassRSNN
from rsbench.models.self_paced import SPL
from rsbench.models.temperature import Temperature
from rsbench.models.uaspl import UASPL

Registry = Mapping[str, type[Competitor]]
_USUAL: tuple[type[Competitor], ...] = (CNN, RSNN, MassRSNN, BNN, LaplaceBridge, Ensemble, EDL)
_FURTHER: tuple[type[Competitor], ...] = (
    *(AdaptiveEDL, PrototypeEDL, PriorNet, UASPL, SPL),
    *(Epinet, MCDropout, Temperature),
    *(AdversarialCNN, AdversarialRSNN, AdversarialEDL),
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
