"""The entry points share one judge: they may differ in how sure they are, but never contradict."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import ulpscope
from tests.analysis.models import Apply, layer

FAULTS = ("not-rounding", "non-finite")


def spoiled(y, index, value):
    y = y.clone()
    y[index] = value
    return y


# Each takes a result, noise of its shape, and a size.
CHANGES = {
    "noise": lambda y, e, size: y + size * e,
    "relative noise": lambda y, e, size: y * (1 + size * e),
    "scale": lambda y, e, size: y * (1 + size),
    "offset": lambda y, e, size: y + size,
    "curve": lambda y, e, size: y + size * y.sin(),
    "one element": lambda y, e, size: spoiled(y, (0, 0), y[0, 0] + size),
    "one row": lambda y, e, size: spoiled(y, -1, y[-1] + size * e[-1]),
    "dead row": lambda y, e, size: spoiled(y, -1, 0),
    "nan": lambda y, e, size: spoiled(y, (0, 0), torch.nan),
    "reversed": lambda y, e, size: y.flip(0),
}
RESULTS = [
    torch.tanh,
    torch.relu,
    torch.exp,
    lambda x: x - 80,
    lambda x: x.softmax(-1),
    lambda x: x / 1e9,
]


@settings(max_examples=300)
@given(
    st.sampled_from(list(CHANGES)),
    st.sampled_from(RESULTS),
    st.sampled_from([(1, 1), (1, 5), (3, 40), (64, 33), (700, 3)]),
    st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]),
    st.integers(-30, 0),
)
def test_compare_and_diff_never_clear_what_the_other_faults(change, result, shape, dtype, power):
    x, noise = torch.from_numpy(np.random.default_rng(-power).standard_normal((2, *shape)))
    a, b = result(x).to(dtype), CHANGES[change](result(x), noise, 2.0**power).to(dtype)
    traces = (ulpscope.trace(lambda _, y=y: y.clone(), x.to(dtype)) for y in (a, b))
    found = ulpscope.compare(a, b), ulpscope.diff(*traces)

    is_cleared = any(each.certain and each.verdict not in FAULTS for each in found)
    assert not (is_cleared and any(each.verdict in FAULTS for each in found))


def diff(first, second, x, other_x=None):
    return ulpscope.diff(
        ulpscope.trace(first, x), ulpscope.trace(second, x if other_x is None else other_x)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("place", [(-1,), (slice(None), 7)])
def test_one_dead_line_among_thousands_is_a_fault(dtype, place):
    report = diff(
        torch.tanh, lambda x: spoiled(x.tanh(), place, 0), torch.randn(1500, 1100).to(dtype)
    )

    assert (report.verdict, report.certain, report.cause) == ("not-rounding", True, "zeroed")


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("2", "padding", (1, 1)), ("2", "stride", (2, 2)), ("3", "ceil_mode", True)],
)
@pytest.mark.parametrize("end", [nn.AdaptiveAvgPool2d(1), nn.Identity()])
def test_the_layer_whose_output_changed_shape_is_named(name, setting, value, end):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1), end
    )
    other = copy.deepcopy(model)
    setattr(other.get_submodule(name), setting, value)
    report = diff(model, other, torch.randn(2, 3, 17, 17))

    assert (report.culprit, report.cause, report.certain) == (name, "shape", True)


@pytest.mark.parametrize("padding", [(0, 400), (400, 0), (0, 37)])
@pytest.mark.parametrize(
    ("norm", "culprit"), [(nn.InstanceNorm1d(8), "2"), (nn.BatchNorm1d(8), None)]
)
def test_padding_is_followed_along_a_convs_axis(padding, norm, culprit):
    model = nn.Sequential(
        nn.Conv1d(1, 8, 10, 5), nn.Conv1d(8, 8, 4, 2), norm, nn.Conv1d(8, 8, 3)
    ).eval()
    sound = torch.randn(1, 1, 800)
    report = diff(model, model, sound, functional.pad(sound, padding))

    assert report.culprit == culprit
    assert len(report.layers) == 4


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_module_is_not_held_to_float32s_limits():
    class Int8Linear(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.step, self.bias = linear.weight.abs().max().item() / 127, linear.bias
            self.register_buffer("weight", (linear.weight / self.step).round().to(torch.int8))

        def forward(self, x):
            return functional.linear(x, self.weight * self.step, self.bias)

    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
    quantised = nn.Sequential(Int8Linear(model[0]), nn.GELU(), Int8Linear(model[2]))
    report = diff(model, quantised, torch.randn(32, 64))

    assert (report.verdict, report.cause, report.culprit) == (
        "reduced-precision",
        "quantised",
        None,
    )
    assert report.summary.startswith("Probably rounding")


@pytest.mark.parametrize(
    ("second", "verdict", "cause"),
    [
        (lambda x: {"y": x.tanh(), "loss": 1.0, "boxes": -x}, "not-rounding", "missing"),
        (lambda x: {"y": x.tanh(), "loss": float("nan")}, "non-finite", "nan"),
    ],
)
def test_every_output_of_a_trace_counts(second, verdict, cause):
    report = diff(lambda x: {"y": x.tanh(), "loss": 1.0}, second, torch.randn(4, 9))

    assert (report.verdict, report.cause) == (verdict, cause)


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


@pytest.mark.parametrize(
    "function",
    [
        variance,
        lambda x: x.cumsum(-1).diff()[:, 1:] - x[:, 2:],
        lambda x: (x - 1000) / variance(x)[:, None],
    ],
)
def test_rounding_that_one_layer_amplifies_is_no_sure_fault(function):
    x = torch.randn(32, 2048) + 1000
    across = ulpscope.diff(ulpscope.trace(function, x), ulpscope.trace(function, x.double()))
    report = ulpscope.diagnose(function, x, device="h100")

    assert not (across.certain and across.verdict in FAULTS)
    assert report.verdict not in FAULTS
    assert "amplifies its own rounding in sub" in report.summary
    assert all(trial.verdict not in FAULTS for trial in report.trials)


@pytest.mark.parametrize("function", [torch.cos, torch.sin])
def test_a_layer_that_half_precision_fails_on_both_devices_gets_float32(function):
    rates = torch.linspace(0.37, 1.3, 16)
    angles = Apply(lambda _, at: function(at[:, None] * rates.to(at)))
    model = nn.Sequential(nn.Identity(), angles, nn.Linear(16, 16)).bfloat16()
    places = torch.arange(0, 1024, 4).bfloat16()
    report = ulpscope.diagnose(model, places, device="h100")

    assert (report.verdict, report.cause) == ("reduced-precision", "half-precision")
    exec(report.fix, {"model": model, "torch": torch})
    exact = function(places.double()[:, None] * rates.double())
    torch.testing.assert_close(model[1](places).double(), exact, atol=0.01, rtol=0)


def test_nan_on_the_fused_path_alone_fails_a_check():
    model = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval()
    x, padding = torch.randn(3, 5, 16), torch.arange(5) >= torch.tensor([[5], [0], [2]])
    with torch.no_grad():
        has_nan = bool(model(x, src_key_padding_mask=padding).isnan().any())
    report = ulpscope.diagnose(model, x, src_key_padding_mask=padding, device="cpu")

    assert {check.name: check.passed for check in report.checks}["fast-path"] != has_nan
    assert (report.verdict == "non-finite") == has_nan


def test_a_fix_that_closes_the_gap_is_never_called_a_fault():
    model = nn.Sequential(
        nn.Conv1d(64, 64, 3), *(layer(lambda x: torch.sin(25 * x)) for _ in range(3))
    )
    report = ulpscope.diagnose(model, torch.randn(4, 64, 64), device="h100")

    assert any(trial.closes for trial in report.trials)
    assert "not-rounding" not in str(report)


def test_where_rounding_can_move_a_whole_result_no_entry_point_is_sure():
    def chaos(x):
        return (x.exp() * 1.1e9).sin()

    x = torch.randn(12, 20)
    floor = ulpscope.noise(chaos, x)
    for other in (floor.output, chaos(x.double())):
        assert not ulpscope.compare(floor.output, other, noise=floor).certain

    report = ulpscope.diagnose(chaos, x, device="h100")
    assert (report.cause, report.certain) == ("amplified", False)
