"""``art:NAME``, from the Adversarial Robustness Toolbox."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.attacks.context import AttackContext
from rsbench.attacks.libraries.bridge import CountedModule, LibraryCall, sweep
from rsbench.core.errors import unknown
from rsbench.threats import Threat

DISTRIBUTION = "adversarial-robustness-toolbox"
_CLASSES = {
    "PGD": "ProjectedGradientDescent",
    "Square": "SquareAttack",
    "HopSkipJump": "HopSkipJump",
    "FGSM": "FastGradientMethod",
    "APGD": "AutoProjectedGradientDescent",
    "Boundary": "BoundaryAttack",
    "DeepFool": "DeepFool",
}


def import_art() -> Any:
    """Importing ART makes a folder in the user's home and replaces the logging set-up. This does neither."""
    if "art" in sys.modules:
        return sys.modules["art"]
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, HOME=home, USERPROFILE=home),
        mock.patch("logging.config.dictConfig"),
        warnings.catch_warnings(action="ignore"),
    ):
        import art
    logging.getLogger("art").addHandler(logging.NullHandler())
    return art


class _Repeatable(np.random.RandomState):
    """HopSkipJump and Boundary start from a generator with no seed. This takes one from NumPy's, which is seeded."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(np.random.randint(2**31) if seed is None else seed)


def adapt(call: LibraryCall, norm: type[Threat]) -> Callable[[AttackContext], None]:
    known = _CLASSES | {name: name for name in _CLASSES.values()}
    if call.name not in known:
        raise unknown("ART attack", call.name, _CLASSES)
    art = import_art()
    kind = getattr(art.attacks.evasion, known[call.name])
    parameters = call.check_options(kind, {"estimator", "classifier", "eps", "norm", "targeted"})
    orders = (2, np.inf, *([1] if "eps_step" in parameters else []))  # of these, only the gradient attacks have L1
    call.check_norm(orders if "norm" in parameters else (2,), norm)  # DeepFool and Boundary seek short L2 steps

    def propose(model: CountedModule, eps: float, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        estimator = art.estimators.classification.PyTorchClassifier(
            model,
            nn.CrossEntropyLoss(),
            tuple(x.shape[1:]),
            model.n_classes,
            clip_values=(0.0, 1.0),
            device_type="gpu" if x.is_cuda else "cpu",
        )
        ours = {"norm": norm.order, "targeted": False, "verbose": False, "batch_size": len(x), "eps": eps}
        attack = kind(estimator, **call.arguments(parameters, ours, "eps", "eps_step"))
        truth = F.one_hot(labels, model.n_classes).cpu().numpy()  # without it, it would attack the predicted labels
        with mock.patch.object(np.random, "RandomState", _Repeatable):
            return torch.from_numpy(attack.generate(x.cpu().numpy(), y=truth))

    return lambda context: sweep(context, call, propose, bounded="eps" in parameters)
