"""This machine as a service: its worker, its open devices and its GPUs' health."""

import atexit
import threading
from dataclasses import dataclass
from functools import cache

import torch

from ulpscope.devices.base import Device
from ulpscope.devices.cards import why_no_cuda
from ulpscope.devices.catalog import EMULATED_GPUS, available_devices, open_device
from ulpscope.errors import InputError
from ulpscope.recordings.recording import load_recording
from ulpscope.service.faults import first_line, is_out_of_memory
from ulpscope.service.settings import Settings, read_settings
from ulpscope.service.worker import Worker

RECORDED = "recording"  # the device that a team's recording stands for
_STAND_IN = "h100"


@dataclass(frozen=True)
class Choice:
    """The device to use, and why, if it is not the one that was asked for."""

    device: Device
    notice: str | None = None


class Host:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # One object for each device, since answers are cached by it.
        self._opened: dict[str, Device] = {}
        self._faults: dict[str, str] = {}
        self._available = available_devices()
        # An operator who names a device or a recording has chosen, and needs no notice.
        is_automatic = settings.device.lower() == "auto" and not settings.recording
        self.unused_card = why_no_cuda() if is_automatic else None
        if settings.recording:
            self._opened[RECORDED] = open_device(RECORDED, load_recording(settings.recording))
            self._available.insert(0, RECORDED)
        self.worker = Worker(most_seconds=settings.max_seconds)

    def open(self, name: str | None = None) -> Device:
        """The named device, or else the operator's."""
        key = self._key_of(name or self.settings.device)
        if key not in self._opened:
            if key == RECORDED:
                raise InputError("device recording needs a file from `ulpscope record`")
            self.check(
                self._opened.setdefault(key, self.worker.run(None, lambda: self._start(key)))
            )
        if key in self._faults:
            raise InputError(self._faults[key])
        return self._opened[key]

    def choose(self, name: str | None = None) -> Choice:
        """As `open`, for a visitor, who gets another device if that one can't be had."""
        try:
            key = self._key_of(name or self.settings.device)
            if key in self._available and not self._is_allowed(key):
                raise InputError(f"device {key} is not offered on this server")
            return Choice(self.open(key), self.unused_card)
        except InputError as error:
            other = self.choose().device if name else self.open(_STAND_IN)
            cause = str(error).removesuffix(f"; try {_STAND_IN}").rstrip(".")
            using = f"{'emulated ' * other.is_emulated}{other.name}"
            return Choice(other, f"{cause[0].upper()}{cause[1:]}. Using the {using} instead.")

    def offered(self) -> list[str]:
        """The devices that a visitor may pick."""
        return [key for key in self._available if self._is_allowed(key) and key not in self._faults]

    def check(self, device: Device) -> bool:
        """Whether a device still works. A GPU that does not is withdrawn until a restart."""
        if device.is_gpu and not device.is_emulated:
            fault = self.worker.run(None, lambda: _fault_of(device))
            if fault:
                self._faults[device.key] = f"the {device.name} is not working: {fault}"
        return device.key not in self._faults

    def health(self) -> str:
        """A line on the operator's device. Raises `InputError` if it is missing or has stopped."""
        device = self.open()
        if not self.check(device):
            raise InputError(self._faults[device.key])
        return f"ok: {'emulated ' * device.is_emulated}{device.name}"

    def _key_of(self, name: str) -> str:
        key = name.lower()
        current = next((each for each in self._available if each.startswith("cuda")), "cuda")
        return {"auto": self._available[0], "cuda": current}.get(key, key)

    def _is_allowed(self, key: str) -> bool:
        """An operator who names a device keeps visitors off the machine's other GPUs."""
        chosen = self.settings.device
        return chosen.lower() == "auto" or not is_real_gpu(key) or key == self._key_of(chosen)

    def _start(self, key: str) -> Device:
        device = open_device(key)
        if device.key != key:  # such as "cuda:01", which would get past `_is_allowed`
            raise InputError(f"device must be written {device.key}, not {key!r}")
        share = self.settings.gpu_memory
        if share < 1 and device.torch_device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(share, device.torch_device)
        elif share < 1 and device.torch_device.type == "mps":
            torch.mps.set_per_process_memory_fraction(share)
        return device


def is_real_gpu(key: str) -> bool:
    return key not in ("cpu", RECORDED, *EMULATED_GPUS)


def _fault_of(device: Device) -> str | None:
    try:
        total = torch.ones(2, device=device.torch_device).sum().item()
    except RuntimeError as error:
        # A full GPU is not a broken one: its other users may finish.
        return None if is_out_of_memory(error) else first_line(error)
    return None if total == 2 else f"1 + 1 gave {total}"


_STARTING = threading.Lock()


def shared_host() -> Host:
    """The process's one host, set up from the environment."""
    with _STARTING:
        return _start_host()


@cache
def _start_host() -> Host:
    host = Host(read_settings())
    atexit.register(host.worker.close)
    return host
