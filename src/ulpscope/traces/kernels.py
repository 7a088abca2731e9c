"""Which kernels a real device launches."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ulpscope.torch_internals import launch_marker_kernel

_ONE_PROFILER = threading.Lock()  # two that overlap crash the process
_MARKER = "spin_kernel"  # it separates one function's kernels from the next one's
_LONGEST_NAME = 200


@contextmanager
def profiling(device: torch.device, *, host: bool = True) -> Iterator[profile]:
    """A profiler for the block. The first on CUDA takes seconds to start."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    activities = [ProfilerActivity.CPU] if host else []
    if is_cuda := device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    with _ONE_PROFILER, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with profile(activities=activities) as profiler:
            yield profiler
            if is_cuda:
                torch.cuda.synchronize(device)


def kernel_names(device: torch.device, function: Callable[[], Any]) -> tuple[str, ...]:
    """The kernels that `function` launches, in order. PyTorch names them on CUDA only."""
    return kernel_names_of_each(device, [function])[0]


def kernel_names_of_each(
    device: torch.device, functions: Sequence[Callable[[], Any]]
) -> list[tuple[str, ...]]:
    """As `kernel_names`, with one profiler for all."""
    if device.type != "cuda":
        return [() for _ in functions]
    with torch.cuda.device(device), profiling(device, host=False) as profiler:
        for function in functions:
            launch_marker_kernel()
            function()
    events = profiler.events()  # type: ignore[no-untyped-call]
    on_gpu = [event for event in events if event.device_type.name == "CUDA"]
    launches: list[list[str]] = []
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _MARKER in event.name:
            launches.append([])
        elif launches and not event.name.startswith(("Memcpy", "Memset")):
            launches[-1].append(short_name(event.name))
    if len(launches) != len(functions):  # the profiler lost events, or may not use this GPU
        return [() for _ in functions]
    return [tuple(names) for names in launches]


def short_name(signature: str) -> str:
    """A kernel's C++ signature without its return type and parameters."""
    name = signature.replace("(anonymous namespace)::", "")
    name = re.sub(r"^(void |std::enable_if<.*?>::type )", "", name)
    depth = 0
    for at, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            name = name[:at]
            break
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
