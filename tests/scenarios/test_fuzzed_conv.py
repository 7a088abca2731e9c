import numpy as np
import pandas as pd
import pytest
import torch

from ulpscope import InputError
from ulpscope.devices.catalog import open_device
from ulpscope.fixes import TF32_OFF
from ulpscope.scenarios.fuzzed_conv import SCENARIO
from ulpscope.scenarios.fuzzed_conv.trials import channel_counts, draw_trial, rounding_limit
from ulpscope.steps import finish
from ulpscope.text import number


def run(device, preset=None, **values):
    return finish(SCENARIO.experiment(SCENARIO.params(preset, **values), open_device(device)))


def test_reported_trials_cover_the_reported_ranges():
    params = SCENARIO.params("as-reported")
    drawn = pd.DataFrame(draw_trial(params, index)[0] for index in range(200))
    spans = {name: (column.min(), column.max()) for name, column in drawn.items()}
    assert spans.pop("fill") == pytest.approx((0, 10), abs=0.3)
    assert spans == {
        "size": (15, 25),
        "padding": (1, 5),
        "kernel": (1, 5),
        "dilation": (1, 4),
        "stride": (1, 5),
        "channels": (1, 1),
    }


def test_channel_counts():
    assert channel_counts(SCENARIO.params("few-channels")) == [2, 3, 4, 5]
    assert channel_counts(SCENARIO.params("many-channels")) == [8, 16, 32, 64]
    assert channel_counts(SCENARIO.params(min_channels=3, max_channels=23)) == [3, 6, 12]


def test_a_trial_repeats_alone():
    whole = run("h100", trials=8).tables["trials"]
    alone = run("h100", trials=1, first_trial=6).tables["trials"]
    assert alone.iloc[0].to_dict() == whole.iloc[6].to_dict()


@pytest.mark.parametrize("weights", ["constant", "random"])
def test_scale_aware_tolerance_passes_a_new_order_and_catches_a_lost_channel(weights):
    params = SCENARIO.params(weights=weights)
    for index in range(20):
        _, drawn = draw_trial(params, index)
        x, weight = drawn.inputs
        right, limit = drawn.function(x, weight), rounding_limit(drawn)
        reordered = sum(drawn.function(x[:, [c]], weight[:, [c]]) for c in range(x.shape[1]))
        assert (right - reordered).abs().max() <= limit
        assert (right - drawn.function(x[:, 1:], weight[:, 1:])).abs().max() > limit


def test_the_code_beside_the_switch_gives_the_pages_tolerance():
    code = SCENARIO.fix.short_code.removeprefix(TF32_OFF)
    for index in range(10):
        trial, drawn = draw_trial(SCENARIO.params(weights="random"), index)
        x, weight = drawn.inputs
        cpu, limit = drawn.function(x, weight), rounding_limit(drawn)
        names = {"F": torch.nn.functional, "x": x, "w": weight, "cpu": cpu, **trial}
        names["gpu"] = cpu + limit / 2
        exec(code, names)
        assert names["atol"].item() == pytest.approx(limit, rel=0.01)
        with pytest.raises(AssertionError):
            exec(code, names | {"gpu": cpu + 2 * limit})


def test_the_fix_passes_what_failed():
    broken, fixed = run("h100"), run("h100", **SCENARIO.fix.values)
    assert broken.metrics["failed_trials"] > 30
    assert broken.metrics["tf32_trials"] > 0
    assert fixed.metrics["failed_trials"] == fixed.metrics["tf32_trials"] == 0


def test_the_arrow_and_the_count_promise_what_the_fix_then_gives():
    broken, fixed = (run("h100", trials=30, seed=2, **each) for each in ({}, SCENARIO.fix.values))
    moved = fixed.tables["trials"][broken.tables["trials"]["tf32"]]
    assert broken.tables["rows"]["typical_with_fix"][1] == moved["max_scaled"].median()
    assert broken.metrics["failed_with_fix"] == fixed.metrics["failed_trials"]


