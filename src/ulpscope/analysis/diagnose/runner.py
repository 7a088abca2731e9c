"""A private copy of the user's model on one device. The original is never run or changed."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.traces.events import Trace, Traced
from ulpscope.traces.flags import Flags
from ulpscope.traces.modules import following
from ulpscope.traces.values import copied, moved, snapshot, tensors_in


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Runner:
    def __init__(
        self, model: nn.Module, inputs: Inputs, device: Device, dtype: torch.dtype | None = None
    ) -> None:
        self.device, self.inputs, self.dtype = device, inputs, dtype
        try:
            self.model = copied(model, self._place_state).to(device.torch_device, dtype)
        except Exception as error:
            raise InputError(f"model could not be copied: {_one_line(error)}") from error
        self._buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self._hold_float64 = False

    def _place_state(self, tensor: Tensor) -> Tensor:
        # Module.to() moves the registered integers; others, such as lengths, stay on the CPU.
        is_number = tensor.is_floating_point() or tensor.is_complex()
        stays = tensor.is_cpu and not is_number
        return moved(tensor, tensor.device if stays else self.device.torch_device, self.dtype)

    def placed_inputs(self) -> Inputs:
        """Fresh copies for one call, since a model may overwrite them."""
        # A caller who put some inputs on a GPU left the others on the CPU on purpose.
        placed = any(not tensor.is_cpu for tensor in tensors_in(self.inputs))

        def place(tensor: Tensor) -> Tensor:
            stays = placed and tensor.is_cpu
            return moved(tensor, tensor.device if stays else self.device.torch_device, self.dtype)

        return copied(self.inputs, place)

    def run(
        self,
        flags: Flags,
        wrapped: Callable[[nn.Module], AbstractContextManager[Callable[..., Any]]] = nullcontext,
    ) -> Traced[list[Tensor]]:
        """One forward pass from the original buffers. `wrapped` changes the model for that pass."""
        return self._run(flags, lambda _: wrapped(self.model))

    def trace(self, flags: Flags, guide: Trace | None = None) -> Trace:
        """A pass that keeps each module's tensors. See `following` for `guide`."""
        place = self.device.torch_device
        return self._run(flags, lambda trace: following(self.model, trace, place, guide)).trace

    def _run(
        self, flags: Flags, wrapped: Callable[[Trace], AbstractContextManager[Callable[..., Any]]]
    ) -> Traced[list[Tensor]]:
        try:
            for buffer, original in self._buffers:
                buffer.copy_(original)
            inputs = self.placed_inputs()
            with self.device.active(flags) as trace, ExitStack() as stack:
                with trace.paused():
                    model = stack.enter_context(wrapped(trace))
                with _HoldFloat64() if self._hold_float64 else nullcontext():
                    output = model(*inputs.args, **inputs.kwargs)
            return Traced(snapshot(output), trace)
        except InputError:
            raise
        except Exception as error:
            if self.dtype == torch.float64 and not self._hold_float64:
                self._hold_float64 = True
                return self._run(flags, wrapped)
            where = "in float64" if self.dtype == torch.float64 else f"on the {self.device.name}"
            raise InputError(f"model failed {where}: {_one_line(error)}") from error


class _HoldFloat64(TorchFunctionMode):
    """For models that name a dtype in their forward pass, as in `x.float()` or `torch.zeros`."""

    _CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(item: Any) -> Any:
            is_float = isinstance(item, torch.dtype) and item.is_floating_point
            return torch.float64 if is_float else item

        func = Tensor.double if func in self._CASTS else func
        named = {name: widened(item) for name, item in (kwargs or {}).items()}
        result = func(*map(widened, args), **named)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        return result.double() if is_float else result


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
