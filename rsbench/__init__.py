"""rsbench: adversarial robustness of classifiers that model their own uncertainty.

The names in ``__all__`` are the public API. They load on first use, so that importing rsbench is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rsbench.core.version import VERSION

if TYPE_CHECKING:
    from rsbench.api import attack, audit, budget, estimate, evaluate, load_model, predict, run, train, uncertainty
    from rsbench.core.classifier import Prediction
    from rsbench.core.errors import InputError
    from rsbench.core.focal_sets import FocalSets
    from rsbench.models.competitor import HeadOnBackbone, Options
    from rsbench.models.random_sets import BeliefHead, MassHead
    from rsbench.report.ablation import Study
    from rsbench.report.paper.merge import write_report
    from rsbench.report.tables import Results
    from rsbench.stages.verify import verify
    from rsbench.storage.focal_file import load_focal_sets

__version__ = VERSION
__all__ = [
    "BeliefHead", "FocalSets", "HeadOnBackbone", "InputError", "MassHead", "Options", "Prediction", "Results", "Study",
    "attack", "audit", "budget", "estimate", "evaluate", "load_focal_sets", "load_model", "predict", "run", "train",
    "uncertainty", "verify", "write_report",
]  # fmt: skip
_HOMES = {
    "core.classifier": ["Prediction"],
    "core.errors": ["InputError"],
    "core.focal_sets": ["FocalSets"],
    "models.competitor": ["HeadOnBackbone", "Options"],
    "models.random_sets": ["BeliefHead", "MassHead"],
    "report.ablation": ["Study"],
    "report.paper.merge": ["write_report"],
    "report.tables": ["Results"],
    "stages.verify": ["verify"],
    "storage.focal_file": ["load_focal_sets"],
    "api": __all__,
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"rsbench.{module}"), name)
    raise AttributeError(f"module 'rsbench' has no attribute {name!r}")
