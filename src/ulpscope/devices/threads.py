"""Follow the work that a program hands to another thread from inside a block.

`emulate` covers only its own thread, so such work keeps the block from being exact. A thread that
computes nothing, such as a progress bar's, does not count. Nor do other code's threads.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Thread
from typing import Any

from ulpscope.torch_internals import DispatchMode, Patch, in_this_thread_only
from ulpscope.traces import agreement, gpu_generator
from ulpscope.traces.events import Trace


class _Watcher(DispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.is_open = trace, True

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        if self.is_open and not agreement.only_moves_values(operation):
            self.trace.note_guess("work in another thread")
            if self.trace.is_emulated and agreement.uses_default_generator(operation, args, kwargs):
                gpu_generator.lose_track()
        return operation(*args, **kwargs)


Opener = Callable[[], AbstractContextManager[object]]
_OPENER: ContextVar[Opener | None] = ContextVar("opener", default=None)


@contextmanager
def watched(trace: Trace) -> Iterator[None]:
    watcher = _Watcher(trace)
    try:
        with followed(partial(in_this_thread_only, watcher)):
            yield
    finally:
        watcher.is_open = False


@contextmanager
def followed(opener: Opener) -> Iterator[None]:
    """Work that the block hands to another thread runs there inside `with opener():`."""
    with _handing_to(opener), _START, _SUBMIT:
        yield


@contextmanager
def _handing_to(opener: Opener | None) -> Iterator[None]:
    token = _OPENER.set(opener)
    try:
        yield
    finally:
        _OPENER.reset(token)


def _run(opener: Opener, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _handing_to(opener), opener():
        return work(*args, **kwargs)


def _start(start: Callable[[Thread], None], thread: Any) -> None:
    if opener := _OPENER.get():
        thread.run = partial(_run, opener, thread.run)
    start(thread)


def _submit(submit: Any, pool: object, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool's threads also serve other code, so the task is followed and its thread is not."""
    if opener := _OPENER.get():
        task = partial(_run, opener, task)
    with _handing_to(None):
        return submit(pool, task, *args, **kwargs)


_START, _SUBMIT = Patch(Thread, "start", _start), Patch(ThreadPoolExecutor, "submit", _submit)
