"""Twenty visitors at once, one of them training, against a real server on loopback.

Run `python -m benchmarks.load` from the clone's root. Each visitor speaks Streamlit's WebSocket
protocol as a browser does. A second, fresh server then answers the same links one at a time. The
exit status is 1 unless no page shows an error, every page is the same both times, and the
server's memory levels off.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlencode

import psutil
from streamlit.proto.Alert_pb2 import Alert
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from tests.browser.harness import serving
from tests.load.mix import VISITORS, requests
from ulpscope.lab.links import write_link
from ulpscope.registry import module_name

LEVEL_GROWTH = 0.05  # over the second half of the rounds


@dataclass(frozen=True)
class Visit:
    content: list  # the finding, and the data of every chart
    errors: list[str]
    seconds: float


def is_last(message):
    is_rerun = message.script_finished == ForwardMsg.FINISHED_EARLY_FOR_RERUN
    return message.HasField("script_finished") and not is_rerun


def visit(server, scenario, params):
    # Presentation mode leaves out the timings, which never repeat.
    request = BackMsg()
    request.rerun_script.page_name = module_name(scenario.name)
    request.rerun_script.query_string = urlencode(write_link(params) | {"present": "1"})
    elements, started = {}, time.perf_counter()
    address = f"ws://127.0.0.1:{server.port}/_stcore/stream"
    with connect(address, max_size=None, proxy=None, open_timeout=120, ping_interval=None) as link:
        link.send(request.SerializeToString())
        while not is_last(message := ForwardMsg.FromString(link.recv(300))):
            path = tuple(message.metadata.delta_path)
            if message.delta.HasField("new_element"):
                elements[path] = message.delta.new_element
            elif message.delta.HasField("add_block"):
                elements.pop(path, None)  # such as a chart of the result so far

    content, errors = [], []
    for _, element in sorted(elements.items()):
        if "ulp-finding" in element.html.body:
            content.append(element.html.body)
        content += [dataset.data.data for dataset in element.vega_lite_chart.datasets]
        if element.HasField("exception") or element.alert.format in (Alert.ERROR, Alert.WARNING):
            errors.append(element.exception.message or element.alert.body)
    if len(content) < 2:
        errors.append(f"{scenario.name} lacks its finding or its chart")
    return Visit(content, errors, time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="13 fill the cache")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--device", default="h100")
    arguments = parser.parse_args()
    rounds = [list(requests(number, arguments.epochs)) for number in range(arguments.rounds)]
    env = {"ULPSCOPE_DEVICE": arguments.device}

    crowded, memory = [], []
    with serving(env=env) as server, ThreadPoolExecutor(VISITORS) as visitors:
        for asked in rounds:
            crowded += visitors.map(lambda request: visit(server, *request), asked)
            memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
    with serving(env=env) as server:
        solo = [visit(server, *request) for asked in rounds for request in asked]

    errors = [error for each in crowded + solo for error in each.errors]
    equal = sum(one.content == other.content for one, other in zip(crowded, solo, strict=True))
    growth = memory[-1] / memory[len(memory) // 2] - 1
    print(f"{len(rounds)} rounds of {VISITORS} visitors on {arguments.device}")
    print(f"Errors: {len(errors)}", *dict.fromkeys(errors), sep="\n  ")
    print(f"Equal to their solo run: {equal} of {len(solo)}")
    for name, visits in (("in the crowd", crowded), ("alone", solo)):
        print(
            f"Median time for a page {name}: {statistics.median(v.seconds for v in visits):.2f} s"
        )
    print(f"Memory after each round, in MiB: {' '.join(f'{each:.0f}' for each in memory)}")
    print(f"Growth over the second half: {growth:.1%}")
    return int(bool(errors) or equal < len(solo) or growth > LEVEL_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
