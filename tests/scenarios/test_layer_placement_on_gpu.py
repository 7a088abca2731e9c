import json
import socket
import tempfile

import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.scenarios.layer_placement import SCENARIO
from ulpscope.scenarios.layer_placement.generator import placing
from ulpscope.scenarios.layer_placement.profile import chrome_trace
from ulpscope.steps import finish

pytestmark = pytest.mark.gpu


def run(params, experiment=SCENARIO.experiment):
    return finish(experiment(params, open_device("cuda")))


@pytest.mark.parametrize("preset", ["as-reported", "no-tf32", "all-on-gpu"])
def test_each_layer_on_the_gpu_has_an_error_kernels_and_a_time(preset):
    params = SCENARIO.params(preset)
    result, costs = run(params), run(params, SCENARIO.details["costs"])
    table = costs.tables["costs"]
    print(f"\n{preset}: {result.finding}\n{dict(result.metrics)}\n{costs.finding}")
    print(result.tables["layers"].drop(columns="source").to_string())
    for row in table.itertuples():
        print(f"{row.stage} {row.seconds:.1e}", [name[:70] for name in row.kernels.splitlines()])
    assert result.provenance.source == costs.provenance.source == "measured"
    assert 0 < result.tables["layers"].added.max() < 1e-3
    assert ((table.kernels != "") == (table.kind == "Layer on the GPU")).all()


@pytest.mark.parametrize("on_gpu", [("conv1",), ("norm1",), ("conv2",), ("conv1", "norm1")])
def test_leaving_out_the_transfers_gives_pytorchs_own_error(on_gpu):
    result = run(SCENARIO.params(**placing(*on_gpu), leave_out_transfers=True))
    message = result.tables["error"].message[0]
    print(f"\n{on_gpu}: {message}")
    assert message.startswith("RuntimeError")
    assert "cuda" in message


def test_the_trace_has_kernels_and_copies_but_nothing_about_the_machine():
    trace = chrome_trace(SCENARIO.params("every-conv"), open_device("cuda")).value
    categories = [event.get("cat") for event in json.loads(trace)["traceEvents"]]
    assert categories.count("gpu_memcpy") == 6
    assert categories.count("kernel") >= 3
    assert socket.gethostname() not in trace
    assert tempfile.gettempdir() not in trace
