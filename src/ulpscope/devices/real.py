"""A device that is really here: the CPU, a CUDA GPU or Apple's MPS."""

import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import cache
from typing import Any

import torch

from ulpscope.arithmetic.architectures import architecture_of_capability, find_core
from ulpscope.arithmetic.formats import TF32
from ulpscope.devices.base import Device, Labelled, T, Timing
from ulpscope.devices.calls import Call, CallLog
from ulpscope.devices.flags import DEFAULT_FLAGS, Flags, applied
from ulpscope.devices.probes import rounds_to_tf32
from ulpscope.devices.provenance import Provenance, Source

_WARM_UPS = 3
_ROUNDS = 7
_ROUND_SECONDS = 0.002  # long enough that one synchronisation hardly counts
_BUSY_SPREAD = 1.5  # on a quiet device, the slower rounds stay well within this of the fastest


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

    @contextmanager
    def active(self, flags: Flags = DEFAULT_FLAGS) -> Iterator[CallLog]:
        is_cuda = self.torch_device.type == "cuda"
        with applied(flags), torch.cuda.device(self.torch_device) if is_cuda else nullcontext():
            yield CallLog(self.name, is_emulated=False)

    def uses_tf32(self, call: Call) -> Labelled[bool]:
        return Labelled(rounds_to_tf32(call, self.torch_device), self.provenance)

    def observe(self, key: str, measure: Callable[[], T]) -> Labelled[T]:
        return Labelled(measure(), self.provenance)

    def time(
        self, key: str, function: Callable[..., Any], *inputs: Any, flags: Flags = DEFAULT_FLAGS
    ) -> Labelled[Timing]:
        figure = self.observe(key, lambda: asdict(self._measure(function, inputs, flags)))
        return Labelled(Timing(**figure.value), figure.provenance)

    def synchronize(self) -> None:
        if self.torch_device.type == "cuda":
            torch.cuda.synchronize(self.torch_device)
        elif self.torch_device.type == "mps":
            torch.mps.synchronize()

    def environment(self) -> dict[str, str]:
        facts = {"device": self.name, "torch": str(torch.__version__)}
        if self.torch_device.type == "cuda":
            cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
            return facts | {
                "cuda": str(torch.version.cuda),
                "cudnn": str(cudnn),
                "driver": _driver(),
            }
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


@cache
def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
