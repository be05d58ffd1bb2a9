"""``torchattacks:NAME``."""

import math
from collections.abc import Callable

from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.libraries.bridge import CountedModule, LibraryCall, sweep
from rsbench.attacks.threats import Threat
from rsbench.core.errors import import_extra, unknown

DISTRIBUTION = "torchattacks"
_RADIUS = ("eps", "max_epsilon")
_NORMS: dict[float | None, str] = {math.inf: "Linf", 2: "L2"}
_SHORTEST_IN_L2 = ("CW", "DeepFool")  # the others that take no ε work in L0 or L1, or do not attack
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
    own = 2 if kind.__name__.endswith("L2") or call.name in _SHORTEST_IN_L2 else math.inf if radius else 0
    call.check_norm(_NORMS if "norm" in parameters else [own], norm)

    def propose(model: CountedModule, eps: float, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        ours = {"norm": _NORMS[norm.order], "n_classes": model.n_classes, "seed": seed, radius: eps}
        if call.name == "SPSA":  # by default one step of 0.01, whatever ε is
            ours["lr"] = eps * min(1, 2.5 / call.options.get("nb_iter", 1))
        return kind(model, **call.arguments(parameters, ours, radius, "alpha"))(x, labels)

    return lambda context: sweep(context, call, propose, bounded=bool(radius))
