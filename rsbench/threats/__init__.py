"""The threats, by the value of ``--norm``. No other file compares those names."""

from rsbench.core.errors import unknown
from rsbench.threats.base import Ball, Threat, ThreatGrid
from rsbench.threats.l0 import L0
from rsbench.threats.l1 import L1
from rsbench.threats.l2 import L2
from rsbench.threats.linf import Linf
from rsbench.threats.patch import Patch
from rsbench.threats.spatial import Spatial
from rsbench.threats.text import Typos, Words

__all__ = ["L0", "L1", "L2", "NORMS", "Ball", "Linf", "Patch", "Threat", "ThreatGrid", "find_norm"]
NORMS: dict[str, type[Threat]] = {
    "linf": Linf,
    "l2": L2,
    "l1": L1,
    "l0": L0,
    "patch": Patch,
    "spatial": Spatial,
    "words": Words,
    "typos": Typos,
}


def find_norm(name: str) -> type[Threat]:
    if name not in NORMS:
        raise unknown("norm", name, NORMS)
    return NORMS[name]
