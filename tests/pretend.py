"""A pretend GPU: tensors stay on the CPU, but say that they are on CUDA or MPS and obey that device's rules.

A tensor's place is a mark on its storage, so views, parameters and autograd need no help. One mode translates
Python's calls (``.device``, ``.to``, ``device=``); the other checks and marks every ATen call, backward ones too.
"""

import importlib
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HOST, DEVICE, EITHER = "host", "device", "either"  # EITHER: made inside torch, "where the other operands are"
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_TAKE_HOST_SCALARS = (*_INDEXING, "fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_")
_WAITING = (
    "_local_scalar_dense",
    "nonzero",
    "_unique2",
    "unique_dim",
    "masked_select",
    "bincount",
    "equal",
    "allclose",
)


def place(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", HOST)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []


class Gpu:
    def __init__(self, kind):
        self.kind, self.device = kind, torch.device(kind, 0)
        self.events = Counter()
        """(sync, download or upload; the line of rsbench). A plain copy in either direction also waits."""
        self.ops = Counter()
        self.unchecked = False

    def mark(self, tensor, where):
        with torch._C.DisableTorchFunction():
            if where == DEVICE and self.kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            tensor.untyped_storage().place = where
        return tensor

    def note(self, event):
        frame = sys._getframe()
        while frame and "/rsbench/" not in frame.f_code.co_filename:
            frame = frame.f_back
        line = f"{frame.f_code.co_filename.rpartition('/rsbench/')[2]}:{frame.f_lineno}" if frame else ""
        self.events[event, line] += 1

    def copied(self, tensor, where):
        self.note("upload" if where == DEVICE else "download")
        with mock.patch.object(self, "unchecked", True):
            return self.mark(tensor.clone(), where)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, gpu, where):
        context.gpu, context.back = gpu, place(tensor)
        return gpu.copied(tensor, where)

    @staticmethod
    def backward(context, gradient):
        return context.gpu.copied(gradient, context.back), None, None


class _Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        on_device = any(place(t) == DEVICE for t in tensors_in([args, *kwargs.values()]))
        if name == "__get__" and on_device:
            answers = {"device": gpu.device, "is_cpu": False, f"is_{gpu.kind}": True}
            if (asked := getattr(func.__self__, "__name__", "")) in answers:
                return answers[asked]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args[0], args[1:], kwargs)
        if on_device and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"can't convert {gpu.device} device type tensor to numpy. Use Tensor.cpu() first.")
            return func(gpu.copied(args[0], HOST), *args[1:], **kwargs)
        asked = kwargs.get("device") if name != "_parse_to" else None
        if asked is not None and (on_device := torch.device(asked).type == gpu.kind):
            kwargs["device"] = "cpu"
        if on_device and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{gpu.kind}' device type for generator but found 'cpu'")
        if name in ("tensor", "as_tensor", "new_tensor", "__deepcopy__"):
            with mock.patch.object(gpu, "unchecked", True):
                made = func(*args, **kwargs)
            where = DEVICE if on_device and (name != "tensor" or asked is not None) else HOST
            if name == "__deepcopy__":
                return gpu.mark(made, where)
            return made if place(made) == where else _Transfer.apply(made, gpu, where)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if place(tensor) == EITHER or (asked is not None and "out" not in kwargs):
                gpu.mark(tensor, DEVICE if on_device else HOST)
        return result

    def _moved(self, name, tensor, args, kwargs):
        copy, device, dtype, layout = kwargs.pop("copy", False), None, None, kwargs.get("memory_format")
        if name in ("cpu", "cuda"):
            where = HOST if name == "cpu" else DEVICE
        elif args and isinstance(args[0], Tensor):
            where, dtype = place(args[0]), args[0].dtype
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            where = place(tensor) if device is None else DEVICE if device.type == self.gpu.kind else HOST
        if where == HOST != place(tensor):
            tensor = _Transfer.apply(tensor, self.gpu, HOST)
        tensor = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return tensor if place(tensor) == where else _Transfer.apply(tensor, self.gpu, where)


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs or {}) if self.gpu.unchecked else self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        gpu, name, given = self.gpu, func.overloadpacket.__name__, tensors_in([args, *kwargs.values()])
        places = {place(tensor) for tensor in given}
        if name == "copy_" and places == {HOST, DEVICE}:
            gpu.note("upload" if place(args[0]) == DEVICE else "download")
            return func(*args, **kwargs)
        if DEVICE in places:
            gpu.ops[func] += 1
            self._check(func, name, args, [tensor for tensor in given if place(tensor) == HOST])
        result = func(*args, **kwargs)
        where = DEVICE if DEVICE in places else HOST if HOST in places and name != "lift_fresh" else EITHER
        if name != "lift_fresh":
            for tensor in tensors_in(result):
                gpu.mark(tensor, where)
        return result

    def _check(self, func, name, args, on_host):
        indices = tensors_in(args[1]) if name in _INDEXING else []
        for tensor in on_host:
            if any(tensor is index for index in indices) and place(args[0]) != HOST:
                self.gpu.note("upload")
            elif (
                tensor.ndim
                or (tensor is args[0] and name.endswith("_"))
                or not (torch.Tag.pointwise in func.tags or name in _TAKE_HOST_SCALARS)
            ):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the cpu")
        masks = [index for index in indices if index.dtype == torch.bool and place(index) == DEVICE]
        fills = name != "index" and len(indices) == 1 and place(args[2]) == HOST  # becomes masked_fill_
        if name in _WAITING or (masks and not fills) or str(func) == "aten.repeat_interleave.Tensor":
            self.gpu.note("sync")


@contextmanager
def pretend(kind="cuda"):
    """Inside, torch finds one such GPU. Its random numbers are the CPU's, and its autocast changes nothing."""
    gpu, state = Gpu(kind), torch.zeros(1, dtype=torch.uint8)
    answers = {"is_available": True, "manual_seed": None, "get_rng_state": state, "set_rng_state": None}
    if kind == "cuda":
        answers |= {"device_count": 1, "current_device": 0, "get_device_name": "pretend", "is_bf16_supported": True}
        answers |= {"mem_get_info": (2**34, 2**34), "is_current_stream_capturing": False}
        answers |= {"_exchange_device": 0, "_maybe_exchange_device": 0}
    importlib.import_module("torch._dynamo")  # before the mocks: it looks at the devices once

    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.{kind}.{name}", lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch("torch.backends.mps.is_available", lambda: kind == "mps"))
        stack.enter_context(mock.patch("torch.accelerator.current_accelerator", lambda **_: None))
        stack.enter_context(mock.patch("torch.accelerator.synchronize", lambda *_: gpu.note("sync")))
        stack.enter_context(_Calls(gpu))
        stack.enter_context(_Kernels(gpu))
        yield gpu
