import gc
import threading
import time
import weakref

import pytest
import torch

from ulpscope.errors import InputError
from ulpscope.service.cache import Cache
from ulpscope.service.faults import RunError
from ulpscope.service.worker import Worker
from ulpscope.steps import Progress
from ulpscope.traces.flags import NO_TF32, applied, current_flags

PATIENCE = 60


@pytest.fixture
def make_worker():
    workers = []

    def make(**options):
        workers.append(Worker(**{"turn_seconds": 0, **options}))
        return workers[-1]

    yield make
    for worker in workers:
        worker.close()


@pytest.fixture
def worker(make_worker):
    return make_worker()


class Gate:
    """Work that holds the worker until it is opened, so that a test can line others up."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self):
        self.entered.set()
        self.opened.wait(PATIENCE)


def counting(log, name, steps):
    def work():
        for step in range(steps):
            log.append(name)
            yield Progress(step / steps, name)
        return name

    return work


def endless(started, closed):
    def work():
        try:
            while True:
                started.set()
                yield Progress(0, "")
        finally:
            closed.set()

    return work


def test_functions_and_generators_run_on_one_other_thread(worker):
    def steps():
        yield Progress(0, "")
        return threading.get_ident()

    assert worker.run(None, steps) == worker.run(None, threading.get_ident) != threading.get_ident()


def test_jobs_take_turns_and_know_their_place(worker):
    log, gate = [], Gate()
    with (
        worker.watch(None, gate),
        worker.watch("long", counting(log, "L", 5)) as long,
        worker.watch("short", counting(log, "s", 2)) as short,
    ):
        assert (worker.ahead_of(long), worker.ahead_of(short), worker.watched) == (1, 2, 3)
        gate.opened.set()
        assert (long.outcome(), short.outcome()) == ("L", "s")
    assert "".join(log) == "LsLsLLL"


def test_identical_requests_share_one_run_and_then_its_answer(worker):
    log, gate = [], Gate()
    work = counting(log, "a", 1)
    with worker.watch(None, gate), worker.watch("a", work) as first:
        with worker.watch("a", work) as second:
            assert second is first
        gate.opened.set()
        assert first.outcome() == "a"
    assert worker.run("a", work) == "a"
    assert log == ["a"]


def test_work_without_a_key_is_never_shared_or_kept(worker):
    assert [worker.run(None, lambda n=n: n) for n in range(2)] == [0, 1]
    assert len(worker.cache) == 0


def test_an_abandoned_run_is_dropped(make_worker):
    worker, started, closed = make_worker(grace_seconds=0.01), threading.Event(), threading.Event()
    with worker.watch("long", endless(started, closed)):
        assert started.wait(PATIENCE)
    assert closed.wait(PATIENCE)
    assert worker.run("long", lambda: "afresh") == "afresh"


def test_a_run_left_for_a_moment_pauses_and_then_goes_on(make_worker):
    worker, log, gate = make_worker(grace_seconds=PATIENCE), [], Gate()
    with worker.watch(None, gate):
        with worker.watch("a", counting(log, "a", 2)):
            pass
        gate.opened.set()
    worker.run(None, counting([], "other", 3))
    assert log == []
    assert worker.run("a", lambda: "not the first job") == "a"


def test_a_job_that_yields_inside_its_flags_leaks_nothing(worker):
    def careless():
        with applied(NO_TF32):
            yield Progress(0, "")
        with torch.no_grad():
            yield Progress(0, "")
        yield Progress(0, "")

    def watchful():
        seen = set()
        for _ in range(4):
            seen.add((current_flags(), torch.is_grad_enabled()))
            yield Progress(0, "")
        return seen

    expected, gate = {(current_flags(), True)}, Gate()
    with (
        worker.watch(None, gate),
        worker.watch(None, careless),
        worker.watch(None, watchful) as job,
    ):
        gate.opened.set()
        assert job.outcome() == expected


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (InputError("k must be even"), "^k must be even$"),
        (ZeroDivisionError("first\nsecond"), "^The run failed with ZeroDivisionError: first$"),
        (SystemExit(), "SystemExit"),
        (torch.OutOfMemoryError("CUDA"), "ran out of memory"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "ran out of memory"),
        (MemoryError(), "ran out of memory"),
    ],
)
def test_a_failure_is_one_line_restores_the_flags_and_is_not_kept(worker, error, message):
    def failing():
        with applied(NO_TF32):
            raise error

    before = current_flags()
    with pytest.raises(InputError, match=message):
        worker.run("key", failing)
    assert worker.run("key", current_flags) == before


def test_running_out_of_memory_frees_what_the_run_held(worker):
    held = []

    def greedy():
        tensor = torch.zeros(8)
        held.append(weakref.ref(tensor))
        yield Progress(0, "")
        torch.empty(2**60, dtype=torch.uint8)

    gc.disable()
    try:
        with pytest.raises(RunError, match="ran out of memory"):
            worker.run(None, greedy)
        assert held[0]() is None
    finally:
        gc.enable()


def test_the_time_limit_ends_a_run(make_worker):
    closed = threading.Event()
    with pytest.raises(RunError, match="ULPSCOPE_MAX_SECONDS"):
        make_worker(most_seconds=0.01).run(None, endless(threading.Event(), closed))
    assert closed.is_set()


def test_closing_ends_running_and_later_jobs(worker):
    started = threading.Event()
    with worker.watch(None, endless(started, threading.Event())) as job:
        started.wait(PATIENCE)
        worker.close()
        with pytest.raises(RunError, match="stopped"):
            job.outcome()
    with pytest.raises(RunError, match="shutting down"):
        worker.run(None, int)


def test_the_cache_is_bounded_by_count_and_by_bytes(make_worker):
    worker = make_worker(cache=Cache(most_entries=3, most_bytes=10_000))
    for key in "abcad":
        worker.run(key, int)
    assert [key for key in "abcd" if key in worker.cache] == ["a", "c", "d"]
    for key, floats in (("big", 1500), ("bigger", 1600), ("too big", 3000)):
        worker.run(key, lambda floats=floats: {"nested": (torch.zeros(floats),)})
    assert len(worker.cache) == 1
    assert "bigger" in worker.cache


def test_a_new_job_goes_ahead_of_long_ones(make_worker):
    worker, order, has_queued = make_worker(), [], threading.Event()
    worker.turn_seconds = 3600

    def long_run():
        yield Progress(0, "")
        has_queued.wait()
        for _ in range(3):
            order.append("long")
            yield Progress(0, "")

    with worker._changed:  # it has had a whole turn before the worker first sees it
        watching = worker.watch("long", long_run)
        long = watching.__enter__()
        long.seconds = 3600
    while long.progress is None:
        time.sleep(0.001)
    with worker.watch("short", lambda: order.append("short")):
        has_queued.set()
        long.outcome()
    assert order.index("short") <= 1
    watching.__exit__(None, None, None)
