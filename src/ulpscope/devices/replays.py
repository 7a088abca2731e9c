"""Programs that save a generator's state to draw the same numbers again, as checkpoints do.

An emulated GPU's tensors say that they are on the CPU, so such a program saves only the CPU's
state. Inside a block, that saved state therefore carries the GPU's with it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from ulpscope import torch_internals
from ulpscope.devices.threads import Opener
from ulpscope.torch_internals import Patch
from ulpscope.traces import gpu_generator
from ulpscope.traces.capture import emulated_trace

_OPEN_AGAIN: ContextVar[Opener] = ContextVar("open_again")
_CARRIED = "emulated_gpu"  # the name of the attribute on a saved CPU state


@contextmanager
def followed(open_again: Opener) -> Iterator[None]:
    """Enter this with each emulation. `open_again` starts another one of the same GPU."""
    with gpu_generator.followed(), ExitStack() as undo:
        undo.callback(_OPEN_AGAIN.reset, _OPEN_AGAIN.set(open_again))
        for patch in _PATCHES:
            undo.enter_context(patch)
        yield


def _get_state(get_cpu_state: Callable[[], Tensor]) -> Tensor:
    saved = get_cpu_state()
    if trace := emulated_trace():
        # A plain tuple, since `torch.load` refuses a class of ours.
        setattr(saved, _CARRIED, (*astuple(gpu_generator.current()), trace.is_paused))
    return saved


def _set_state(set_cpu_state: Callable[[Tensor], None], new_state: Tensor) -> None:
    set_cpu_state(new_state)
    if not (trace := emulated_trace()):
        return
    is_checkpoint = torch_internals.in_backward_pass()
    if hasattr(new_state, _CARRIED):
        seed, calls, is_known, was_paused = getattr(new_state, _CARRIED)
        state = gpu_generator.State(seed, calls, is_known)
        if is_checkpoint:
            trace.is_paused = was_paused
            gpu_generator.restore(state)
        elif state != gpu_generator.current():
            # With a real GPU, this program might restore both generators, or only the CPU's.
            gpu_generator.restore(gpu_generator.State(seed, calls, is_known=False))
    elif is_checkpoint:
        # Its first run was outside any block, so the second must draw from the CPU too.
        trace.note_guess("a checkpoint from outside the block")
        trace.is_paused = True
    else:
        gpu_generator.lose_track()


def _checkpoint(start: Any, owner: object, function: Any, *args: Any, **kwargs: Any) -> Any:
    """If the backward pass comes after the block, it must still run `function` as the GPU did."""
    if not emulated_trace():
        return start(owner, function, *args, **kwargs)
    open_again, state = _OPEN_AGAIN.get(), gpu_generator.current()

    def on_gpu(*inputs: Any, **options: Any) -> Any:
        if emulated_trace():
            return function(*inputs, **options)
        with gpu_generator.preserved(), open_again():
            gpu_generator.restore(state)
            return function(*inputs, **options)

    return start(owner, on_gpu, *args, **kwargs)


_PATCHES = [
    Patch(torch, "get_rng_state", _get_state),
    Patch(torch, "set_rng_state", _set_state),
    *(Patch(owner, name, _checkpoint) for owner, name in torch_internals.CHECKPOINT_STARTS),
]
