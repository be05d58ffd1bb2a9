"""``--weights``: finding the model's weights in a checkpoint, without running any code that the file holds."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from rsbench.core.errors import InputError, listed, summary, unknown

_WRAPPERS = re.compile(r"^(module\.|model\.|net\.)+")
_COMPILED, _COMPILED_OR_PARALLEL = re.compile(r"_orig_mod\."), re.compile(r"(?<![^.])(module|_orig_mod)\.")
_OF_TRAINING = re.compile(r"loss|criterion|metric|accuracy|_acc\b|n_averaged")
_DEPTH = 3
EXPORT_MARKS = ("archive_format", "serialized_exported_program.json")  # the latter up to PyTorch 2.7
ADAPTER_CONFIG = "adapter_config.json"
IS_AN_ADAPTER = (
    "holds a LoRA adapter, which only changes another model's weights. Have a factory return "
    "peft.PeftModel.from_pretrained(base_model, FOLDER).merge_and_unload(), or save that model."
)
MAX_CHECKPOINT_BYTES = 16 * 2**30
_PROGRAMS = {"constants.pkl": "torch.jit.load(FILE)", **dict.fromkeys(EXPORT_MARKS, "torch.export.load(FILE).module()")}
_WRONG_NETWORK = "Check that the factory builds the network that these weights belong to."
State = dict[str, Any]


def load_weights(module: nn.Module, path: Path, key: str | None = None) -> str:
    """Gives where in the file they were. Every key must match: a part would give a confident wrong table."""
    content, wanted = _read(path), module.state_dict()
    found = _sets_of_weights(content, wanted, _COMPILED)
    if all(_misfit(state, wanted) for state in found.values()):
        found = _sets_of_weights(content, wanted, _COMPILED_OR_PARALLEL)
    if whole := next((state for state in found.values() if not _misfit(state, wanted)), None):
        known = {id(value) for state in found.values() if not _misfit(state, wanted) for value in state.values()}
        alone = _parameters_alone(content, module)
        found |= {place: whole | part for place, part in alone if not known >= {*map(id, part.values())}}
    if not found:
        held = f"the keys {_listed(list(content))}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise InputError(f"{path} holds {held}, not weights. Save them as torch.save(model.state_dict(), FILE).")
    if key is not None:
        named = {place: state for place, state in found.items() if f"{place}.".startswith(f"{key.rstrip('.')}.")}
        if not named:
            raise unknown("--weights-key", key, filter(None, found))
        found = named
    fitting = {place: state for place, state in found.items() if not _misfit(state, wanted)}
    if not fitting and any("lora_" in name for state in found.values() for name in state):
        raise InputError(f"{path} {IS_AN_ADAPTER}")
    if not fitting:
        place = max(found, key=lambda place: len(found[place].keys() & wanted.keys()))
        where = f"{path} (under {place})" if place else path
        raise InputError(f"{where} {_misfit(found[place], wanted)}. {_WRONG_NETWORK}")
    place, state = next(iter(fitting.items()))
    if key in fitting:
        place, state = key, fitting[key]
    elif not all(_equal(state, other) for other in fitting.values()):
        raise InputError(
            f"{path} holds several sets of weights that fit the model: {', '.join(name or '.' for name in fitting)}. "
            "Choose one with --weights-key."
        )
    shapes = {_shapes(wanted.values()), _shapes(module.parameters())}
    if key is None and (
        others := [
            one
            for one in found
            if one not in fitting and not place.startswith(one) and _shapes(found[one].values()) in shapes
        ]
    ):
        raise InputError(
            f"Beside {place}, {path} has weights of the same shapes under other names, in {others[0]}. To use those, "
            f"load them in the factory. If not, give --weights-key {place}."
        )
    if key is None and (unused := _unused_beside(content, fitting)):
        raise InputError(
            f"Beside {place}, {path} has {_listed(unused)}, which the model does not get. If they belong to it, as a "
            f"normalisation or a temperature does, have the factory build them. If not, give --weights-key {place}."
        )
    module.load_state_dict(state)
    return place


def _shapes(values: Iterable[Any]) -> tuple[torch.Size, ...]:
    return tuple(sorted(one.shape for one in values if isinstance(one, Tensor) and not nn.parameter.is_lazy(one)))


def _sets_of_weights(content: Any, wanted: State, wrapper: re.Pattern[str]) -> dict[str, State]:
    """By their place in the file. A ``wrapper`` round any part of the model adds a word to that part's names."""
    aligned = (one for nest, held in _tensor_dicts(content) for one in _aligned(nest, held, wanted, wrapper))
    return {place: _with_tied(state, wanted) for place, state in aligned}


