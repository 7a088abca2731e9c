"""The followed number is the page's own output, and its bill adds up."""

import html
import random
import re
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.lab.following import can_follow, follow_event, follow_runs
from ulpscope.lab.runs import Run, run_on
from ulpscope.registry import load_scenario
from ulpscope.scenarios.batch_size.experiment import follow as follow_first_sample
from ulpscope.scenarios.tf32.experiment import follow as follow_format
from ulpscope.steps import finish
from ulpscope.traces.flags import ALL_TF32, NO_TF32
from ulpscope.ui.follow.bill import CUT_BITS, ROUNDED_INPUTS, bill, gap_parts
from ulpscope.ui.follow.digits import Notation, bits
from ulpscope.ui.follow.panels import panels
from ulpscope.ui.follow.stepper import order_in_words, stepper, steps_of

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
    for name in AWAY
    for preset, values in (
        *((each.name, {}) for each in load_scenario(name).presets),
        *((None, values) for values in AWAY[name]),
    )
]


def followed_on(device, name, preset=None, index=None, **values):
    params, opened = load_scenario(name).params(preset, **values), open_device(device)
    if follow := {"batch-size": follow_first_sample, "tf32": follow_format}.get(name):
        return finish(follow(params, opened, None, index))
    return finish(follow_runs(opened, runs_of(name, params), index))


def runs_of(name, params):
    """Those that the page follows at first."""
    runs = load_scenario(name).runs(params)
    if name == "fuzzed-conv":
        return [next(runs)]
    return [runs[params.allow_tf32]] if name == "tf32" else runs


def as_bits(value):
    return np.float32(value).tobytes()


def assert_is_the_runs(followed, runs, device):
    """Its figures are checked against plain runs, in float32 and in float64."""
    job = runs[0]
    sides = [(open_device("cpu") if len(runs) == 1 else device, runs[0]), (device, runs[-1])]
    exact = job.function(*(each.double() for each in job.inputs)).ravel()[followed.index].item()
    size = max(max(stage.size, abs(stage.exact)) for stage in followed.stages) + abs(exact)
    assert followed.exact == pytest.approx(exact, abs=1e-12 * size)
    for side, ((device, job), answer) in enumerate(zip(sides, followed.answers, strict=True)):
        output = run_on(device, job).value.ravel()
        last = steps_of(followed)[-1].moments[side]
        assert as_bits(last.total) == as_bits(answer.value) == as_bits(output[followed.index])
        sums = [stage.sides[side] for stage in followed.stages]
        assert all(
            as_bits(each.steps.end.total) == as_bits(each.result) for each in sums if each.steps
        )
        in_the_sums = answer.from_cutting + answer.from_adding
        parts = answer.from_shortening + in_the_sums + answer.from_last_function
        assert parts == pytest.approx(answer.value - exact, abs=1e-12 * size)
        # Float32 additions can do no more than this, so TF32's part is not hiding among them.
        terms = sum(stage.pauses[-1] for stage in followed.stages)
        if all(each.steps for each in sums):
            assert abs(in_the_sums) <= (4 + terms / 8) * 2.0**-22 * size
        if not any(each.shortening for each in sums):
            assert answer.from_shortening == answer.from_cutting == 0
    first, second = followed.answers
    gap = sum(gap_parts(followed).values())
    assert gap == pytest.approx(second.value - first.value, abs=1e-12 * size)
    lines, total, _ = read_bill(followed)
    assert sum(lines.values()) == pytest.approx(total, rel=1e-9, abs=1e-15 * size)


def read_bill(followed):
    """Its lines, its total and its sentences, as a reader gets them."""
    table, _, words = bill(followed).replace("\N{MINUS SIGN}", "-").partition("</table>")
    *lines, (_, total) = re.findall(r'<th>([^<]*).*?"figure">(.*?)<', table)
    sentences = re.split(r"(?<=\.) ", html.unescape(re.sub("</?p>", "", words)))
    return {cause: float(figure) for cause, figure in lines}, float(total), sentences


