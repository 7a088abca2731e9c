import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import ulpscope
from tests.analysis.models import Apply
from ulpscope import InputError
from ulpscope.fixes import TF32_OFF
from ulpscope.traces.capture import EMULATION
from ulpscope.traces.flags import ALL_TF32, NO_TF32, applied, current_flags


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def diagnose(model, *inputs, **options):
    return ulpscope.diagnose(model, *inputs, device="h100", **options)


def images():
    return torch.randn(2, 64, 8, 8)


def conv():
    return nn.Conv2d(64, 64, 3, padding=1)


def wrong_on_the_device(spoil):
    """An emulated GPU's tensors are on the CPU, but it says that it is emulating."""
    return Apply(lambda _, x: spoil(x) if EMULATION.get() else x)


def test_tf32_is_traced_to_the_conv_that_adds_it_and_not_to_those_that_inherit_it():
    model = nn.Sequential(
        nn.Tanh(), conv(), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4096, 9)
    )
    report = diagnose(model, images())

    assert (report.verdict, report.first_layer, report.fix) == ("reduced-precision", "1", TF32_OFF)
    _, convolution, relu, _, linear = report.layers
    assert convolution.inherited < 1e-6 < 1e-4 < convolution.added < 1e-3
    assert convolution.cpu_added < 1e-6
    assert relu.added == 0
    assert linear.added < 1e-5 < 1e-4 < linear.inherited
    assert report.culprit is None
    assert report.seconds is None
    assert report.source in ("emulated", "estimated")


def test_without_tf32_there_is_nothing_to_fix():
    with applied(NO_TF32):
        report = diagnose(nn.Sequential(conv(), nn.ReLU()), images())

    assert (report.verdict, report.first_layer, report.fix) == ("fp32-rounding", None, None)


def test_the_cpu_agrees_with_itself():
    report = ulpscope.diagnose(nn.Linear(8, 8), torch.randn(4, 8), device="cpu")

    assert (report.verdict, report.first_layer, report.fix) == ("identical", None, None)


def test_an_lstm_uses_tf32_and_its_batch_is_the_second_dimension():
    report = diagnose(nn.LSTM(64, 64), torch.randn(5, 4, 64))

    assert (report.verdict, report.first_layer, report.fix) == ("reduced-precision", "", TF32_OFF)
    assert "batch_first" in report.summary


def test_one_trial_closes_the_gap_of_convs_and_matmuls_together():
    model, x = nn.Sequential(conv(), nn.Flatten(2), nn.Linear(64, 64)), images()
    with applied(ALL_TF32):
        report = diagnose(model, x)

    assert report.fix == TF32_OFF
    assert [trial.closes for trial in report.trials] == [True]


def test_no_setting_is_tried_where_there_is_no_gap_to_close():
    assert diagnose(nn.Linear(64, 64), torch.randn(8, 64)).trials == ()


def test_a_planted_bug_is_placed_behind_a_tf32_layer():
    bug = wrong_on_the_device(lambda x: x.index_fill(3, torch.tensor([7]), 0))
    report = diagnose(nn.Sequential(conv(), bug, conv()), images())

    assert (report.verdict, report.culprit, report.fix) == ("not-rounding", "1", None)
    assert report.first_layer == "0"


def test_a_bug_as_small_as_tf32_is_exposed_by_turning_tf32_off():
    def forward(m, x):
        y = functional.conv2d(x, m.conv.weight, padding=1)
        return y + 1e-4 * torch.sin(1e3 * y) if EMULATION.get() else y

    report = diagnose(nn.Sequential(nn.Tanh(), Apply(forward, conv=conv())), images())

    assert (report.verdict, report.culprit) == ("not-rounding", "1")
    assert "stays with TF32 off" in report.summary


def test_a_parents_own_code_is_blamed_and_not_the_child_that_it_feeds():
    weight = torch.randn(64, 64, 1, 1)
    block = Apply(lambda m, x: m.after(functional.conv2d(x, weight.to(x))), after=nn.Tanh())
    report = diagnose(nn.Sequential(block), images())

    assert report.first_layer == "0"
    assert [layer.verdict for layer in report.layers] == ["reduced-precision", "fp32-rounding"]


