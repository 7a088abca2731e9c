"""The state of an emulated GPU's random generator, which is the state of PyTorch's CUDA generator.

Once CUDA is initialised, or on a virtual GPU, that generator exists, and an emulated draw moves it
on as a real one would. Until then, PyTorch queues each CUDA seed for later, and this module queues
the state after each draw in the same place. Either way, no function that takes a seed is wrapped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from ulpscope import torch_internals
from ulpscope.arithmetic.philox import WORDS_PER_CALL

# A real generator has only a seed and an offset. No program draws enough to set this bit of the
# offset, so it marks a state that is not known. A new seed clears it.
UNKNOWN_BIT = 2**62

# How many of PyTorch's queued changes, other than seeds, came before the last state was queued.
_changes_seen = 0
_IS_FOLLOWED = ContextVar("generator_is_followed", default=False)


@dataclass(frozen=True)
class State:
    seed: int
    calls: int = 0  # how many calls of Philox each GPU thread has made since the seed
    is_known: bool = True  # whether a real GPU's generator would surely be in this state

    def __call__(self) -> None:
        """PyTorch calls a queued state when it initialises CUDA."""
        if torch_internals.count_queued_state_changes() == _changes_seen:
            write(self, _default_generator())


def current() -> State:
    if torch_internals.is_cuda_initialised():
        return read(_default_generator())
    queued = torch_internals.last_queued_seed()
    if isinstance(queued, State):
        state = queued
    elif queued is None:  # a real generator would have taken a random seed
        state = State(torch.initial_seed(), is_known=False)
    else:
        state = State(queued % 2**64)
    is_changed = torch_internals.count_queued_state_changes() != _changes_seen
    if is_changed or torch_internals.ignores_cuda_seeds():
        return replace(state, is_known=False)
    return state


def restore(state: State) -> None:
    global _changes_seen
    if torch_internals.is_cuda_initialised():
        write(state, _default_generator())
    else:
        _changes_seen = torch_internals.count_queued_state_changes()
        torch_internals.queue_seed(state)


def take(calls: int) -> State:
    """Move on by this many calls, and return the state before them."""
    state = current()
    restore(replace(state, calls=state.calls + calls))
    return state


def lose_track() -> None:
    """Call this when a real generator would change by an amount that is not known."""
    restore(replace(current(), is_known=False))


@contextmanager
def seeding_the_cpu() -> Iterator[None]:
    """For a draw that the CPU makes in the GPU's place: it follows the GPU's seed alone."""
    state, found = take(1), torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((state.seed, state.calls)))
    try:
        yield
    finally:
        torch.default_generator.set_state(found)


@contextmanager
def followed() -> Iterator[None]:
    """Enter this with each block. Inside one, the end of a `fork_rng` is seen. Outside, it is not.

    With no GPU, a `fork_rng` outside has no GPU's state to save, and so puts none back.
    """
    before = _checked()
    token = _IS_FOLLOWED.set(True)
    try:
        yield
    finally:
        _IS_FOLLOWED.reset(token)
        if _misses_forks():
            if not torch_internals.is_inside_fork_rng():
                torch_internals.forget_fork_rng()
            elif current() != before:
                lose_track()
            if _is_newly_seeded():
                restore(current())  # or the next block would take it for a seed from outside


def _checked() -> State:
    """The current state, which is lost if a `fork_rng` may have undone its seed."""
    if _misses_forks() and _is_newly_seeded() and torch_internals.may_have_used_fork_rng():
        lose_track()
    return current()


def _is_newly_seeded() -> bool:
    return isinstance(torch_internals.last_queued_seed(), int)


def _misses_forks() -> bool:
    is_seen = _IS_FOLLOWED.get() or torch_internals.is_cuda_initialised()
    return not (is_seen or torch_internals.has_real_gpu())


@contextmanager
def preserved() -> Iterator[None]:
    state = _checked()
    try:
        with torch_internals.queued_seeds_preserved():
            yield
    finally:
        if current() != state:
            restore(state)


def _default_generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]


def read(generator: torch.Generator) -> State:
    marks, offset = divmod(generator.get_offset(), UNKNOWN_BIT)
    return State(generator.initial_seed(), offset // WORDS_PER_CALL, not marks)


def write(state: State, generator: torch.Generator) -> None:
    generator.manual_seed(state.seed)
    generator.set_offset(state.calls * WORDS_PER_CALL + (0 if state.is_known else UNKNOWN_BIT))
