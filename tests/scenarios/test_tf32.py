import pytest

from ulpscope import InputError
from ulpscope.devices.catalog import open_device
from ulpscope.lab.parameters import parameters_of
from ulpscope.scenarios.tf32 import SCENARIO, Params
from ulpscope.steps import finish

DEVICES = ["h100", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(device, experiment=SCENARIO.experiment, **values):
    return finish(experiment(SCENARIO.params(**values), open_device(device)))


@pytest.mark.parametrize("device", DEVICES)
def test_tf32s_error_is_the_same_at_every_k(device):
    table = run(device, SCENARIO.details["by-terms"]).tables["by_terms"]
    errors = table.pivot(index="terms", columns="format", values="rel_l2")
    print(f"\ntf32 by K on {device}:\n{errors.to_string(float_format='{:.2e}'.format)}")
    assert errors["TF32"].between(2.6e-4, 3.2e-4).all()
    assert errors["FP32"].between(3e-8, 2e-6).all()
    assert (errors["TF32"] < errors["FP16"]).all()
    assert (errors["BF16"] > 5 * errors["FP16"]).all()


@pytest.mark.parametrize("device", DEVICES)
def test_one_row_ignores_the_flag_and_two_rows_heed_it(device):
    assert [run(device, m=rows).metrics["used_tf32"] for rows in (1, 2)] == [False, True]


@pytest.mark.parametrize("device", DEVICES)
def test_three_sizes_are_timed(device):
    result = run(device, SCENARIO.details["timings"])
    print(f"\ntf32 timings on {device}: {result.finding}\n{result.tables['timings']}")
    assert len(result.tables["timings"]) == 3
    assert (result.tables["timings"]["with_tf32"] > 0).all()


@pytest.mark.parametrize("distribution", parameters_of(Params)["distribution"].options)
@pytest.mark.parametrize("operation", ["matmul", "conv"])
def test_tf32_keeps_float32s_range(operation, distribution):
    result = run("h100", operation=operation, distribution=distribution, m=16, n=16, size=4)
    assert result.metrics["rel_l2_fp32"] < 2e-6
    assert result.metrics["rel_l2_tf32"] < 5e-4
    if distribution == "tiny":
        assert result.metrics["rel_l2_fp16"] == 1  # every output underflows


def test_a_format_that_overflows_gets_no_error_figure():
    result = run("h100", distribution="large")
    assert result.metrics["rel_l2_fp16"] is None
    assert "overflow" in result.finding


@pytest.mark.parametrize(
    ("device", "values", "words"),
    [
        ("h100", {}, "With TF32 on, this matmul is right to about 3 digits"),
        ("h100", {"allow_tf32": False}, "With TF32 off"),
        ("h100", {"m": 1}, "the GPU did not use it"),
        ("h100", {"n": 1}, "the GPU probably did not use it"),
        ("h100", {"distribution": "integers"}, "lost nothing"),
        ("v100", {}, "This GPU has no TF32"),
        ("cpu", {"m": 1, "k": 1, "n": 1}, "This CPU has no TF32"),
    ],
)
def test_finding_follows_the_run(device, values, words):
    assert words in run(device, **values).finding


@pytest.mark.parametrize(("distribution", "is_said"), [("tiny", True), ("normal", False)])
def test_float16_outputs_that_vanish_are_explained(distribution, is_said):
    assert ("becomes 0" in run("h100", distribution=distribution).explanation[-1]) == is_said


@pytest.mark.parametrize(
    ("device", "values", "words"),
    [
        ("h100", {"operation": "conv"}, "At 9, 36 and 144 products, TF32 did not run"),
        ("h100", {"distribution": "integers"}, "stays at 0 with TF32 off, and stays at 0 with"),
        ("t4", {}, "TF32 never ran."),
    ],
)
def test_the_sweeps_finding_follows_its_runs(device, values, words):
    assert words in run(device, SCENARIO.details["by-terms"], **values).finding


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"operation": "conv", "size": 2}, "kernel 3"),
        ({"operation": "conv", "size": 224, "batch": 64}, "lower batch"),
        ({"m": 4096, "k": 16384}, "lower m, k or n"),
    ],
)
def test_bad_sizes_are_named(values, named):
    with pytest.raises(InputError, match=named):
        SCENARIO.params(**values)
