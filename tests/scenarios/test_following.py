"""The followed number is the page's own output, and its bill adds up."""

import re
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from ulpscope import InputError
from ulpscope.devices.catalog import open_device
from ulpscope.lab.following import follow
from ulpscope.registry import load_scenario
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.fuzzed_conv import trials
from ulpscope.scenarios.linear_vs_conv import blocks
from ulpscope.scenarios.tf32 import operation
from ulpscope.steps import finish
from ulpscope.ui.follow.digits import Notation, bits
from ulpscope.ui.follow.panels import gap_parts, panels
from ulpscope.ui.follow.stepper import steps_of

MODULES = {"batch-size": block, "fuzzed-conv": trials, "linear-vs-conv": blocks, "tf32": operation}
AWAY = {
    "batch-size": [
        {"batch": 1, "size": 32},
        {"batch": 7, "size": 9, "stride": 2, "bias": 0.3, "depth": 5, "seed": 3},
        {"batch": 2, "size": 1, "depth": 1},
        {"batch": 2, "size": 2, "kernel": 1, "padding": 3},
        {"layer": "conv", "in_channels": 12, "out_channels": 8, "groups": 4, "dilation": 2},
        {"layer": "linear", "in_channels": 300, "rows": 5, "matmul_tf32": True},
    ],
    "fuzzed-conv": [
        {"first_trial": 17},
        {"first_trial": 123_456, "weights": "random", "out_channels": 3},
    ],
    "linear-vs-conv": [
        {"batch": 1},
        {"batch": 128, "matmul_tf32": True},
        {"batch": 5, "channels": 100, "hidden": 7, "seed": 2},
    ],
    "tf32": [
        {"m": 1, "k": 1, "n": 1},
        {"m": 3, "k": 16384, "n": 5, "distribution": "positive"},
        {"k": 100, "distribution": "tiny"},
        {"operation": "conv", "channels": 20, "size": 7, "distribution": "wide"},
    ],
}
CASES = [
    pytest.param(name, preset, values, id=f"{name}-{preset or values}")
    for name in MODULES
    for preset, values in (
        *((each.name, {}) for each in load_scenario(name).presets),
        *((None, values) for values in AWAY[name]),
    )
]


def followed_on(device, name, preset=None, index=None, **values):
    params = load_scenario(name).params(preset, **values)
    return finish(follow(MODULES[name].followed_pair(params, open_device(device)), index))


def as_bits(value):
    return np.float32(value).tobytes()


def assert_is_the_runs(followed, pair):
    """Its figures are checked against plain runs, in float32 and in float64."""
    job = pair.sides[0].workload
    exact = job.function(*(each.double() for each in job.inputs)).ravel()[followed.index].item()
    size = max(max(stage.size, abs(stage.exact)) for stage in followed.stages) + abs(exact)
    assert followed.exact == pytest.approx(exact, abs=1e-12 * size)
    for side, ((device, job), answer) in enumerate(zip(pair.sides, followed.answers, strict=True)):
        output = device.run(job.function, *job.inputs, flags=job.flags).value.ravel()
        last = steps_of(followed)[-1].moments[side]
        assert as_bits(last.total) == as_bits(answer.value) == as_bits(output[followed.index])
        sums = [stage.sides[side] for stage in followed.stages]
        assert all(
            as_bits(each.steps.end.total) == as_bits(each.result) for each in sums if each.steps
        )
        parts = answer.from_shortening + answer.from_adding + answer.from_last_function
        assert parts == pytest.approx(answer.value - exact, abs=1e-12 * size)
        # Float32 additions can do no more than this, so TF32's part is not hiding among them.
        terms = sum(stage.pauses[-1] for stage in followed.stages)
        if all(each.steps for each in sums):
            assert abs(answer.from_adding) <= (4 + terms / 8) * 2.0**-22 * size
        if not any(each.shortening for each in sums):
            assert answer.from_shortening == 0
    first, second = followed.answers
    gap = sum(gap_parts(followed).values())
    assert gap == pytest.approx(second.value - first.value, abs=1e-12 * size)
    bill = panels(followed).partition('class="bill"')[2].replace("\N{MINUS SIGN}", "-")
    *written, total = map(float, re.findall(r'"figure">(.*?)<', bill))
    assert sum(written) == pytest.approx(total, rel=1e-9, abs=1e-15 * size)


