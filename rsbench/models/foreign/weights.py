"""``--weights``: a safetensors file, or a PyTorch checkpoint that holds only tensors."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rsbench.core.errors import InputError, summary

_NESTED_UNDER = "state_dict"
_PREFIX = "module."  # which DataParallel adds


def load_weights(module: nn.Module, path: Path) -> None:
    """Every key must match: weights that load in part would give a confident wrong table."""
    state, wanted = _read(path), module.state_dict()
    if isinstance(state, Mapping) and _NESTED_UNDER in state:
        state = state[_NESTED_UNDER]
    if not isinstance(state, Mapping) or not any(isinstance(value, Tensor) for value in state.values()):
        found = f"the keys {_listed(list(state))}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise InputError(f"{path} holds {found}, not weights. Save them as torch.save(model.state_dict(), FILE).")
    names = {name.removeprefix(_PREFIX): name for name in wanted}
    state = {key if key in wanted else names.get(str(key).removeprefix(_PREFIX), key): state[key] for key in state}
    for name in state.keys() & wanted.keys():
        shapes = [tuple(getattr(values[name], "shape", ())) for values in (state, wanted)]
        if shapes[0] != shapes[1] and not nn.parameter.is_lazy(wanted[name]):
            raise InputError(
                f"{name} has shape {shapes[0]} in {path}, but {shapes[1]} in the model. "
                "Check that the factory builds the network that these weights belong to."
            )
    missing, unexpected = module.load_state_dict(state, strict=False)
    if missing or unexpected:
        problems = [f"lacks {_listed(missing)}"] if missing else []
        problems += [f"has {_listed(unexpected)}, which the model lacks"] if unexpected else []
        raise InputError(
            f"{path} {' and '.join(problems)}. Check that the factory builds the network that these weights belong to."
        )


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path in --weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises whatever the parser trips on
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects besides tensors, and loading those could run code. If you trust "
                "it, load it yourself and save model.state_dict() alone."
            ) from error
        cause = "it is no PyTorch file" if isinstance(error, pickle.UnpicklingError) else summary(error)
        raise InputError(
            f"Cannot read {path} as weights ({cause}). It may be a web page or a cut-off download: fetch it again."
        ) from error


def _listed(keys: list[str]) -> str:
    return ", ".join(map(str, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
