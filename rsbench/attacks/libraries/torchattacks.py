"""``torchattacks:NAME``."""

import math
from collections.abc import Callable

from torch import Tensor

from rsbench.attacks.context import AttackContext
from rsbench.attacks.libraries.bridge import CountedModule, LibraryCall, sweep
from rsbench.attacks.threats import Threat
from rsbench.core.errors import InputError, import_extra, unknown

DISTRIBUTION = "torchattacks"
_RADIUS = ("eps", "max_epsilon")
_NORMS: dict[float | None, str] = {math.inf: "Linf", 2: "L2"}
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
    orders = _NORMS if "norm" in parameters or not radius else [2 if kind.__name__.endswith("L2") else math.inf]
    if norm.order not in orders:
        raise InputError(f"{call} does not attack in {norm.symbol}. Choose another attack, or the other --norm.")

    def propose(model: CountedModule, eps: float, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        ours = {"norm": _NORMS[norm.order], "n_classes": model.n_classes, "seed": seed, radius: eps}
        return kind(model, **call.arguments(parameters, ours, radius, "alpha"))(x, labels)

    return lambda context: sweep(context, call, propose, bounded=bool(radius))
