"""What the interceptors of a forward pass share: the names of torch's calls, and a way to lend a gradient."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TorchFunction = Callable[..., Any]
_METADATA = {"shape", "ndim", "requires_grad", "__len__", "numel", "is_floating_point", "_set_grad_enabled"}
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "matmul", "mm", "addmm", "einsum")


class CallInterceptor(TorchFunctionMode):
    """Sees every torch call made inside ``with``. Of nested ones the innermost sees a call first."""

    def __enter__(self) -> Self:
        # torch.compile would compile the interceptor too, anew for each call that it sees.
        self._eager = ExitStack()
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import would take seconds
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._eager.close()

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func, "__self__").__name__ if name == "__get__" else name  # noqa: B009
        if name in _METADATA:  # which the interceptors themselves ask for at every call
            return func(*args, **kwargs or {})
        return self.on_call(name.strip("_"), func, args, kwargs or {})

    def on_call(self, name: str, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """``name`` has no outer underscores, so that ``round``, ``round_`` and ``__round__`` are one."""
        raise NotImplementedError


def is_layer(name: str, args: tuple[Any, ...]) -> bool:
    """Whether the call applies learned weights. A fixed blur or a DCT does not."""
    return name in _LAYERS and any(isinstance(argument, nn.Parameter) for argument in args)


def is_live(value: Any) -> bool:
    """Whether it carries a gradient to the input, given `frozen` weights."""
    return isinstance(value, Tensor) and value.requires_grad


class _Lent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], lender: Tensor) -> Tensor:
        return values[0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def with_gradient_of(lender: Tensor, values: Tensor) -> Tensor:
    """Exactly ``values``, with the gradient of ``lender``. The list hides their own from autograd."""
    return _Lent.apply([values], lender.expand_as(values))


class _UnlessUnused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor | None:
        return gradient if gradient.any() else None


def unless_unused(values: Tensor) -> Tensor:
    """Sends back no gradient in place of zeros, which a final ``log(0)`` would turn into NaN."""
    return _UnlessUnused.apply(values)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    thawed = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in thawed:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in thawed:
            parameter.requires_grad_(True)
