import json
import re
from itertools import pairwise, product

import pytest
import torch

from ulpscope import virtual_gpu
from ulpscope.devices.catalog import open_device
from ulpscope.devices.recording_device import RecordingDevice
from ulpscope.errors import InputError
from ulpscope.recordings.recording import Recording, shipped_recording
from ulpscope.scenarios.layer_placement import SCENARIO
from ulpscope.scenarios.layer_placement.generator import (
    LAYER_NAMES,
    build_generator,
    placing,
    run_placed,
)
from ulpscope.scenarios.layer_placement.profile import chrome_trace
from ulpscope.scenarios.layer_placement.route import every_stage, fix_code, plan_route
from ulpscope.steps import finish
from ulpscope.traces.flags import preserved

PLACEMENTS = [
    dict(zip(LAYER_NAMES, each, strict=True)) for each in product(("cpu", "gpu"), repeat=8)
]
COSTS = SCENARIO.details["costs"]


def run(preset=None, device="h100", experiment=SCENARIO.experiment, **values):
    return finish(experiment(SCENARIO.params(preset, **values), open_device(device)))


def test_every_placement_gets_a_transfer_at_each_change_of_device():
    for placement in PLACEMENTS:
        route = plan_route(SCENARIO.params(**placement))
        changes = sum(a != b for a, b in pairwise(["cpu", *placement.values(), "cpu"]))
        assert len(route.transfers) == changes
        assert [stage.place.lower() for stage in route.layers] == [*placement.values()]


@pytest.mark.parametrize("leave_out", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS[::37] + PLACEMENTS[-1:])
def test_the_planned_route_is_the_one_that_the_plain_function_takes(placement, leave_out, capsys):
    params = SCENARIO.params(**placement, leave_out_transfers=leave_out)
    with preserved(), virtual_gpu("h100"):
        figures = run_placed(params, torch.device("cuda"))
    route = plan_route(params)
    assert figures["transfers"] == len(route.transfers)
    stopped_at = re.findall(r"stopped at (\w+)", capsys.readouterr().out)
    assert stopped_at == ([route.failure.name] if route.failure else [])


def test_the_stages_know_the_models_layers():
    model, _ = build_generator(0)
    for stage, (name, layer) in zip(
        plan_route(SCENARIO.params()).layers, model.named_children(), strict=True
    ):
        assert (stage.name, stage.has_weights) == (name, bool([*layer.parameters()]))
        assert stage.is_conv == isinstance(layer, torch.nn.ConvTranspose2d)


def test_the_fix_moves_the_chosen_layers_and_their_data():
    params = SCENARIO.params(**placing("relu1", "conv2", "sigmoid"), leave_out_transfers=True)
    assert [line for line in fix_code(params).splitlines() if ".to(" in line] == [
        "self.conv2.to(device)",
        "x = self.relu1(x.to(device))",
        'x = self.norm2(x.to("cpu"))',
        "x = self.sigmoid(x.to(device))",
        'return x.to("cpu")',
    ]


@pytest.mark.parametrize(
    ("on_gpu", "words"),
    [("conv1", 'to("cpu")` before norm1'), ("conv2", "to(device)` before conv2")],
)
def test_the_device_error_names_the_transfer_that_mends_it(on_gpu, words):
    assert words in run(**placing(on_gpu), leave_out_transfers=True).explanation[-1]


@pytest.mark.parametrize(("device", "guessed"), [("h100", False), ("a100", True)])
def test_a_guess_of_no_tf32_reads_as_a_guess(device, guessed):
    result = run(device=device, **placing("conv2"))
    assert ("probably no layer adds" in result.finding) == guessed
    assert ("probably no layer here" in result.explanation[1]) == guessed


def test_the_times_say_what_they_cover():
    assert "stages before the error at norm1" in run("no-transfers", experiment=COSTS).finding
    assert "The CPU's times were recorded too" in run(experiment=COSTS).notes[0]
    assert not run("all-on-gpu", experiment=COSTS).notes


def test_as_reported_the_first_layer_adds_the_error_and_the_rest_inherit_it():
    random_state = torch.get_rng_state()
    result = run("as-reported")
    layers = result.tables["layers"]
    assert result.metrics["transfers"] == 2
    assert 1e-4 < layers.added[0] < 1e-3
    assert layers.inherited[0] == 0
    assert (layers.added[1:] < 1e-6).all()
    assert (layers.inherited[1:] > 5e-5).all()
    assert (layers.total_all_on_cpu < 1e-5).all()
    assert len(result.tables["outputs"]) == 28 * 28
    assert "TF32" in result.finding
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("device", "conv_tf32"), [("h100", False), ("v100", True), ("cpu", True)])
def test_tf32_is_blamed_only_where_it_ran(device, conv_tf32):
    result = run("every-conv", device, conv_tf32=conv_tf32)
    assert result.metrics["most_error_added"] < 1e-6
    assert "TF32" not in result.finding


