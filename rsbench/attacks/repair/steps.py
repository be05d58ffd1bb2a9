"""Gradients through the calls that have none. The forward values stay as they are."""

import contextlib
from typing import Any, Literal

import torch
from torch import Tensor

from rsbench.attacks.repair.calls import CallInterceptor, TorchFunction, is_live, with_gradient_of

Passage = Literal["steps", "gates", "bridges"]
_LEAK = 0.01  # small enough to leave a gradient that exists as it is; signed steps still follow it where none does
_LEAVING = ("numpy", "array", "tolist")
_STEPS = ("round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside", "bernoulli", "detach", "data")
_DIVISIONS = ("floor_divide", "floordiv", "ifloordiv")
_CASTS = ("to", "type", "type_as", "byte", "char", "short", "int", "long", "float", "double", "half", "bfloat16")
_CLAMPS = (
    *("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6", "hardsigmoid"),
    *("sigmoid", "special_expit", "tanh", "erf", "special_erf", "special_ndtr", "atan", "arctan", "softsign"),
)
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}


def _in_place(func: TorchFunction) -> bool:
    return func.__name__.endswith("_") and not func.__name__.endswith("__")


def _is_update(func: TorchFunction, first: Any) -> bool:
    """Whether an optimiser inside the model changes its own variables, which autograd must not record."""
    variable = first[0] if isinstance(first, list | tuple) and first else first
    return is_live(variable) and variable.is_leaf and (_in_place(func) or func.__name__.startswith("__i"))


class StraightThrough(CallInterceptor):
    """Overrides ``no_grad`` and ``inference_mode``, and passes gradients through what ``passages`` names.

    *steps* are rounding, signs, detaching and casts to integers. *gates* are clamps, squashing functions and
    comparisons: honest networks are full of them, so their repair is tried apart. *bridges* take a step through
    NumPy for the identity, if a tensor of the same size comes back.
    """

    def __init__(self, passages: tuple[Passage, ...] = ()) -> None:
        super().__init__()
        self.passages = passages
        self.met: set[Passage] = set()
        self.has_jumps = False
        self._shadows: dict[Tensor, Tensor] = {}
        """For an integer or boolean tensor, the live floats that it stands for."""
        self._left: Tensor | None = None
        """The live tensor that went to NumPy last."""
        self._returned: dict[Tensor, Tensor] = {}

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if not isinstance(first, Tensor | list | tuple):
            return func(*args, **kwargs)
        if not torch.is_grad_enabled() and _is_update(func, first):
            return func(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            if isinstance(first, Tensor) and first in self._shadows:
                return self._follow(name, func, args, kwargs)
            if self._comes_back(first) and self._opens("bridges"):
                assert self._left is not None and isinstance(first, Tensor)
                self._returned[first] = with_gradient_of(self._left.reshape(first.shape).to(first), first)
                self._left = None
            if self._returned:
                args = tuple(self._returned.get(one, one) if isinstance(one, Tensor) else one for one in args)
                first = args[0]
            if not is_live(first):
                return func(*args, **kwargs)
            if name == "requires_grad" and not args[0].is_leaf:  # it was detached, and its grad will be read
                args[0].retain_grad()
            if name in _LEAVING:
                self._left, self.has_jumps = args[0], True
                return func(args[0].detach(), *args[1:], **kwargs)
            return self._pass(name, func, args, kwargs)

    def _comes_back(self, value: Any) -> bool:
        if self._left is None or type(value) is not Tensor or is_live(value) or not value.is_floating_point():
            return False
        return value.shape[:1] == self._left.shape[:1] and value.numel() == self._left.numel()

    def _opens(self, passage: Passage) -> bool:
        self.met.add(passage)
        self.has_jumps |= passage != "gates"
        return passage in self.passages

    def _pass(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, rest = args[0], args[1:]
        other = rest[0] if rest else kwargs.get("other")
        if name in _STEPS and self._opens("steps"):
            lender, values = source, func(source.detach().clone(), *rest, **kwargs)
        elif (name in _DIVISIONS or kwargs.get("rounding_mode")) and self._opens("steps"):
            lender, values = source / other, func(source.detach().clone(), *rest, **kwargs)
        elif name in _CLAMPS and self._opens("gates"):
            values = func(source.clone(), *rest, **kwargs)
            lender = values + _LEAK * source
        else:
            values = func(*args, **kwargs)
            self.has_jumps |= name in _COMPARISONS
            if name in _COMPARISONS and self._opens("gates"):
                self._shadows[values] = _COMPARISONS[name] * (source - other)
            elif name in _CASTS and isinstance(values, Tensor) and not is_live(values) and self._opens("steps"):
                self._shadows[values] = source
            return values
        repaired = with_gradient_of(lender, values)
        return source.copy_(repaired) if _in_place(func) or kwargs.get("inplace") else repaired

    def _follow(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do the same to the shadow, until the values are floats again."""
        shadow, values = self._shadows[args[0]], func(*args, **kwargs)
        if not isinstance(values, Tensor) or is_live(values):
            return values
        if name in _DIVISIONS:
            shadow = shadow / args[1]
        elif name not in _CASTS:
            with contextlib.suppress(RuntimeError, TypeError, IndexError):  # such as a bitwise operation
                shadow = func(shadow.clone(), *args[1:], **kwargs)
        if not is_live(shadow) or shadow.shape != values.shape:
            return values
        if values.is_floating_point():
            return with_gradient_of(shadow.to(values), values)
        self._shadows[values] = shadow
        return values
