"""The competitors by name. A new one is a file in ``models/competitors`` and an entry here, or a user's file."""

import re
from collections.abc import Iterable, Iterator, Mapping

from rsbench.core.code_digest import source_digest
from rsbench.core.errors import InputError, unknown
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


class Registry(Mapping[str, type[Competitor]]):
    """It lists the plain competitors and the presets. It also holds each ``NAME+METHOD``, which is made on demand."""

    def __init__(self, kinds: Iterable[type[Competitor]]) -> None:
        self._listed = {kind.name: kind for kind in kinds}

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __contains__(self, name: object) -> bool:
        plain, *suffixes = str(name).split("+")
        return plain in self._listed and all(re.fullmatch(r"[\w-]*", suffix) for suffix in suffixes)

    def __getitem__(self, name: str) -> type[Competitor]:
        """Methods that do not exist, or do not go together, are bad input."""
        if name not in self:
            raise KeyError(name)
        plain, *suffixes = name.split("+")
        kind = self._listed[plain]
        for suffix in suffixes:
            _check_follows(kind, suffix)
            kind = trained_by(kind, suffix, METHODS[suffix])  # type: ignore[arg-type]
        return kind


def _check_follows(kind: type[Competitor], suffix: str) -> None:
    if suffix == "smoothing":
        raise InputError(f"To smooth it, give rsbench certify --model {kind.name} --norm l2 --smoothing 0.25.")
    if suffix not in METHODS:
        raise unknown("training method", suffix, METHODS)
    if kind.methods and (suffix in kind.methods or not METHODS[suffix].combines):
        following = ", ".join(name for name, method in METHODS.items() if method.combines)
        raise InputError(
            f"{suffix} cannot follow {kind.name}, which is trained by {kind.methods[-1]} already. Only {following} may "
            "follow another method, as in edl+trades+acet."
        )


def _preset(name: str, kind: type[Competitor]) -> type[Competitor]:
    return type(name, (kind,), {"name": name, "summary": f"Another name for {kind.name}"})


_USUAL: tuple[type[Competitor], ...] = (CNN, RSNN, MassRSNN, BNN, LaplaceBridge, Ensemble, EDL)
_FURTHER: tuple[type[Competitor], ...] = (
    *(AdaptiveEDL, PrototypeEDL, PriorNet, UASPL, SPL),
    *(Epinet, MCDropout, Temperature),
    *(_preset(f"{kind.name}-adv", trained_by(kind, "pgd", METHODS["pgd"])) for kind in (CNN, RSNN, EDL)),
)
COMPETITORS = Registry((*_USUAL, *_FURTHER))
_RESERVED = ("surrogate",)


def registry_with(files: Iterable[str]) -> Registry:
    registry = dict(COMPETITORS)
    for file in files:
        for kind in _defined_in(file):
            if kind.name in (*registry, *_RESERVED):
                raise InputError(f"The name {kind.name!r} of a competitor in {file} is taken. Give it another.")
            registry[kind.name] = kind
    return Registry(registry.values())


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
