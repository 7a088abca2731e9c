"""Many runs of the user's model on one device, each from the state that it was given in."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ulpscope.analysis.runs.isolation import isolated, placed_copy
from ulpscope.analysis.runs.running import Inputs, failure, lost_autocast
from ulpscope.analysis.runs.widening import InFloat64
from ulpscope.devices import autocast
from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.torch_internals import is_scripted
from ulpscope.traces.events import Trace, Traced
from ulpscope.traces.flags import Flags, keep_cudnn_readable
from ulpscope.traces.modules import Keeper, WatchingError, following, own_work
from ulpscope.traces.values import snapshot

AnyKeeper = TypeVar("AnyKeeper", bound=Keeper)
Wrapper = Callable[[nn.Module, Trace], AbstractContextManager[Callable[..., Any]]]


def unwrapped(model: nn.Module, _: Trace) -> AbstractContextManager[Callable[..., Any]]:
    return nullcontext(model)


class Runner:
    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        device: Device,
        dtype: torch.dtype | None = None,
        *,
        share_weights: bool = False,
    ) -> None:
        """With `share_weights`, the parameters keep their dtype, and so take no new memory.

        `self.model` is the copy that each run starts from. Its mode, hooks and dtype may be
        changed, but it may share the user's memory, so run it only through `run`.
        """
        self.device, self.inputs, self.dtype = device, inputs, dtype
        self.model = placed_copy(model, device.torch_device, dtype, casts_weights=not share_weights)
        for module in filter(is_scripted, self.model.modules()) if dtype else ():
            module.to(dtype)
        self.assumed_autocast = lost_autocast() if device.is_emulated else None
        self.heeds_autocast = True
        self._widens = dtype == torch.float64
        self._reads_flags = False

    def but(self, **attributes: Any) -> "Runner":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def placed_inputs(self) -> Inputs:
        return self.inputs.placed(self.device.torch_device, self.dtype)

    def run(
        self, flags: Flags, wrapped: Wrapper = unwrapped, *, watched: bool = False
    ) -> Traced[list[Tensor]]:
        """One forward pass of a fresh copy. `wrapped` changes the model for that pass."""
        if self._reads_flags:  # PyTorch's getter raises unless these two agree
            flags = replace(flags, rnn_tf32=flags.conv_tf32)
        try:
            trace = Trace(self.device.name, self.device.is_emulated) if watched else None
            return self._run(flags, wrapped, trace)
        except (InputError, WatchingError):
            raise
        except Exception as error:
            if "TF32" in str(error) and not self._reads_flags:
                keep_cudnn_readable()
                self._reads_flags = True
            elif self._widens:  # some code can't be widened as it runs
                self._widens = False
                self.model.double()
            else:
                where = (
                    "in float64" if self.dtype == torch.float64 else f"on the {self.device.name}"
                )
                raise failure(where, error) from error
        return self.run(flags, wrapped, watched=watched)

    def follow(
        self,
        flags: Flags,
        new_keeper: Callable[[Trace], AnyKeeper],
        *,
        watched: bool = False,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> tuple[AnyKeeper, Trace]:
        """A pass that shows a new keeper each module's tensors. It runs `within` that block."""
        keepers = []

        @contextmanager
        def followed(model: nn.Module, trace: Trace) -> Iterator[Callable[..., Any]]:
            keepers.append(new_keeper(trace))  # `run` may try more than once
            place = self.device.torch_device
            with following(model, trace, place, keepers[-1], into_compiled=True) as call, within():
                yield call

        trace = self.run(flags, followed, watched=watched).trace
        return keepers[-1], trace

    def _run(self, flags: Flags, wrapped: Wrapper, watched: Trace | None) -> Traced[list[Tensor]]:
        copies = isolated(
            self.model,
            self.inputs.args,
            self.inputs.kwargs,
            device=self.device.torch_device,
            dtype=self.dtype,
            moves_function=False,
            is_captured=watched is not None or self.device.is_emulated,
        )
        with copies as (fresh, args, kwargs):
            with self.device.active(flags, watched) as trace, ExitStack() as stack:
                with own_work(trace):
                    model = stack.enter_context(wrapped(fresh, trace))
                stack.enter_context(self.autocasting())
                with InFloat64(trace) if self._widens else nullcontext():
                    output = model(*args, **kwargs)
            with own_work(trace):
                return Traced(snapshot(output), trace)

    def autocasting(self) -> AbstractContextManager[object]:
        if not self.heeds_autocast:
            return autocast.ignored()
        assumed = self.assumed_autocast
        return torch.autocast("cuda", assumed) if assumed else nullcontext()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turns torch.compile off, since each flag or hook that we change would make it recompile."""
    # Asking the compiler would import it, which takes seconds. Without it nothing is compiled.
    is_loaded = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if is_loaded else nullcontext():
        yield


@contextmanager
def fast_path(enabled: bool) -> Iterator[None]:
    """Turns PyTorch's fused transformer layers on or off, so that all runs take the same path."""
    found = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(found)
