"""Turn plain code into steps for the worker.

Some code, such as a model's forward pass, is slow and can't yield from inside. So it runs on a
thread of its own, which only moves while the worker waits for it. Torch work still never overlaps.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Thread

from ulpscope.steps import Progress, Steps, T

Pause = Callable[[Progress], None]


class _Stopped(BaseException):
    """Unwinds the work. It is no `Exception`, so that a library does not catch it."""


def in_steps(work: Callable[[Pause], T]) -> Steps[T]:
    """Each time `work` calls the function that it is given, other jobs may have a turn."""
    reports: SimpleQueue[Progress | None] = SimpleQueue()
    may_go_on: SimpleQueue[bool] = SimpleQueue()

    def pause(progress: Progress) -> None:
        reports.put(progress)
        if not may_go_on.get():
            raise _Stopped

    outcome = on_own_thread(lambda: work(pause))
    outcome.add_done_callback(lambda _: reports.put(None))
    try:
        while progress := reports.get():
            yield progress
            may_go_on.put(True)
    finally:
        may_go_on.put(False)
        wait([outcome])
    return outcome.result()


def on_own_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep Python from exiting."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, name="ulpscope-pausing", daemon=True).start()
    return outcome
