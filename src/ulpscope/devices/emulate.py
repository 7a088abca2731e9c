"""Run a user's own code as a GPU would."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ulpscope.arithmetic.architectures import GPUS
from ulpscope.devices import autocast
from ulpscope.devices.catalog import emulated_gpu
from ulpscope.devices.emulated_gpu import EmulatedGpu
from ulpscope.errors import InputError
from ulpscope.recordings.recording import load_recording
from ulpscope.traces.capture import EMULATION
from ulpscope.traces.events import Trace


@contextmanager
def emulate(gpu: str | os.PathLike[str] = "h100") -> Iterator[Trace]:
    """In the block, compute this thread's PyTorch operations as `gpu` would.

    `gpu` is v100, t4, a100, l40s, h100 or b200, or the path of a file from `ulpscope record`.
    PyTorch's TF32 flags, `sdpa_kernel` and a `torch.autocast("cuda")` made inside the block are
    honoured. Blocks nest, and the innermost wins.

    The object that the block gives says whether everything was `exact`, and if not, what was
    `inexact`. It also lists what was `emulated`, `estimated` and `left_to_cpu`, and prints as a
    summary. Gradients, optimizers and random draws are the GPU's too.
    """
    outer = EMULATION.get()
    with open_gpu(gpu).emulating() as log, linked_to(outer, log):
        yield log


@contextmanager
def linked_to(outer: Trace | None, log: Trace) -> Iterator[None]:
    """What surrounds a user's block bears on its log, and that log bears on an outer block's."""
    if not outer:
        autocast.doubt_outer_block()
    try:
        yield
    finally:
        if outer:
            outer.asked_for |= log.asked_for
            if not log.exact:
                outer.note_guess("work in an inner block")


def open_gpu(gpu: str | os.PathLike[str]) -> EmulatedGpu:
    if isinstance(gpu, str) and gpu.lower() in GPUS:
        return emulated_gpu(gpu.lower())
    if isinstance(gpu, os.PathLike) or (
        isinstance(gpu, str) and (gpu.endswith(".json") or os.path.isfile(gpu))
    ):
        return EmulatedGpu.of(load_recording(gpu))
    raise InputError(f"gpu must be one of {', '.join(GPUS)} or a recording's path, not {gpu!r}")
