"""Running a user's code on a shared server.

A run moves the user's own objects and hooks them, and two models may share a part. So only one
piece of their code is under way at a time. It pauses between layers, so that other pages go on.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ulpscope.lab.pausing import Pause, in_steps
from ulpscope.steps import Progress, Steps, T
from ulpscope.torch_internals import unseen_by_modes
from ulpscope.traces import flags, randomness

_STEP_SECONDS = 0.05
_LINE: deque[tuple[Steps[Any], Future[Any]]] = deque()


def in_turn(
    work: Callable[[], T], progress: Progress, place: torch.device, *, pauses: bool = True
) -> Steps[T]:
    """Whoever waits carries on the work that is ahead of theirs, so the worker is never idle."""
    outcome: Future[T] = Future()
    own = in_steps(lambda pause: _isolated(work, place, pause if pauses else None, progress))
    _LINE.append((own, outcome))
    try:
        yield progress
        while not outcome.done():
            steps, theirs = _LINE[0]
            try:
                next(steps)
            except StopIteration as done:
                theirs.set_result(done.value)
            except BaseException as error:  # even an exit belongs to the work's owner
                theirs.set_exception(error)
            if theirs.done():
                _LINE.popleft()
            yield progress if steps is own else Progress(progress.fraction, "Waiting for its turn")
    finally:
        if not outcome.done():
            _LINE.remove((own, outcome))
            own.close()
    return outcome.result()


def _isolated(
    work: Callable[[], T], place: torch.device, pause: Pause | None, progress: Progress
) -> T:
    """Every piece of work starts from the same seed, and leaves PyTorch as it found it."""
    thread, at_rest, resumed = threading.get_ident(), flags.current_flags(), time.monotonic()

    def before_layer(*_: object) -> None:
        nonlocal resumed
        is_due = time.monotonic() - resumed > _STEP_SECONDS
        if pause and is_due and threading.get_ident() == thread:
            with unseen_by_modes(), flags.applied(at_rest), randomness.preserved(place):
                pause(progress)
            resumed = time.monotonic()

    with flags.preserved(), randomness.preserved(place), ExitStack() as hooks:
        if pause:
            hooks.enter_context(register_module_forward_pre_hook(before_layer))
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        return work()
