"""What sentences and charts call the chosen device."""

from ulpscope.devices.base import Device


def device_word(device: Device) -> str:
    """What a sentence calls the chosen device, after "the"."""
    return "GPU" if device.is_gpu else "CPU"


def side_label(device: Device) -> str:
    """The chosen device's series in a chart that also has a series called "CPU"."""
    return "GPU" if device.is_gpu else "CPU again"
