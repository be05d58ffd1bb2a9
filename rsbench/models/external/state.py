"""Whether a user's module carries values over from one call to the next, as spiking neurons do."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rsbench.core.errors import InputError


def refuse_carried_state(module: nn.Module, call: Callable[[], Tensor]) -> None:
    """Its answer for a sample would depend on what an attack asked before. Buffers are reset for it; see `modes`."""
    parts = dict(module.named_modules())
    saved = {path: dict(vars(part)) for path, part in parts.items()}
    copies = {id(one): one.detach().clone() for own in saved.values() for one in own.values() if _is_float(one)}

    def restore() -> list[str]:
        changed = []
        for path, part in parts.items():
            for name, now in [item for item in vars(part).items() if _is_float(item[1]) and item[0] in saved[path]]:
                before = vars(part)[name] = saved[path][name]
                is_edited = now is before and not _same(now, copies[id(now)])
                if is_edited:
                    before.data = copies[id(now)].clone()
                if is_edited or now is not before:
                    changed.append(f"{path}.{name}".lstrip("."))
        return changed

    first = call()
    if not restore():
        return
    repeated, second = call(), call()
    changed = restore()
    if _same(first, repeated) and not _same(first, second):
        raise InputError(
            f"The model keeps state between calls ({', '.join(changed[:3])}), so its answer depends on earlier inputs. "
            "Reset that at the start of its forward."
        )


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
