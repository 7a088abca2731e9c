"""A device that is really here: the CPU, a CUDA GPU or Apple's MPS."""

import platform
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn import functional

from ulpscope.arithmetic.architectures import architecture_of_capability, find_core
from ulpscope.arithmetic.formats import TF32
from ulpscope.devices.base import Device, T, Timing
from ulpscope.devices.cards import nvidia_cards
from ulpscope.ops.table import TABLE
from ulpscope.traces.calls import Call, Clues, Match
from ulpscope.traces.capture import capturing
from ulpscope.traces.events import Event, Trace
from ulpscope.traces.flags import ALL_TF32, DEFAULT_FLAGS, Flags, applied
from ulpscope.traces.kernels import kernel_names_of_each
from ulpscope.traces.provenance import Labelled, Provenance, Source

_WARM_UPS = 3
_ROUNDS = 7
_ROUND_SECONDS = 0.002  # long enough that one synchronisation hardly counts
_BUSY_SPREAD = 1.5  # on a quiet device, the slower rounds stay well within this of the fastest
# Calls, with their tensors' shapes, for which a GPU with TF32 has a kernel that uses it.
TF32_PROBES: dict[str, tuple[Callable[..., Any], tuple[int, ...], tuple[int, ...]]] = {
    "Conv": (partial(functional.conv2d, padding=1), (2, 64, 16, 16), (64, 64, 3, 3)),
    "Matmul": (functional.linear, (128, 512), (128, 512)),
}


class RealDevice(Device):
    is_emulated = False

    def __init__(self, device: torch.device) -> None:
        self.key, self.torch_device = str(device), device
        self.is_gpu, self.has_float64 = device.type != "cpu", device.type != "mps"
        self.name, self.architecture = "Apple GPU (MPS)" if self.is_gpu else "CPU", None
        if device.type == "cuda":
            self.name = torch.cuda.get_device_name(device)
            if not torch.version.hip:  # AMD's GPUs also answer to "cuda"
                capability = torch.cuda.get_device_capability(device)
                self.architecture = architecture_of_capability(*capability)
        self.has_tf32 = find_core(self.architecture or "", TF32) is not None
        self.provenance = Provenance(Source.MEASURED, self.name)
        self._probe_tf32 = lru_cache(4096)(lambda call: call.rounds_to_tf32(device))
        if device.type == "cuda" and torch.version.hip:
            # Some of AMD's GPUs have TF32, with some libraries, so only the numbers can say.
            self.has_tf32 = any(
                self.first_call(*probe, flags=ALL_TF32).used_tf32.value
                for probe in TF32_PROBES.values()
            )

    @contextmanager
    def active(self, flags: Flags = DEFAULT_FLAGS, trace: Trace | None = None) -> Iterator[Trace]:
        is_cuda = self.torch_device.type == "cuda"
        with (
            applied(flags),
            torch.cuda.device(self.torch_device) if is_cuda else nullcontext(),
            capturing(trace, TABLE, self._run_natively) if trace else nullcontext(),
        ):
            yield trace or Trace(self.name, is_emulated=False)

    def _run_natively(self, match: Match, natively: Callable[[], Any]) -> tuple[Any, Event]:
        is_here = all(x is None or x.device.type == self.torch_device.type for x in match.operands)
        return natively(), Event(Source.MEASURED, match.call if is_here else None)

    def uses_tf32(self, call: Call) -> Labelled[bool]:
        return Labelled(self.is_gpu and self._probe_tf32(call), self.provenance)

    def find_plans(self, trace: Trace) -> None:
        made = [(event, event.call) for event in trace.events if event.call]
        repeats = [partial(event.run, event.operands) for event, _ in made if event.run]
        names = kernel_names_of_each(self.torch_device, repeats)
        for (event, call), kernels in zip(made, names, strict=True):
            event.kernels, total = kernels, sum(each.numel() for each in event.results)
            # A trace may be cached, and must not hold on to the GPU's memory.
            event.operands = tuple(x if x is None else x.cpu() for x in event.operands)
            event.results = tuple(each.cpu() for each in event.results)
            if fit := call.fit_plan(
                event.operands, event.results, Clues(self.architecture, kernels)
            ):
                event.plan = fit.plan if fit.matched == total else None
                event.checked = fit.matched, total

    def observe(self, key: str, kind: type[T], measure: Callable[[], T]) -> Labelled[T]:
        return Labelled(measure(), self.provenance)

    def time(
        self, key: str, function: Callable[..., Any], *inputs: Any, flags: Flags = DEFAULT_FLAGS
    ) -> Labelled[Timing]:
        return self.observe(key, Timing, lambda: self._measure(function, inputs, flags))

    def synchronize(self) -> None:
        if self.torch_device.type == "cuda":
            torch.cuda.synchronize(self.torch_device)
        elif self.torch_device.type == "mps":
            torch.mps.synchronize()

    def environment(self) -> dict[str, str]:
        facts = {"device": self.name, "torch": str(torch.__version__)}
        if self.torch_device.type == "cuda":
            driver = nvidia_cards()[0].driver if nvidia_cards() else "unknown"
            return facts | {"cuda": str(torch.version.cuda), "cudnn": _cudnn(), "driver": driver}
        return facts | {"cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}

    def _measure(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], flags: Flags
    ) -> Timing:
        function, inputs = self.put((function, inputs))

        def seconds_each(repeats: int) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                function(*inputs)
            self.synchronize()
            return (time.perf_counter() - start) / repeats

        with torch.no_grad(), RealDevice.active(self, flags):
            warm = min(seconds_each(1) for _ in range(_WARM_UPS))
            repeats = max(1, int(_ROUND_SECONDS / warm))
            rounds = sorted(seconds_each(repeats) for _ in range(_ROUNDS))
        busy = self.is_gpu and rounds[-2] > _BUSY_SPREAD * rounds[0]
        return Timing(statistics.median(rounds), busy)


def _cudnn() -> str:
    try:
        return str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
    except RuntimeError:  # raised if any visible card is too old for cuDNN, even an unused one
        return "unknown"
