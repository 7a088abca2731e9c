"""Every preset of every scenario teaches what it claims."""

import math

import pytest
import torch

from ulpscope.devices.catalog import open_device
from ulpscope.registry import NAMES, load_scenario
from ulpscope.steps import finish
from ulpscope.traces.provenance import Source

PRESETS = [(name, preset.name) for name in NAMES for preset in load_scenario(name).presets]
# Their figures come from matmuls and convs alone, so the shipped recording must cover them.
FULLY_EMULATED = ("batch-size", "fuzzed-conv", "linear-vs-conv", "tf32")


def run_preset(name, preset, device):
    scenario = load_scenario(name)
    return finish(scenario.experiment(scenario.params(preset), open_device(device)))


def assert_claim(name, preset, result):
    taught = load_scenario(name).preset(preset)
    assert taught.holds(result), f"{taught.claim} But: {result.finding} {dict(result.metrics)}"
    assert result.finding.endswith(".")
    assert result.explanation
    assert all(value is None or math.isfinite(value) for value in result.metrics.values())


@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_claim_holds_on_the_emulated_h100(name, preset):
    result = run_preset(name, preset, "h100")
    assert_claim(name, preset, result)
    if name in FULLY_EMULATED and not preset.startswith("my-"):
        assert result.provenance.source == Source.EMULATED


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_claim_holds_on_a_real_h100(name, preset):
    if "H100" not in torch.cuda.get_device_name():
        pytest.skip("the claims are about an H100's kernels")
    result = run_preset(name, preset, "cuda")
    print(f"\n{name} {preset} [{result.provenance}]: {result.finding}\n  {dict(result.metrics)}")
    assert_claim(name, preset, result)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "your-model"])
def test_a_page_opens_on_one_of_its_presets(name):
    scenario = load_scenario(name)
    names = [preset.name for preset in scenario.presets]
    assert len(set(names)) == len(names)
    assert scenario.params() in [scenario.params(preset) for preset in names]