@pytest.mark.parametrize("device", ["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "preset", "values"), CASES)
def test_the_last_step_is_the_output_and_the_bill_adds_up(device, name, preset, values):
    scenario, opened = load_scenario(name), open_device(device)
    shown = scenario.params(preset, **values)
    for params in dict.fromkeys((shown, replace(shown, **scenario.fix.values))):
        pair = MODULES[name].followed_pair(params, opened)
        for index in (None, 0):
            followed = finish(follow(pair, index))
            assert_is_the_runs(followed, pair)
        known = [bool(stage.sides[1].steps) for stage in followed.stages]
        print(f"\n{name} {preset or values} on {device}: order known in {known}")
        source = followed_on("h100", name, **asdict(params)).answers[1].provenance.source
        if source == "emulated" and "H100" in opened.name:
            assert all(known)


@pytest.mark.parametrize(
    ("name", "metric"), [("batch-size", "first_sample_max_abs"), ("linear-vs-conv", "max_abs")]
)
def test_it_starts_on_the_gap_that_the_page_reports_and_blames_tf32(name, metric):
    scenario, followed = load_scenario(name), followed_on("h100", name)
    result = finish(scenario.experiment(scenario.params(), open_device("h100")))
    first, second = followed.answers
    assert abs(second.value - first.value) == result.metrics[metric]
    shortening, *others = gap_parts(followed).values()
    assert abs(shortening) > 100 * sum(map(abs, others))


def test_the_fix_keeps_the_path_and_takes_tf32_off_the_bill():
    before = followed_on("h100", "batch-size")
    after = followed_on("h100", "batch-size", index=before.index, conv_tf32=False)
    assert [stage.exact for stage in after.stages] == [stage.exact for stage in before.stages]
    assert after.stages[0].sides[1].sample == before.stages[0].sides[1].sample
    assert ["<s>" in panels(each) for each in (before, after)] == [True, False]
    assert after.answers[1].from_shortening == 0


def test_an_order_that_is_not_known_or_is_guessed_says_so(monkeypatch):
    assert "(a guess)" in panels(followed_on("a100", "tf32"))
    monkeypatch.setattr(type(open_device("cpu")), "find_plans", lambda *_: None)
    followed = followed_on("h100", "tf32")
    assert [bool(each.steps) for each in followed.stages[0].sides] == [False, True]
    assert "order not known" in panels(followed)


def test_an_error_that_both_sides_share_is_not_in_the_gap():
    followed = followed_on("h100", "batch-size", "many-channels")
    assert followed.answers[0].from_shortening == followed.answers[1].from_shortening != 0
    assert "TF32 moved both alike" in panels(followed)


def test_a_long_sum_takes_few_steps():
    assert len(steps_of(followed_on("h100", "tf32", m=2, n=2, k=16384))) <= 33


def test_an_output_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="from 0 to 16383"):
        followed_on("h100", "tf32", index=16384)


@pytest.mark.parametrize(
    ("value", "exact", "written"),
    [
        (1.2345, 1.2345, "1.23450000"),
        (1.2356, 1.2345, "1.23<mark>560000</mark>"),
        (10.5, 1.5, "<mark>10.5000000</mark>"),
        (12345.0, 12387.5, "123<mark>45.0000</mark>"),
        (2.5e-10, 2.4e-10, "2.<mark>50000000</mark>e-10"),
        (-0.5, 0.75, "<mark>\N{MINUS SIGN}0.500000000</mark>"),
    ],
)
def test_wrong_digits_are_marked(value, exact, written):
    assert Notation.suiting(value, exact).marked(value, exact) == written


def test_the_bits_that_tf32_lacks_are_the_last_13():
    value = torch.tensor(1 + 2.0**-10 + 2.0**-23).item()
    assert bits(value, is_shortened=True) == "<i>0 01111111</i> 0000000001<s>0000000000001</s>"
