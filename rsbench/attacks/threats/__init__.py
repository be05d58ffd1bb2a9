"""The norms by name. No other file compares a norm's name."""

from rsbench.attacks.threats.base import Threat, ThreatGrid
from rsbench.attacks.threats.l0 import L0
from rsbench.attacks.threats.l1 import L1
from rsbench.attacks.threats.l2 import L2
from rsbench.attacks.threats.linf import Linf
from rsbench.attacks.threats.patch import Patch
from rsbench.core.errors import unknown

__all__ = ["NORMS", "Linf", "Threat", "ThreatGrid", "find_norm"]
NORMS: dict[str, type[Threat]] = {
    "linf": Linf,
    "l2": L2,
    "l1": L1,
    "l0": L0,
    "patch": Patch,
}


def find_norm(name: str) -> type[Threat]:
    if name not in NORMS:
        raise unknown("norm", name, NORMS)
    return NORMS[name]
