"""Watching and restoring the random generators that a forward pass may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ulpscope.torch_internals import unseen_by_modes
from ulpscope.traces.gpu_generator import gpu_generator


def fingerprint(device: torch.device) -> object:
    """A value that changes whenever torch, NumPy or Python draws from its global generator."""
    with unseen_by_modes():
        states = [torch.get_rng_state()]
        if device.type != "cpu":
            states.append(torch.get_device_module(device).get_rng_state(device))
        torch_states = [state.numpy().tobytes() for state in states]
    numpy_state = _comparable(np.random.get_state(legacy=False))
    return torch_states, gpu_generator().state, numpy_state, random.getstate()


def _comparable(state: Any) -> object:
    """Each of NumPy's bit generators has its own nest of dicts, numbers and arrays."""
    if isinstance(state, dict):
        return [_comparable(each) for each in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Put every global generator back after the block."""
    gpu_generator()  # from now on, the CPU's saved state carries an emulated GPU's
    cpu_state, numpy_state, python_state = (
        torch.get_rng_state(),
        np.random.get_state(legacy=False),
        random.getstate(),
    )
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    device_state = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if backend:
            backend.set_rng_state(device_state, device)