def test_a_layout_bug_is_closed_by_the_code_that_the_report_gives():
    def misread(x):
        return x.as_strided(x.shape, x.contiguous().stride())

    model, x = nn.Sequential(wrong_on_the_device(misread)), torch.randn(8, 16).t()
    report = diagnose(model, x)
    assert (report.verdict, report.culprit) == ("not-rounding", "0")

    exec(report.fix, {"model": model, "torch": torch})
    assert diagnose(model, x).verdict == "identical"


def test_a_fault_that_needs_a_batch_is_closed_by_a_batch_of_one():
    model = wrong_on_the_device(lambda x: x[:1].expand_as(x))

    assert "x.split(1, dim=0)" in diagnose(model, torch.randn(4, 16)).fix


FOLLOWING_THE_DTYPE = {
    "a branch": lambda x: x * (1.1 if x.dtype == torch.float32 else 1.0),
    "a default epsilon": lambda x: functional.rms_norm(x / 1000, (16,)),
    "a clamp": lambda x: (x * 20).softmax(-1).clamp_min(torch.finfo(x.dtype).eps).log(),
    "a mask that swallows the scores": lambda x: (x - 1e9).softmax(-1),
    "an index from a float": lambda x: functional.interpolate(x[None], size=82)[0],
}


@pytest.mark.parametrize("code", FOLLOWING_THE_DTYPE)
def test_code_that_depends_on_the_dtype_is_named_but_is_no_fault_of_the_device(code):
    model = nn.Sequential(Apply(lambda _, x: FOLLOWING_THE_DTYPE[code](x)))
    report = diagnose(model, torch.randn(4, 16))

    assert report.verdict in ("identical", "fp32-rounding")
    assert (report.culprit, report.first_layer) == (None, None)
    assert "far from float64 in '0'" in report.summary


def test_a_fault_is_still_found_in_code_that_depends_on_the_dtype():
    def faulty(_, x):
        return functional.rms_norm(x / 1000, (16,)) * (1.01 if EMULATION.get() else 1)

    report = diagnose(nn.Sequential(Apply(faulty)), torch.randn(4, 16))

    assert (report.verdict, report.certain, report.culprit) == ("not-rounding", True, "0")


def test_a_kernel_with_no_float64_form_runs_in_float32():
    def experts(_, x):
        weights = torch.linspace(-1, 1, 2 * 16 * 8).view(2, 16, 8)
        return torch._grouped_mm(x, weights, torch.tensor([1, 4], dtype=torch.int32))

    report = ulpscope.diagnose(Apply(experts), torch.randn(4, 16), device="cpu")

    assert report.verdict == "identical"
    assert report.cpu_error < 1e-6


def test_rounding_that_a_model_amplifies_is_still_rounding():
    def chaos(_, x):
        return torch.sin(30 * x)

    model = nn.Sequential(nn.Linear(256, 64), *(Apply(chaos) for _ in range(5)))
    with applied(ALL_TF32):
        x = torch.randn(16, 256)
        with ulpscope.emulate("h100"):
            on_gpu = model(x)
        assert ulpscope.compare(model(x), on_gpu).verdict == "not-rounding"
        assert diagnose(model, x).verdict == "reduced-precision"
    report = diagnose(model, x)
    assert (report.verdict, report.first_layer) == ("fp32-rounding", None)


def test_dropout_left_on_is_placed_and_eval_comes_before_the_flags():
    report = diagnose(nn.Sequential(nn.Dropout(0.1), conv()), images())

    assert (report.verdict, report.first_layer, report.culprit) == ("not-rounding", "0", "0")
    assert report.fix == f"model.eval()\n{TF32_OFF}"
    assert not any(check.passed for check in report.checks)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: functional.dropout(x, 0.5),
        lambda x: x + float(np.random.rand()),
        lambda x: x + random.random(),
    ],
)
def test_randomness_that_eval_does_not_stop_is_found_and_its_state_restored(draw):
    model, x = nn.Sequential(nn.Tanh(), Apply(lambda _, x: draw(x))), torch.randn(4, 16)
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    report = diagnose(model, x)

    assert (report.verdict, report.culprit, report.fix) == ("not-rounding", "1", None)
    assert [check.passed for check in report.checks] == [True, False, False]
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state(), before[1])
    assert random.getstate() == before[2]


