"""Step in between PyTorch and its kernels.

This works below autograd, where linear, matmul and einsum have all become a few operations,
and where the strides are the ones that a GPU library would see.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ulpscope.devices.recognition import Recognised, recognise

Tensor = torch.Tensor
# Given a recognised call and a way to let PyTorch make it, returns the output.
CallHandler = Callable[[Recognised, Callable[[], Tensor]], Tensor]
OtherHandler = Callable[[Any, Any], None]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class _Interceptor(TorchDispatchMode):
    def __init__(self, on_call: CallHandler, on_other: OtherHandler | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_call, self.on_other = on_call, on_other

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if found := recognise(func, args, kwargs):
            return self.on_call(found, lambda: func(*args, **kwargs))
        # Under inference_mode, linear and conv2d arrive whole.
        if torch.is_inference_mode_enabled() and _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        output = func(*args, **kwargs)
        if self.on_other:
            self.on_other(func, output)
        return output


def _is_composite(operation: Any) -> bool:
    name, has_kernel = operation.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(torch._C._dispatch_has_kernel(name) and has_kernel(name, _COMPOSITE))


@contextmanager
def intercepting(on_call: CallHandler, on_other: OtherHandler | None = None) -> Iterator[None]:
    """In this thread, send recognised calls to `on_call`, and tell `on_other` of the rest."""
    with _Interceptor(on_call, on_other):
        yield
