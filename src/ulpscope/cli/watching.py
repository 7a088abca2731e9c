"""The GPU that `ulpscope exec` gives a program: a virtual one, or a real one that is watched."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from ulpscope.analysis.summary import summary
from ulpscope.devices.cards import usable_indices, why_no_cuda
from ulpscope.devices.catalog import EMULATED_GPUS, SHIPPED_GPU, open_device
from ulpscope.devices.emulate import open_gpu
from ulpscope.devices.emulated_gpu import EmulatedGpu
from ulpscope.devices.virtual_gpu import virtual_gpu
from ulpscope.errors import InputError
from ulpscope.ops.dot.estimates import estimate_plan
from ulpscope.ops.dot.tf32_guess import may_use_tf32
from ulpscope.ops.table import TABLE
from ulpscope.torch_internals import Patch
from ulpscope.traces.calls import KnownGpu, all_tensors
from ulpscope.traces.capture import Capture
from ulpscope.traces.events import Event, Trace
from ulpscope.traces.provenance import Labelled, Provenance, Source


def reported(device: str, recording: str | None, tf32_always: bool) -> AbstractContextManager[None]:
    """The block has this GPU, and its end prints the summary on standard error."""
    if device.startswith("cuda"):
        if tf32_always:
            raise InputError("--tf32-always needs a virtual GPU: a real one picks its own kernels")
        torch.cuda.set_device(open_device(device).torch_device)
        return _on_real_gpu()
    if device not in ("auto", *EMULATED_GPUS):
        names = ", ".join(["auto", "cuda[:N]", *EMULATED_GPUS])
        raise InputError(f"for exec, device must be one of {names}, not {device[:40]!r}")
    if device == "auto" and not (recording or tf32_always):
        if _has_real_gpu():
            return _on_real_gpu()
        if cause := why_no_cuda():
            print(f"ulpscope: {cause}", file=sys.stderr)
    return _on_virtual_gpu(recording or (SHIPPED_GPU if device == "auto" else device), tf32_always)


def _has_real_gpu() -> bool:
    """Another process asks, since a program's CUDA_VISIBLE_DEVICES is ignored once CUDA starts."""
    if not torch.cuda.device_count():
        return False
    with multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn").Pool(1) as one:
        return bool(one.apply(usable_indices))


@contextmanager
def _on_virtual_gpu(gpu: str, tf32_always: bool) -> Iterator[None]:
    has_tf32 = open_gpu(gpu).has_tf32
    if tf32_always and not has_tf32:
        raise InputError(f"--tf32-always needs a GPU that has TF32, and {gpu} has none")
    choice = Patch(EmulatedGpu, "foresee", _foresee_in_tf32) if tf32_always else nullcontext()
    with choice, virtual_gpu(gpu) as log:
        log.keeps_places = True
        yield
    _print(summary(log, has_tf32))
    if tf32_always:
        _print("With --tf32-always, this is a worst case, and not what that GPU would choose.")


def _foresee_in_tf32(foresee: Callable[..., Event], gpu: EmulatedGpu, call: Any) -> Event:
    event = foresee(gpu, call)
    if may_use_tf32(call) and event.used_tf32 and not event.used_tf32.value:
        plan = estimate_plan(call, KnownGpu(gpu.architecture, {}), tf32_always=True)
        used = Labelled(plan.uses_tf32, Provenance(Source.EMULATED, gpu.name))
        return Event(Source.ESTIMATED, call, plan, used_tf32=used)
    return event


class _Watcher(Capture):  # type: ignore[no-untyped-call]
    """Notes the operations that run on a real GPU, and leaves them all to PyTorch."""

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        if not any(each.is_cuda for each in all_tensors(args)):
            return operation(*args, **kwargs)
        if is_compiled:
            self._trace.note_guess("torch.compile did not compile")
        return super().dispatch(operation, args, kwargs, is_compiled)


@contextmanager
def _on_real_gpu() -> Iterator[None]:
    log = Trace("GPU", is_emulated=False, keeps_repeats=False, keeps_places=True)
    watcher = _Watcher(log, TABLE, lambda match, run: (run(), Event(Source.MEASURED, match.call)))
    with watcher:
        yield
    has_tf32 = True
    # The program may have left the GPU full or broken. The summary then says that it can't tell.
    with suppress(RuntimeError, InputError):
        gpu = open_device("cuda")
        log.device_name, has_tf32 = gpu.name, gpu.has_tf32
        for event in log.calls:
            # The test repeats the call under the usual settings, so for others it is only a guess.
            call: Any = event.call
            if may_use_tf32(call):
                source = Source.MEASURED if call.is_usual else Source.ESTIMATED
                event.used_tf32 = Labelled(gpu.uses_tf32(call).value, Provenance(source, gpu.name))
    _print(summary(log, has_tf32))


def _print(text: str) -> None:
    """After all that the program printed. It may have replaced or closed its streams."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    print(text, file=sys.__stderr__)