def test_the_label_is_that_of_the_weakest_layer():
    assert run("as-reported").provenance.source == "emulated"
    assert run("all-on-gpu").provenance.source == "estimated"
    assert str(run(**placing()).provenance) == "measured: CPU"


@pytest.mark.parametrize(
    ("on_gpu", "failing"),
    [(["conv1"], "norm1"), (["conv3"], "conv3"), (["conv1", "norm1"], "conv2")],
)
def test_without_transfers_the_first_layer_with_weights_elsewhere_fails(on_gpu, failing):
    result = run(**placing(*on_gpu), leave_out_transfers=True)
    assert f"stops at {failing}" in result.finding
    assert result.metrics["transfers"] == 0
    assert "cuda" in result.tables["error"].message[0]
    assert result.tables["error"].source[0].startswith("recorded")


def test_without_transfers_a_layer_with_no_weights_follows_its_input():
    result = run(**placing("relu1"), leave_out_transfers=True)
    assert not result.metrics["device_error"]
    assert result.metrics["layers_on_gpu"] == 0
    assert "relu1 ran on the CPU" in result.notes[0]


def test_the_shipped_recording_covers_every_placement():
    figures = shipped_recording().figures
    for placement, conv_tf32, leave_out in product(PLACEMENTS, (True, False), (True, False)):
        route = plan_route(SCENARIO.params(**placement, leave_out_transfers=leave_out))
        keys = [stage.key(kind, conv_tf32) for stage in route.stages for kind in ("cost", "trace")]
        keys += [route.failure.key("error", True)] if route.failure else []
        assert all(key in figures for key in keys)


def test_the_shipped_recording_holds_no_paths():
    figures = shipped_recording().figures
    mine = [value for key, value in figures.items() if key.startswith("layer-placement")]
    assert mine
    assert not re.search(r"/\w+/", json.dumps(mine))


@pytest.mark.parametrize("device", ["h100", "a100"])
def test_kernels_and_times_name_the_gpu_that_they_were_recorded_on(device):
    result = run("as-reported", device, COSTS)
    costs = result.tables["costs"].set_index("stage")
    assert result.provenance.source == "recorded"
    assert "H100" in result.provenance.device_name
    assert "dgrad" in costs.kernels["conv1"]
    assert result.metrics["transfer_seconds"] == pytest.approx(
        costs.seconds["input to GPU"] + costs.seconds["conv1's output to CPU"]
    )


@pytest.mark.parametrize(("device", "preset"), [("h100", "every-conv"), ("cpu", "as-reported")])
def test_the_trace_has_each_stage_in_order(device, preset):
    params, device = SCENARIO.params(preset), open_device(device)
    trace = chrome_trace(params, device)
    document = json.loads(trace.value)
    stages = [event for event in document["traceEvents"] if event.get("cat") == "user_annotation"]
    names = [event["name"] for event in sorted(stages, key=lambda event: event["ts"])]
    assert names == [stage.name for stage in plan_route(params, device.is_gpu).stages]
    assert document["otherData"]["source"] == str(trace.provenance)


@pytest.mark.parametrize("damage", [None, "text", {"seconds": 0, "busy": 0, "kernels": []}, [[1]]])
def test_damaged_figures_get_a_clear_error(damage):
    figures = {
        stage.key(kind, True): damage for stage in every_stage() for kind in ("cost", "trace")
    }
    device = open_device("auto", Recording("Team GPU", None, {}, figures=figures))
    with pytest.raises(InputError, match="damaged"):
        finish(COSTS(SCENARIO.params(), device))
    with pytest.raises(InputError, match="damaged"):
        chrome_trace(SCENARIO.params(), device)


def test_recording_observes_plain_data_for_every_stage():
    device = RecordingDevice(torch.device("cpu"))
    finish(SCENARIO.record(device))
    for stage, kind, conv_tf32 in product(every_stage(), ("cost", "trace"), (True, False)):
        assert stage.key(kind, conv_tf32) in device.figures


def test_only_a_layer_whose_bits_are_unknown_makes_the_result_an_estimate():
    def placed(**values):
        params = SCENARIO.params("all-on-gpu", **values)
        return finish(SCENARIO.experiment(params, open_device("h100")))

    assert placed(conv3="cpu").provenance.source == "emulated"
    assert placed().notes[0].startswith("For conv3, ")