@pytest.mark.parametrize("weights", ["constant", "random"])
def test_each_row_says_which_side_is_more_accurate(weights):
    tables = run("h100", trials=30, weights=weights).tables
    plain, in_tf32 = tables["rows"]["remark"]
    lost = np.log10(tables["trials"]["device_error"] / tables["trials"]["cpu_error"])
    used = tables["trials"]["tf32"]
    assert plain.startswith("Neither") == (abs(lost[~used].median()) < 0.5)
    assert f"CPU is more accurate, by {lost[used].median():.0f} digits" in in_tf32


def test_turning_tf32_off_is_only_half_of_the_fix():
    # How many fail depends on the order in which this CPU adds, so check why each one does.
    result = run("h100", conv_tf32=False)
    failed = result.tables["trials"].query("failed")
    assert result.metrics["failed_trials"] == len(failed) > 0
    assert not failed["tf32"].any()
    # Float32 keeps 24 bits, and a sum of n terms loses at most log2(n) of them.
    assert (failed["max_abs"] >= 1e-3).all()
    assert (failed["max_abs"] < failed["terms"] * failed["largest"] * 2.0**-23).all()
    assert run("h100", **SCENARIO.fix.values).metrics["failed_absolute"] == len(failed)


def test_a_long_run_streams_results():
    steps = SCENARIO.experiment(SCENARIO.params("as-reported"), open_device("h100"))
    first = next(step for step in steps if step.partial)
    assert first.partial.metrics["trials"] == round(first.fraction * 6000) < 6000


@pytest.mark.parametrize(
    ("device", "values", "words"),
    [
        ("cpu", {}, "Both sides ran on the CPU"),
        ("h100", {"atol": 100}, "0 of 20 trials failed"),
        ("h100", {"conv_tf32": False}, "just added in another order"),
        ("t4", {"atol": 1e-9}, "just added in another order"),
    ],
)
def test_finding_follows_the_run(device, values, words):
    assert words in run(device, trials=20, **values).finding


def test_the_finding_quotes_the_worst_gap_that_failed():
    result = run("h100", weights="random", tolerance="scaled", trials=40)
    worst = result.tables["trials"].query("failed")["max_abs"].max()
    assert 2 * worst < result.metrics["max_abs"]
    assert f"with gaps up to {number(worst)}." in result.finding


@pytest.mark.parametrize(
    ("device", "values", "words"),
    [
        ("h100", {}, "exceeded it, all in TF32."),
        ("h100", {"conv_tf32": False}, "0 trials exceeded it."),
        ("h100", {"conv_tf32": False}, "Here it is turned off"),
        ("t4", {}, "This GPU has none"),
        ("h100", {"atol": 1e-5}, "From 128 up"),
    ],
)
def test_explanation_follows_the_run(device, values, words):
    assert words in " ".join(run(device, trials=20, **values).explanation)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"min_stride": 6}, "min_stride"),
        ({"min_size": 3}, "max_kernel 5 with max_dilation 4"),
        ({"max_channels": 128, "max_size": 64, "max_kernel": 7, "max_dilation": 1}, "max_channels"),
    ],
)
def test_bad_ranges_are_named(values, named):
    with pytest.raises(InputError, match=named):
        SCENARIO.params(**values)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "shares"), [("few-channels", (0.002, 0.03)), ("many-channels", (0.3, 0.6))]
)
def test_trials_fail_on_a_real_gpu_without_tf32(preset, shares):
    result = run("cuda", preset, trials=1000, conv_tf32=False)
    print(f"\n{preset}, TF32 off, {torch.cuda.get_device_name()}: {dict(result.metrics)}")
    assert shares[0] <= result.metrics["failed_trials"] / 1000 <= shares[1]
    assert result.metrics["failed_scaled"] == 0
