"""``torchattacks:NAME``."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.libraries.bridge import CountedModule, LibraryCall, sweep
from rsbench.core.errors import import_extra, unknown
from rsbench.threats import Threat

DISTRIBUTION = "torchattacks"
_RADIUS = ("eps", "max_epsilon", "pixels")
_NORMS: dict[float | None, str] = {math.inf: "Linf", 2: "L2", 1: "L1"}
_ORDERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("CW", "DeepFool"), (2,)),
    **dict.fromkeys(("EADL1", "EADEN"), (1,)),
    **dict.fromkeys(("JSMA", "OnePixel", "Pixle", "SparseFool"), (0,)),
    "FAB": (math.inf, 2, 1),
}
"""Of the attacks whose norm shows neither in their name nor in their parameters."""
NEED_COLOUR = ("TIFGSM", "PIFGSM", "PIFGSMPP")
_IN_L2 = {"PGD": "PGDL2", "PGDRS": "PGDRSL2"}
_NEED_MORE_THAN_A_MODEL = ("LGV", "MultiAttack")


def adapt(call: LibraryCall, norm: type[Threat]) -> Callable[[AttackContext], None]:
    torchattacks = import_extra("torchattacks", "torchattacks")
    names = [name for name in torchattacks.__all__ if name not in _NEED_MORE_THAN_A_MODEL]
    if call.name not in names:
        raise unknown("torchattacks attack", call.name, names)
    kind = getattr(torchattacks, _IN_L2.get(call.name, call.name) if norm.order == 2 else call.name)
    parameters = call.check_options(kind, {*_RADIUS, "model", "norm", "n_classes"})
    radius = next((name for name in _RADIUS if name in parameters), "")
    usual = (
        (math.inf, 2) if "norm" in parameters else (2,) if kind.__name__.endswith("L2") else (math.inf,) * bool(radius)
    )
    call.check_norm(_ORDERS.get(call.name, usual), norm)

    def propose(model: CountedModule, eps: float, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        ours: dict[str, Any] = {"norm": _NORMS.get(norm.order), "n_classes": model.n_classes, "seed": seed}
        ours[radius] = round(eps) if norm.is_count else eps
        if call.name == "SPSA":  # by default one step of 0.01, whatever ε is
            ours["lr"] = eps * min(1, 2.5 / call.options.get("nb_iter", 1))
        return kind(model, **call.arguments(parameters, ours, radius, "alpha"))(x, labels)

    return lambda context: sweep(context, call, propose, bounded=bool(radius))
