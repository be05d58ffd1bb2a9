"""``autoattack``: the AutoAttack of Croce and Hein (2020), as the package pyautoattack has it."""

import logging
import math
from collections.abc import Callable

from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.libraries.bridge import CountedModule, LibraryCall, sweep
from rsbench.core.errors import import_extra
from rsbench.threats import Threat

NAME, DISTRIBUTION = "autoattack", "pyautoattack"
_NORMS: dict[float | None, str] = {math.inf: "Linf", 2: "L2", 1: "L1"}
_TARGETS = 9


def adapt(norm: type[Threat]) -> Callable[[AttackContext], None]:
    """Its ``standard`` version, or for a random model ``rand``."""
    library, call = import_extra(DISTRIBUTION, NAME), LibraryCall(DISTRIBUTION, "AutoAttack", {})
    call.check_norm(_NORMS, norm)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)

    def propose(model: CountedModule, eps: float, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        version = "rand" if model.context.oracle.model.random else "standard"
        attack = library.AutoAttack(
            model, norm=_NORMS[norm.order], eps=eps, version=version, seed=seed, device=x.device
        )
        for part in (attack.apgd_targeted, attack.fab):
            part.n_target_classes = min(_TARGETS, model.context.oracle.model.n_classes - 1)
        return attack.run_standard_evaluation(x, labels, batch_size=len(x))[0]

    return lambda context: sweep(context, call, propose, bounded=True)
