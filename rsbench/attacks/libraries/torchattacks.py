"""``torchattacks:NAME``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rsbench.attacks.arena import Arena
from rsbench.attacks.libraries.bridge import Call, Exposed, walk_grid
from rsbench.core.errors import InputError, unknown
from rsbench.core.threat import Norm, Threat

DISTRIBUTION = "torchattacks"
_RADIUS = ("eps", "max_epsilon")
_IN_L2 = {"PGD": "PGDL2", "PGDRS": "PGDRSL2"}
_NEED_MORE_THAN_A_MODEL = ("LGV", "MultiAttack")


def adapt(call: Call, norm: Norm) -> Callable[[Arena], None]:
    try:
        import torchattacks
    except ImportError as error:
        raise InputError(
            "torchattacks is not installed. In the rsbench folder run: pip install '.[torchattacks]'"
        ) from error
    names = [name for name in torchattacks.__all__ if name not in _NEED_MORE_THAN_A_MODEL]
    if call.name not in names:
        raise unknown("torchattacks attack", call.name, names)
    kind = getattr(torchattacks, _IN_L2.get(call.name, call.name) if norm == "l2" else call.name)
    parameters = call.check_options(kind, {*_RADIUS, "model", "norm", "n_classes"})
    radius = next((name for name in _RADIUS if name in parameters), None)
    if radius and "norm" not in parameters and kind.__name__.endswith("L2") != (norm == "l2"):
        raise InputError(f"{call} does not attack in {norm}. Choose another attack, or the other --norm.")

    def propose(model: Exposed, threat: Threat, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        ours: dict[str, Any] = {
            "norm": {"linf": "Linf", "l2": "L2"}[norm],
            "n_classes": model.n_classes,
            "seed": seed,
        }
        if radius:
            ours[radius] = float(threat.eps)
            if "alpha" in parameters:  # the default step suits only the default ε, so keep their ratio
                ours["alpha"] = parameters["alpha"].default / parameters[radius].default * float(threat.eps)
        arguments = {name: value for name, value in ours.items() if name in parameters} | call.options
        return kind(model, **arguments)(x, labels)

    return lambda arena: walk_grid(arena, call, propose, bounded=radius is not None)
