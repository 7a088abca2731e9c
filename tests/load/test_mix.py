import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pandas.testing import assert_frame_equal

from tests.load.mix import VISITORS, requests
from ulpscope.lab.running import experiment_job
from ulpscope.traces.flags import current_flags


def assert_crowd_equals_solo(host, round_number, epochs):
    jobs = [experiment_job(*request, host.open()) for request in requests(round_number, epochs)]
    flags = current_flags()
    with ThreadPoolExecutor(VISITORS) as visitors:
        crowded = list(visitors.map(lambda job: host.worker.run(*job), jobs))
    for (_, work), result in zip(jobs, crowded, strict=True):
        solo = host.worker.run(None, work)
        assert (result.finding, repr(result.metrics)) == (solo.finding, repr(solo.metrics))
        for name, table in solo.tables.items():
            assert_frame_equal(result.tables[name], table, check_exact=True)
    assert len(crowded) == VISITORS
    assert current_flags() == flags


def test_twenty_visitors_get_their_solo_results(make_host):
    host = make_host(device="h100")
    host.worker.turn_seconds = 0  # so that they interleave at every step
    assert_crowd_equals_solo(host, 0, epochs=3)


@pytest.mark.gpu
def test_twenty_visitors_get_their_solo_results_on_the_real_gpu(make_host):
    host, allocated, started = make_host(device="cuda"), [], time.perf_counter()
    host.worker.turn_seconds = 0
    for round_number in range(3):
        assert_crowd_equals_solo(host, round_number, epochs=15)
        allocated.append(torch.cuda.memory_allocated() / 2**20)
    print(f"3 rounds in {time.perf_counter() - started:.1f} s; MiB allocated after: {allocated}")
    assert allocated[-1] <= allocated[0]
