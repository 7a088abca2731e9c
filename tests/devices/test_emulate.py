from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpscope
from ulpscope.lab.draws import normal
from ulpscope.recordings.recording import SHIPPED_PATH
from ulpscope.recordings.resnet import resnet18
from ulpscope.traces.flags import ALL_TF32, NO_TF32, applied

OPERATIONS = {
    "linear": (functional.linear, (3, 32, 64), (48, 64), (48,)),
    "matmul": (torch.matmul, (32, 64), (64, 48)),
    "broadcast matmul": (torch.matmul, (2, 1, 32, 64), (3, 64, 48)),
    "bmm": (torch.bmm, (3, 32, 64), (3, 64, 48)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (3, 32, 64), (3, 48, 64)),
    "conv1d": (lambda *x: functional.conv1d(*x, stride=2), (4, 512, 64), (5, 512, 3), (5,)),
    "conv2d": (lambda *x: functional.conv2d(*x, padding=1), (2, 64, 16, 16), (64, 64, 3, 3)),
    "conv_transpose2d": (
        lambda *x: functional.conv_transpose2d(*x, stride=2),
        (1, 10, 1, 1),
        (10, 32, 4, 4),
    ),
}


def prepared(name):
    function, *shapes = OPERATIONS[name]
    rng = np.random.default_rng(0)
    return function, [normal(rng, *shape) for shape in shapes]


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("flags", "low", "high"), [(ALL_TF32, 1e-4, 5e-4), (NO_TF32, 1e-8, 1e-6)])
def test_each_operation_has_the_error_that_the_flags_allow(name, flags, low, high):
    function, inputs = prepared(name)
    with applied(flags), ulpscope.emulate("h100") as log:
        found = function(*inputs)
    assert low < error(found, function(*(each.double() for each in inputs))) < high
    assert len(log.emulated + log.estimated) == 1


def test_the_log_tells_emulated_from_estimated_from_left():
    conv, inputs = prepared("conv2d")
    with ulpscope.emulate("h100") as log:
        functional.linear(conv(*inputs).atan(), torch.ones(13, 16))
    assert [call.geometry.op for call in log.emulated] == ["conv2d"]
    assert [call.geometry.op for call in log.estimated] == ["linear"]
    assert log.left_to_cpu == ["atan"]
    assert "estimated: linear of 2048x16" in str(log)


def test_blocks_nest_and_an_error_ends_them():
    conv, inputs = prepared("conv2d")
    native = conv(*inputs)
    with ulpscope.emulate("a100"):
        on_a100 = conv(*inputs)
    with ulpscope.emulate("h100") as outer:
        on_h100 = conv(*inputs)
        with ulpscope.emulate("a100"):
            assert torch.equal(conv(*inputs), on_a100)
        with pytest.raises(RuntimeError, match="channels"), ulpscope.emulate("v100"):
            conv(inputs[0], inputs[1][:, :5])
        assert torch.equal(conv(*inputs), on_h100)
    assert outer.estimated == []
    assert not torch.equal(on_h100, on_a100)
    assert torch.equal(conv(*inputs), native)


def test_inference_mode_and_a_recordings_path_give_the_same_bits():
    conv, inputs = prepared("conv2d")
    with ulpscope.emulate("h100"):
        wanted = conv(*inputs)
    with torch.inference_mode(), ulpscope.emulate(SHIPPED_PATH):
        assert torch.equal(conv(*inputs), wanted)


def test_other_threads_and_float64_are_left_alone():
    conv, inputs = prepared("conv2d")
    native = conv(*inputs)
    with ThreadPoolExecutor(1) as other, ulpscope.emulate("h100") as log:
        assert torch.equal(other.submit(conv, *inputs).result(), native)
        conv(*(each.double() for each in inputs))
    assert log.emulated == log.estimated == []


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_gradients_flow_and_carry_tf32s_error(name):
    function, inputs = prepared(name)

    def gradients(dtype):
        leaves = [each.to(dtype).requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    with applied(ALL_TF32), ulpscope.emulate("h100") as log:
        found = gradients(torch.float32)
    # Plain float32 would be within 1e-6 of float64.
    assert all(1e-5 < each < 1e-3 for each in map(error, found, gradients(torch.float64)))
    assert any(event.backward for event in log.calls) == (name == "linear")


def test_autocast_runs_on_the_half_precision_core():
    linear, inputs = prepared("linear")
    with torch.autocast("cpu", torch.bfloat16), ulpscope.emulate("a100") as log:
        assert linear(*inputs).dtype == torch.bfloat16
    assert [call.dtype for call in log.estimated] == ["bf16"]


def test_a_recurrent_layer_follows_cudnns_flag():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        lstm, x = nn.LSTM(32, 32), torch.randn(5, 8, 32)
    with ulpscope.emulate("h100"):
        allowed = lstm(x)[0]
        with applied(NO_TF32):
            forbidden = lstm(x)[0]
    assert error(forbidden, lstm(x)[0]) < 1e-6 < 1e-5 < error(allowed, lstm(x)[0])


def test_the_recording_covers_resnet18():
    model = resnet18()
    with torch.no_grad(), ulpscope.emulate("h100") as log:
        model(torch.zeros(1, 3, 224, 224))
    assert (len(log.emulated), log.exact) == (18, True)  # 12 dot products, 5 norms and a mean


@pytest.mark.parametrize(("gpu", "cause"), [("tpu", "gpu must be"), ("none.json", "can't read")])
def test_a_bad_gpu_is_named(gpu, cause):
    with pytest.raises(ulpscope.InputError, match=cause), ulpscope.emulate(gpu):
        pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_short_sum_keeps_four_totals(dtype):
    # The first total takes 2^24 and then -2^24, so no 1 is lost. One running total loses three.
    x = torch.tensor([2.0**24, 1, 1, 1, -(2.0**24)]).expand(2, 5).T.contiguous().to(dtype)
    with ulpscope.emulate("h100") as log:
        assert x.sum(0, keepdim=True).tolist() == [[3, 3]]
    assert str(log.emulated[0]).startswith("sum of 1×5×2")
