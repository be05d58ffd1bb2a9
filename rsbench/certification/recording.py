"""Records the operations of one call of a model, while the model cannot read the values that depend on its input.

Those values are kept aside. The model gets tensors of the same layout whose memory PyTorch refuses to read, so it can
only hand them to the dispatcher, where each use is recorded. Nothing that it computes in any other way depends on the
input, and may be taken as a constant.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_UNREADABLE = "these values depend on the input, and are hidden while the model is traced"
_VIEWS = {
    f"aten::{name}{in_place}"
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "alias", "detach", "squeeze", "unsqueeze", "expand", "as_strided"),
        *("permute", "transpose", "t", "slice", "select", "split", "split_with_sizes", "unbind", "diagonal", "unfold"),
    )
    for in_place in ("", "_")
}
_OF_THE_SHAPE = {
    f"aten::{name}" for one in ("zeros", "ones", "full", "empty") for name in (f"{one}_like", f"new_{one}")
}


@dataclass(frozen=True)
class Hidden:
    """A tensor that the model could not read. Two share a ``memory`` if they were views of one."""

    values: Tensor

    @property
    def memory(self) -> int:
        return _address(self.values)


@dataclass
class Step:
    """One call of the dispatcher. ``arguments`` are in the order of the schema; a plain tensor is a constant."""

    operator: Any
    arguments: dict[str, Any]
    results: list[Any] = field(default_factory=list)

    @property
    def written(self) -> list[str]:
        """The arguments that it changes in place."""
        return [one.name for one in self.operator._schema.arguments if one.alias_info and one.alias_info.is_write]


@dataclass
class Recording:
    input: Hidden
    steps: list[Step] = field(default_factory=list)
    buffers: list[tuple[Hidden, Tensor]] = field(default_factory=list)
    """Constants that the model later writes into, each with its first values."""
    reads: list[str] = field(default_factory=list)
    """Where the model tried to read a hidden tensor, even if it caught the error."""
    output: Any = None
    error: Exception | None = None


def record(function: Callable[[Tensor], Tensor], x: Tensor) -> Recording:
    """A constant that gets written into must be hidden from the start, so finding one takes another call."""
    buffers: frozenset[int] = frozenset()
    while (recorder := _Recorder(buffers)).run(function, x).written - buffers:
        buffers |= recorder.written
    return recorder.recording


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _is_in_place(operator: Any) -> bool:
    """Whether it returns the argument that it has changed."""
    returned = operator._schema.returns
    return len(returned) == 1 and bool(returned[0].alias_info and returned[0].alias_info.is_write)


def _tensors(values: Any) -> list[Tensor]:
    return [one for one in tree_leaves(values) if isinstance(one, Tensor)]


class _Recorder(TorchDispatchMode):
    def __init__(self, buffers: frozenset[int]) -> None:
        super().__init__()
        self.buffers, self.written = buffers, set[int]()
        """Constants, by the order in which they are made."""
        self._made: dict[int, int] = {}
        self._aside: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []  # so that no address is used twice

    def run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> "_Recorder":
        given = self._hide(x.contiguous())
        self.recording = Recording(self._recorded(given))
        try:
            with _noting_reads(self.recording.reads), self:
                output = function(given)
            self.recording.output = self._recorded(output)
        except Exception as error:
            self.recording.error = error
        for tensor, values in [(one, self._values(one)) for one in self._alive if self._is_hidden(one)]:
            tensor.data = values  # the model may have kept it
        return self

    def _is_hidden(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._aside

    def _hide(self, values: Tensor) -> Tensor:
        if values.layout != torch.strided:
            return values
        shown, aside = (values.new_empty_strided(values.shape, values.stride()) for _ in range(2))
        self._aside[_address(shown)] = aside.copy_(values)
        self._alive += [shown, shown.detach()]
        torch._C._set_storage_data_ptr_access_error_msg(_address(shown), _UNREADABLE)
        return shown

    def _values(self, tensor: Tensor) -> Tensor:
        if not self._is_hidden(tensor):
            return tensor
        return self._aside[_address(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _recorded(self, tensor: Tensor) -> Any:
        return Hidden(self._values(tensor)) if self._is_hidden(tensor) else tensor.clone()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = operator._schema.name, keywords or {}
        if name in _VIEWS and operator is not torch.ops.aten.view.dtype:
            self._alive += _tensors(result := operator(*arguments, **keywords))
            return result
        given = {one.name: one.default_value for one in operator._schema.arguments} | keywords
        given |= dict(zip(given, arguments, strict=False))
        is_constant = name in _OF_THE_SHAPE or not any(map(self._is_hidden, _tensors(given)))
        step = Step(operator, {})
        if not is_constant or torch.Tag.nondeterministic_seeded in operator.tags:
            step.arguments = tree_map_only(Tensor, self._recorded, given)
            self.recording.steps.append(step)  # before it runs, since the model may catch its error
        arguments, keywords = tree_map_only(Tensor, self._values, (arguments, keywords))
        result = operator(*arguments, **keywords)
        if is_constant:
            return tree_map_only(Tensor, lambda one: self._constant(one, name, _tensors(given)), result)
        for target in _tensors([given[one] for one in step.written]):
            if _address(target) in self._made:
                self.written.add(self._made[_address(target)])
        result = given[step.written[0]] if _is_in_place(operator) else tree_map_only(Tensor, self._hide, result)
        step.results = tree_leaves(tree_map_only(Tensor, self._recorded, result))
        return result

    def _constant(self, tensor: Tensor, name: str, sources: list[Tensor]) -> Tensor:
        if _address(tensor) in (0, *map(_address, sources)):
            return tensor
        if "empty" in name:  # circular padding fills one by parts, and a NaN left in it would spread
            tensor.zero_()
        self._alive.append(tensor)
        number = self._made[_address(tensor)] = len(self._made)
        if number not in self.buffers:
            return tensor
        shown = self._hide(tensor)
        self.recording.buffers.append((self._recorded(shown), tensor))
        return shown


@contextmanager
def _noting_reads(places: list[str]) -> Iterator[None]:
    """Through Python's tracing hook, which alone sees an error that is caught, or that ends another thread."""

    def on_event(frame: FrameType, event: str, details: Any) -> Any:
        frame.f_trace_lines = False
        if event == "exception" and isinstance(details[1], RuntimeError) and _UNREADABLE in str(details[1]):
            stack = [one for one in traceback.extract_stack(frame) if not one.filename.startswith(torch.__path__[0])]
            places.append(f"{Path(stack[-1].filename).name}, line {stack[-1].lineno}")
        return on_event

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(on_event)
    threading.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