@pytest.mark.parametrize("device", ["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "preset", "values"), CASES)
def test_the_last_step_is_the_output_and_the_bill_adds_up(device, name, preset, values):
    scenario, opened = load_scenario(name), open_device(device)
    shown = scenario.params(preset, **values)
    for params in dict.fromkeys((shown, replace(shown, **scenario.fix.values))):
        for index in (None, 0):
            followed = followed_on(device, name, index=index, **asdict(params))
            assert_is_the_runs(followed, runs_of(name, params), opened)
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


@pytest.mark.parametrize(
    ("name", "values", "layers", "last"),
    [
        ("batch-size", {}, ["1×1 conv", "Depthwise conv", "Sum"], ""),
        ("batch-size", {"bias": 2, "size": 1}, ["1×1 conv", "Depthwise conv", "Sum"], "bias"),
        ("linear-vs-conv", {}, ["Layer 1", "Layer 2"], "sigmoid"),
        ("tf32", {}, ["Matmul"], ""),
    ],
)
def test_the_layers_are_read_from_the_trace(name, values, layers, last):
    followed = followed_on("h100", name, **values)
    assert [stage.name for stage in followed.stages] == layers
    assert followed.last_function == last


def drawn(*shapes):
    rng = np.random.default_rng(7)
    return tuple(torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes)


@pytest.mark.parametrize(
    ("between", "layers"),
    [
        (lambda x: functional.leaky_relu(x * 3, 0.2), 2),
        (lambda x: x.relu_().view(-1).view(8, 8), 2),
        (lambda x: x.softmax(1), 1),
        (lambda x: x.T.contiguous(), 1),
        (lambda x: x + x.flip(0), 1),
    ],
)
def test_a_path_goes_back_only_while_each_sum_feeds_the_next(between, layers):
    run = Run("Any", lambda x, a, b: (between(x @ a) @ b).tanh(), drawn(*[(8, 8)] * 3))
    followed = finish(follow_runs(open_device("h100"), [run], 5))
    assert len(followed.stages) == layers
    if layers == 2:
        assert_is_the_runs(followed, [run], open_device("h100"))


@pytest.mark.parametrize("function", [lambda x: (x @ x).softmax(0), torch.exp, lambda x: (x @ x).T])
def test_an_output_that_is_no_sum_is_refused(function):
    with pytest.raises(InputError, match="can't be followed"):
        finish(follow_runs(open_device("h100"), [Run("Any", function, drawn((6, 6)))]))


def test_a_copy_is_no_function_and_tiny_values_hide_no_reordering():
    x, weight = drawn((6, 6), (6, 6))
    run = Run("Any", lambda x, w: ((x @ w).T.contiguous() @ w).clone(), (x * 1e-12, weight))
    followed = finish(follow_runs(open_device("h100"), [run]))
    assert (len(followed.stages), followed.last_function) == (1, "")


def test_two_runs_of_other_sums_are_refused():
    x, one, other = drawn(*[(6, 6)] * 3)
    runs = [Run("One", torch.mm, (x, one)), Run("Other", torch.mm, (x, other))]
    with pytest.raises(InputError, match="together"):
        finish(follow_runs(open_device("h100"), runs))


def channels_last(x, weight):
    return functional.conv2d(x.to(memory_format=torch.channels_last), weight, padding=1)


LAYERS = {
    "linear": (functional.linear, (3, 5, 96), (40, 96), (40,)),
    "addmm": (torch.addmm, (7, 24), (7, 300), (300, 24)),
    "strided rows": (lambda x, w: functional.linear(x[:, 0], w), (4, 3, 128), (16, 128)),
    "bmm": (torch.bmm, (3, 9, 64), (3, 64, 11)),
    "baddbmm": (torch.baddbmm, (3, 1, 11), (3, 9, 64), (3, 64, 11)),
    "mv": (torch.mv, (20, 50), (50,)),
    "grouped": (lambda *x: functional.conv2d(*x, 2, 1, 1, 4), (2, 32, 9, 9), (16, 8, 3, 3), (16,)),
    "depthwise": (lambda *x: functional.conv2d(*x, groups=6), (2, 6, 7, 7), (6, 1, 3, 3), (6,)),
    "channels last": (channels_last, (2, 64, 8, 8), (32, 64, 3, 3)),
    "conv1d": (lambda *x: functional.conv1d(*x, padding=2), (2, 16, 20), (8, 16, 5)),
    "conv3d": (functional.conv3d, (1, 4, 5, 5, 5), (3, 4, 2, 2, 2)),
    "transposed": (
        lambda *x: functional.conv_transpose2d(*x, stride=2),
        (1, 8, 4, 4),
        (8, 5, 3, 3),
    ),
}


def only_event(device, function, *inputs, flags=ALL_TF32):
    ran = device.run(function, *inputs, flags=flags, tensors=True)
    (event,) = ran.trace.calls
    return event, ran.value.ravel()


@pytest.mark.parametrize("device", ["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", [ALL_TF32, NO_TF32])
@pytest.mark.parametrize("layer", LAYERS)
def test_an_events_last_step_is_the_layers_output(layer, flags, device):
    (function, *shapes), opened = LAYERS[layer], open_device(device)
    inputs = drawn(*shapes)
    event, output = only_event(opened, function, *inputs, flags=flags)
    exact = function(*(each.double() for each in inputs)).ravel()
    for index in (None, len(output) - 1):
        followed = finish(follow_event(opened, event, index, "block.0"))
        (stage,) = followed.stages
        assert stage.name == "block.0"
        assert stage.sides[1].steps or device == "cuda"
        assert followed.exact == pytest.approx(exact[followed.index].item(), abs=1e-12)
        assert as_bits(steps_of(followed)[-1].moments[1].total) == as_bits(output[followed.index])
        assert panels(followed)


def test_an_input_of_more_values_than_float32_can_count_is_followed(monkeypatch):
    x, weight = torch.zeros(2**22 + 3, 4), torch.tensor([[1.0, 10, 100, 1000]])
    x[-1] = torch.tensor([1.0, 2, 3, 4])
    device = open_device("h100")
    event, _ = only_event(device, functional.linear, x, weight, flags=NO_TF32)
    monkeypatch.setattr(type(open_device("cpu")), "find_plans", lambda *_: None)  # it is slow
    followed = finish(follow_event(device, event, len(x) - 1))
    assert followed.exact == followed.stages[0].sides[1].steps.end.total == 4321


def test_only_finite_float32_outputs_are_followed():
    device, (x, weight) = open_device("h100"), drawn((2, 8), (3, 8))
    half, _ = only_event(device, functional.linear, x.half(), weight.half())
    assert not can_follow(half)
    with pytest.raises(InputError, match="float32"):
        finish(follow_event(device, half))
    x[0, 0] = torch.inf
    assert (
        finish(follow_event(device, only_event(device, functional.linear, x, weight)[0], 0)).index
        > 2
    )
    x[1, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        finish(follow_event(device, only_event(device, functional.linear, x, weight)[0]))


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
    assert "not in the gap" in panels(followed)


def test_a_long_sum_takes_few_steps():
    assert len(steps_of(followed_on("h100", "tf32", m=2, n=2, k=16384))) <= 33


def test_an_output_that_is_not_there_gives_way_to_the_widest_gap():
    assert followed_on("h100", "tf32", index=16384).is_worst


def test_the_bits_that_a_tensor_core_cuts_are_billed_to_tf32():
    values = {"operation": "conv", "distribution": "positive"}
    on = gap_parts(followed_on("h100", "tf32", index=63, **values))
    off = gap_parts(followed_on("h100", "tf32", index=63, allow_tf32=False, **values))
    # Cutting takes a sum of positive terms down, by far more than float32's rounding moves it.
    assert on[CUT_BITS] < -1e-4
    assert abs(on["Order of adding"]) < abs(on[CUT_BITS]) / 5
    assert off.keys().isdisjoint({CUT_BITS, ROUNDED_INPUTS})


def claims_of_a_bill(followed, lines):
    """Each sentence that a bill may have, whether it must be there, and what else it commits to."""
    first, second = followed.answers
    causes = {cause: size for cause, size in lines.items() if size}
    largest = max(causes.values(), key=abs, default=0)
    against = {cause for cause, size in causes.items() if size / largest <= -0.1}
    plans = [[each.plan for each in stage.sides] for stage in followed.stages]
    uses = [[bool(each.shortening) for each in stage.sides] for stage in followed.stages]
    in_both = any(map(all, uses)) and all(one == other for one, other in uses)
    rounds_alike = in_both and first.from_shortening == second.from_shortening != 0
    return {
        "two sides agree": (first.value == second.value, lambda: True),
        "all comes from “(.*)”": (len(causes) == 1, lambda cause: cause in causes),
        "largest part is “(.*)”": (len(causes) > 1, lambda cause: causes[cause] == largest),
        "(.*) pulls? the other way, so the parts (partly )?": (
            bool(against),
            lambda names, partly: (
                set(re.findall("“(.*?)”", names)) == against
                and bool(partly) == (first.value != second.value)
            ),
        ),
        "round the inputs alike": (rounds_alike, lambda: lines[ROUNDED_INPUTS] == 0),
        "round differently": (
            in_both and first.from_shortening != second.from_shortening,
            lambda: True,
        ),
        "cut off different bits": (
            rounds_alike and first.from_cutting != second.from_cutting,
            lambda: any(one != other for one, other in plans),
        ),
    }


SETTINGS = {
    "batch-size": {
        **{"layer": ("block", "conv", "linear"), "batch": (1, 4, 8), "size": (5, 16)},
        **{"in_channels": (12, 64), "out_channels": (2, 32), "bias": (0, 3)},
        **{"conv_tf32": (True, True, False), "matmul_tf32": (True, False)},
    },
    "fuzzed-conv": {"first_trial": range(1000), "weights": ("constant", "random")},
    "linear-vs-conv": {"batch": (1, 64), "conv_tf32": (True, False), "matmul_tf32": (True, False)},
    "tf32": {
        **{"operation": ("matmul", "conv"), "m": (2, 16), "n": (16,), "size": (5,)},
        **{"distribution": ("normal", "positive", "positive", "wide", "tiny", "integers")},
        **{"allow_tf32": (True, True, False)},
    },
}


def random_outputs():
    yield followed_on("h100", "batch-size", "my-conv")
    yield followed_on("h100", "linear-vs-conv", "both-on")
    chance = random.Random(0)
    for seed in range(15):
        for name, choices in SETTINGS.items():
            values = {key: chance.choice(each) for key, each in choices.items()} | {"seed": seed}
            device = chance.choice(("h100", "h100", "a100"))
            index = chance.randrange(chance.choice((4, 32, 512)))
            yield followed_on(device, name, index=index, **values)


def test_every_sentence_of_a_bill_holds_to_its_figures():
    seen = set()
    for followed in random_outputs():
        lines, total, sentences = read_bill(followed)
        print(lines, sentences)  # the last is the one that failed
        first, second = followed.answers
        assert total == pytest.approx(second.value - first.value, abs=0.2 * min_size(lines))
        claims = claims_of_a_bill(followed, lines)
        for phrase, (is_due, holds) in claims.items():
            found = next(filter(None, (re.search(phrase, each) for each in sentences)), None)
            assert bool(found) == is_due, phrase
            assert not found or holds(*found.groups()), phrase
            seen |= {phrase} if found else set()
        assert all(any(re.search(phrase, each) for phrase in claims) for each in sentences)
        # Where the order is blamed, the reader can see how the two orders differ.
        orders = [order_in_words(stage) for stage in followed.stages]
        if "Order of adding" in lines:
            assert any(
                one.removesuffix(" (a guess)") != other.removesuffix(" (a guess)")
                or "not known" in one
                for one, other in orders
            )
    assert seen == claims.keys()


def min_size(lines):
    """The bill writes two digits of its smallest line."""
    return min((abs(size) for size in lines.values() if size), default=0)


def test_totals_of_different_products_are_not_set_side_by_side_in_silence():
    followed = followed_on("h100", "batch-size")
    readings = re.findall(r'class="reading".*?</span></div>', stepper(followed))
    # At the 11th product one side has added 11, and the tensor core only its first group of 8.
    assert "different products so far" in readings[10]
    assert re.findall(r"with (\d+) added", readings[10]) == ["11", "8"]
    assert "different" not in readings[11]


@pytest.mark.parametrize(
    ("value", "exact", "written"),
    [
        (1.2345, 1.2345, "1.23450000"),
        (1.2356, 1.2345, "1.23<mark>560000</mark>"),
        (10.5, 1.5, "<mark>10.5000000</mark>"),
        (0.27972, 0.28004, "0.279<mark>720000</mark>"),
        (9.99998, 10.00001, "9.9999<mark>800</mark>"),
        (12345.0, 12387.5, "123<mark>45.0000</mark>"),
        (2.5e-10, 2.4e-10, "2.<mark>50000000</mark>e-10"),
        (-0.5, 0.75, "\N{MINUS SIGN}<mark>0.500000000</mark>"),
    ],
)
def test_wrong_digits_are_marked(value, exact, written):
    assert Notation.suiting(value, exact).marked(value, exact) == written


def test_the_bits_that_tf32_lacks_are_the_last_13():
    value = torch.tensor(1 + 2.0**-10 + 2.0**-23).item()
    assert bits(value, is_shortened=True) == ("0", "01111111", "0000000001<s>0000000000001</s>")