def test_the_model_its_inputs_and_the_flags_are_left_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), conv(), nn.BatchNorm2d(64)), images()
    state, original, flags = copy.deepcopy(model.state_dict()), x.clone(), current_flags()
    report = diagnose(model, x)

    assert not report.checks[0].passed
    assert report.checks[2].passed
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, original)
    assert current_flags() == flags
    assert all(each.training and not each._forward_hooks for each in model.modules())


def test_keyword_inputs_nested_outputs_and_reused_modules():
    @dataclass
    class Output:
        parts: dict

    def forward(m, *, x, scale, device):
        return Output({"twice": [m.conv(m.conv(x)) * scale["by"]], "tag": device, "none": None})

    model = Apply(forward, conv=conv())
    report = diagnose(model, x=images(), scale={"by": torch.tensor(2.0)}, kwargs={"device": "mine"})

    assert (report.verdict, report.first_layer) == ("reduced-precision", "conv")
    assert [layer.label for layer in report.layers] == ["conv", "conv #2"]
    assert report.layers[0].inherited == 0 < report.layers[1].inherited


def test_an_in_place_activation_whose_result_is_ignored_adds_no_error():
    def forward(m, x):
        y = m.conv(x)
        m.relu(y)
        return y + x

    report = diagnose(Apply(forward, conv=conv(), relu=nn.ReLU(inplace=True)), images())

    assert [x.verdict for x in report.layers] == ["reduced-precision", "identical", "fp32-rounding"]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: (Apply(lambda m, x: m.fc(x.float() + torch.ones(8)), fc=nn.Linear(8, 8)), [(4, 8)]),
        lambda: (nn.utils.weight_norm(nn.Linear(8, 8)), [(4, 8)]),
        lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), [(4, 8)]),
        pytest.param(
            lambda: (nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.Tanh()), [(4, 8)]),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
        lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), [(2, 3, 8)]),
        lambda: (Apply(lambda _, x: torch.fft.fft(x)), [(4, 8)]),
        lambda: (Apply(lambda m, x: m.fc(x.expand(4, 8)).argmax(1), fc=nn.Linear(8, 8)), [(1, 8)]),
    ],
)
def test_unusual_models_in_float32_are_found_sound(make):
    model, shapes = make()
    with torch.inference_mode():
        report = diagnose(model, *map(torch.randn, shapes))

    assert report.verdict in ("identical", "fp32-rounding")
    assert report.first_layer is None


def test_packed_sequences():
    packed = pack_padded_sequence(torch.randn(5, 3, 64), [2, 5, 4], enforce_sorted=False)

    assert diagnose(nn.GRU(64, 64), packed).device_error < 1e-3


def test_float16_overflow_is_placed_and_float32_is_the_fix():
    model = nn.Sequential(nn.Linear(16, 16), Apply(lambda _, x: x * 1e3 * 1e3)).half()
    report = diagnose(model, torch.randn(4, 16).half())

    assert (report.verdict, report.culprit) == ("non-finite", "1")
    assert report.fix.startswith("model.float()")


@pytest.mark.parametrize(
    ("model", "device", "message"),
    [
        ("relu", "h100", "must be a module or a function"),
        (nn.Linear(3, 3), "h100", "model failed on the CPU: RuntimeError: .*shapes"),
        (nn.Identity(), "tpu", "device must be one of"),
        (Apply(lambda _, x: "text"), "h100", "no tensor"),
    ],
)
def test_bad_input_is_named_and_flags_are_restored(model, device, message):
    flags = current_flags()
    with pytest.raises(InputError, match=message):
        ulpscope.diagnose(model, torch.ones(2, 2), device=device)
    assert current_flags() == flags
