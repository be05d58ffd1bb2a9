"""rsbench: adversarial robustness of classifiers that model their own uncertainty.

The names in ``__all__`` are the public API. They load on first use, so that importing rsbench is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rsbench.core.errors import InputError
from rsbench.core.version import VERSION

if TYPE_CHECKING:
    from rsbench.api import *  # noqa: F403

__version__ = VERSION
__all__ = [
    "BeliefHead", "FocalSets", "HeadOnBackbone", "InputError", "MassHead", "NIGHead", "Options", "Prediction",
    "RegressionPrediction", "Results", "Study",
    "active", "attack", "audit", "budget", "certify", "estimate", "evaluate", "export", "load_focal_sets", "load_model",
    "perturb", "predict", "regress", "run", "train", "uncertainty", "verify", "write_report",
]  # fmt: skip


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rsbench' has no attribute {name!r}")
    return getattr(import_module("rsbench.api"), name)
