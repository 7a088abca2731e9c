"""Figures that only a real GPU can give, with the shipped recording to fall back on."""

from collections.abc import Callable
from typing import Any

from ulpscope.devices.base import Device, Labelled
from ulpscope.devices.catalog import open_device

SHIPPED_GPU = "h100"


def recorded_figure(device: Device, key: str) -> Labelled[Any] | None:
    """From the device's own recording, or else the shipped one. The label names the GPU."""
    # An emulated device never calls the function that it is given.
    own: Labelled[Any] | None = device.observe(key, list) if device.is_emulated else None
    return own or open_device(SHIPPED_GPU).observe(key, list)


def measured_or_recorded(
    device: Device, key: str, measure: Callable[[], Any]
) -> Labelled[Any] | None:
    return recorded_figure(device, key) if device.is_emulated else device.observe(key, measure)