def _tensor_dicts(content: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    content = dict(enumerate(content)) if isinstance(content, list | tuple) and depth else content
    if isinstance(content, Mapping) and depth <= _DEPTH:
        if any(isinstance(value, Tensor) for value in content.values()):
            yield place, {str(name): value for name, value in content.items()}
        for name, value in content.items():
            yield from _tensor_dicts(value, f"{place}.{name}".lstrip("."), depth + 1)


def _parameters_alone(content: Any, module: nn.Module, place: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Lists and dicts of just the parameters, in their order, as a moving average is often saved."""
    values = (
        [*content.values()] if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else []
    )
    tensors, own = [one for one in values if isinstance(one, Tensor)], dict(module.named_parameters())
    for names in ([*own], [name for name in own if own[name].requires_grad]):
        if tensors and [one.shape for one in tensors] == [
            None if nn.parameter.is_lazy(own[name]) else own[name].shape for name in names
        ]:
            yield place, dict(zip(names, tensors, strict=True))
    if isinstance(content, Mapping) and depth <= _DEPTH:
        for name, value in content.items():
            yield from _parameters_alone(value, module, f"{place}.{name}".lstrip("."), depth + 1)


def _unused_beside(content: Any, fitting: Mapping[str, State]) -> list[str]:
    """The tensors of a state dict of which the model takes only those behind a prefix."""
    used = {id(value) for state in fitting.values() for value in state.values()}
    return [
        name
        for _, state in _tensor_dicts(content)
        if used & {*map(id, state.values())}
        for name, value in state.items()
        if isinstance(value, Tensor) and id(value) not in used and not _OF_TRAINING.search(name)
    ]


def _aligned(place: str, state: State, wanted: State, wrapper: re.Pattern[str]) -> Iterator[tuple[str, State]]:
    """The dict under the model's own names, once for each prefix behind which the model may lie."""
    names = {_WRAPPERS.sub("", wrapper.sub("", name)): name for name in wanted}
    if state.keys() == wanted.keys() or len(names) < len(wanted):
        yield place, state
        return
    if len(plain := {wrapper.sub("", name): value for name, value in state.items()}) == len(state):
        state = plain
    first = next(iter(names), "")
    prefixes = [name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}")]
    for prefix in dict.fromkeys(["", *prefixes]):
        inside = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        renamed = {names.get(name, name): value for name, value in inside.items() if _kept(name, value, names)}
        yield f"{place}.{prefix}".strip("."), renamed


def _with_tied(state: State, wanted: State) -> State:
    """safetensors saves a tensor that several layers share under one of its names."""
    where = {
        name: (value.data_ptr(), value.shape)
        for name, value in wanted.items()
        if type(value) is Tensor and value.layout == torch.strided and value.data_ptr()
    }
    saved = {where[name]: value for name, value in state.items() if name in where}
    return {name: saved[place] for name, place in where.items() if place in saved} | state


def _kept(name: str, value: Any, names: Mapping[str, str]) -> bool:
    """An epoch or a score may lie among the weights."""
    return name in names or isinstance(value, Tensor)


def _misfit(state: State, wanted: State) -> str:
    for name in (name for name in wanted if name in state):
        shapes = [tuple(getattr(values[name], "shape", ())) for values in (state, wanted)]
        if not nn.parameter.is_lazy(wanted[name]) and shapes[0] != shapes[1]:
            return f"has {name} of shape {shapes[0]}, but the model of {shapes[1]}"
    # Old checkpoints lack batch norm's counter, which only training reads.
    missing = [name for name in wanted if name not in state and not name.endswith("num_batches_tracked")]
    unexpected = [name for name in state if name not in wanted]
    problems = [f"lacks {_listed(missing)}"] if missing else []
    return " and ".join(problems + ([f"has {_listed(unexpected)}, which the model lacks"] if unexpected else []))


def _equal(first: State, second: State) -> bool:
    shared = [name for name in first.keys() & second.keys() if isinstance(first[name], Tensor)]
    return first is second or all(torch.equal(first[name], second[name]) for name in shared)


def _harmless() -> list[Any]:
    """What training scripts save beside their weights. NumPy 1 and 2 pickle a scalar under different names."""
    scalar = np.float64(0).__reduce__()[0]
    numbers = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"}
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [argparse.Namespace, PosixPath, torch.torch_version.TorchVersion, np.dtype, *numbers, *names]


def _read(path: Path) -> Any:
    if (path / ADAPTER_CONFIG).is_file():
        raise InputError(f"{path} {IS_AN_ADAPTER}")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give one of its files as --weights, or all of it as --model hf:FOLDER.")
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path in --weights.")
    members = []
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
        if (size := max(path.stat().st_size, sum(one.file_size for one in members))) > MAX_CHECKPOINT_BYTES:
            limit = f"the limit is {MAX_CHECKPOINT_BYTES // 2**30} GiB"
            raise InputError(f"{path} holds {size / 2**30:.1f} GiB; {limit}. Load it in the factory instead.")
        if call := next(filter(None, (_PROGRAMS.get(Path(one.filename).name) for one in members)), None):
            raise InputError(f"{path} holds a whole program, not weights. Have the factory return {call}.")
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # a damaged file raises whatever the parser trips on
        if isinstance(error, pickle.UnpicklingError) and (
            held := re.search(r"GLOBAL (\S+)|got (<class .*>)", str(error))
        ):
            raise InputError(
                f"{path} holds Python objects besides tensors ({held[1] or held[2]}), and loading those could run "
                "code. If you trust it, convert it yourself: checkpoint = torch.load(FILE, weights_only=False), "
                "and then torch.save() its state dict alone."
            ) from error
        if members and (operand := re.search(r"Unsupported operand \d+", str(error))):
            raise InputError(
                f"{path} has a pickle protocol that PyTorch cannot load safely ({operand[0]}). If you trust it, "
                "torch.load(FILE, weights_only=False) it, and torch.save() it again without pickle_protocol."
            ) from error
        cause = "it is no PyTorch file" if isinstance(error, pickle.UnpicklingError) else summary(error)
        raise InputError(
            f"Cannot read {path} as weights ({cause}). It may be a web page or a cut-off download: fetch it again."
        ) from error


def _listed(keys: list[str]) -> str:
    return listed(keys, "{}", most=5)
