"""Where a scenario's figures come from when they are not emulated: the CPU, or a recording."""

from collections.abc import Callable

import torch

from ulpscope.devices.base import Device, T
from ulpscope.devices.catalog import SHIPPED_GPU, cpu_device, emulated_gpu
from ulpscope.devices.emulated_gpu import EmulatedGpu
from ulpscope.traces.provenance import Labelled, Provenance


def measured_on_cpu() -> Provenance:
    return cpu_device().provenance


def on_cpu(function: Callable[..., T], *inputs: object) -> T:
    """The CPU's side of a comparison. It needs no trace, and is quicker without."""
    with torch.no_grad(), cpu_device().active():
        return function(*inputs)


def recorded_figure(device: Device, key: str, kind: type[T]) -> Labelled[T] | None:
    """From the device's own recording, or else the shipped one. The label names the GPU."""
    own = device.observe(key, kind) if isinstance(device, EmulatedGpu) else None
    return own or emulated_gpu(SHIPPED_GPU).observe(key, kind)


def measured_or_recorded(
    device: Device, key: str, kind: type[T], measure: Callable[[], T]
) -> Labelled[T] | None:
    if device.is_emulated:
        return recorded_figure(device, key, kind)
    return device.observe(key, kind, measure)
