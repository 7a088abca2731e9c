"""Programs whose bits on a GPU are not the CPU's, or can't be known, are not called exact."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpscope

aten = torch.ops.aten
ODD = [math.nan, math.inf, -5e9, 2.0**31]


@pytest.fixture(params=["emulate", "virtual_gpu"])
def block(request):
    return getattr(ulpscope, request.param)


@pytest.fixture
def device(block):
    return "cpu" if block is ulpscope.emulate else "cuda"


needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch leaves it on here")


def upsampled(new, scale):
    return functional.interpolate(new(range(81)).view(1, 1, 9, 9), scale_factor=scale)


def spaced(new, make, *args, dtype):
    return make(*args, dtype=dtype, device=new([0]).device)


def threshold(new, limit):
    x = new([0.7, -1, 0]).bfloat16()
    return aten.threshold_backward(x, x, limit)


# Each takes a function that makes a float32 tensor on the GPU.
DIFFERENT = {
    "a cast out of range": lambda new: new(ODD).int(),
    "a copy out of range": lambda new: new(ODD).bool().int().copy_(new(ODD)),
    "a sum in integers": lambda new: new(ODD).sum(dtype=torch.long),
    "a complex abs": lambda new: torch.view_as_complex(new(range(400)).view(-1, 2)).abs(),
    "a long range in BF16": lambda new: spaced(new, torch.arange, 3, 3000, dtype=torch.bfloat16),
    "an integer linspace": lambda new: spaced(new, torch.linspace, 0, 500, 351, dtype=torch.long),
    "a scale near 2": lambda new: upsampled(new, 2.08),
    "a limit that BF16 lacks": lambda new: threshold(new, 0.7),
    "hardtanh's slope at NaN": lambda new: aten.hardtanh_backward(new([1] * 4), new(ODD), -1, 1),
    "a stable sort of NaN": lambda new: new(ODD).neg().sort(stable=True)[0],
    "two puts in one place": lambda new: (
        new([0]).long().put_(new([0] * 99).long(), new(range(99)).long())
    ),
}
ALIKE = {
    "a cast in range": lambda new: new([-(2.0**31), -0.9, 2.0**30]).int(),
    "a copy in range": lambda new: new([0, 0]).byte().copy_(new([255.9, 3])),
    "questions": lambda new: (new(ODD) > 0.1) & new(ODD).isnan() & new(ODD).bool(),
    "a short range in BF16": lambda new: spaced(new, torch.arange, 256, dtype=torch.bfloat16),
    "a scale of 2": lambda new: upsampled(new, 2),
    "a scale of 1.5": lambda new: upsampled(new, 1.5),
    "ReLU's slope": lambda new: threshold(new, 0),
}


def run(name, device):
    work = (DIFFERENT | ALIKE)[name]
    return work(lambda values: torch.tensor(values, dtype=torch.float32, device=device)).cpu()


@pytest.mark.parametrize("name", DIFFERENT | ALIKE)
def test_work_is_exact_only_if_every_device_agrees(name, block, device):
    with block() as log:
        run(name, device)
    assert log.exact == (name in ALIKE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALIKE)
def test_a_real_gpu_agrees(name):
    with ulpscope.emulate():
        emulated = run(name, "cpu")
    assert torch.equal(emulated, run(name, "cuda"))


@pytest.mark.parametrize(
    "transform", [partial(torch.vmap, randomness="different"), torch.func.grad]
)
def test_dropout_inside_a_transform_is_not_exact(transform, block, device):
    with block() as log:
        torch.manual_seed(0)
        transform(lambda x: functional.dropout(x, 0.6).sum())(torch.ones(4, 24, device=device))
    assert "dropout" in log.inexact


def test_an_extension_that_only_writes_is_not_exact(block, device):
    @torch.library.custom_op(f"ulpscope_tests::grow_{device}", mutates_args=["x"])
    def grow(x: torch.Tensor) -> None:
        x.exp_()

    with block() as log:
        grow(torch.ones(2, device=device))
    assert not log.exact


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_not_exact(block, device):
    function = torch.jit.trace(lambda x: x * x + x, torch.ones(3))
    for scripted in (function, torch.jit.script(nn.Sigmoid())):
        with block() as log:
            scripted(torch.ones(3, device=device))
        assert not log.exact


def test_flushing_the_cpus_denormals_is_not_exact(block, device):
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU can't flush them")
    try:
        with block() as log:
            torch.full((2,), 1e-30, device=device) * 1e-10
    finally:
        torch.set_flush_denormal(False)
    assert not log.exact


def test_a_variable_that_overrides_tf32_is_not_exact(block, device, monkeypatch):
    for is_set in (False, True):
        if is_set:
            monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        with block() as log:
            x, weight = (torch.ones(x, device=device) for x in ((2, 64, 16, 16), (64, 64, 3, 3)))
            functional.conv2d(x, weight, padding=1)
        assert log.exact != is_set


def made_with_no_gpu(kind):
    with warnings.catch_warnings(action="ignore"):
        return kind("cuda")


@needs_no_gpu
def test_mixed_precision_that_pytorch_turned_off_is_not_exact(block, device):
    with made_with_no_gpu(torch.autocast), block() as around:
        pass
    autocast, scaler = made_with_no_gpu(torch.autocast), made_with_no_gpu(torch.GradScaler)
    with block() as entered, autocast:
        pass
    with block() as scaled:
        scaler.scale(torch.ones(1, device=device))
    assert [around.exact, entered.exact, scaled.exact] == [False] * 3


@needs_no_gpu
def test_emulate_has_no_scaler_and_says_so():
    with ulpscope.emulate() as log:
        made_with_no_gpu(torch.GradScaler).scale(torch.ones(1))
    assert log.inexact == ["GradScaler"]


def test_mixed_precision_that_the_program_turned_off_is_exact(block, device):
    with block() as log, torch.autocast("cuda", enabled=False):
        torch.GradScaler("cuda", enabled=False).scale(torch.ones(1, device=device))
    assert log.exact


def test_an_inner_block_that_is_not_exact_tells_the_outer_one(block, device):
    with block() as outer:
        x = torch.ones(37, 41, device=device)
        with ulpscope.emulate():
            x.exp()
        assert outer.exact
        with ulpscope.emulate() as inner:
            x @ x.T
    assert (inner.exact, outer.exact) == (False, False)


def test_a_generator_that_is_passed_by_position_moves_on():
    with ulpscope.virtual_gpu():
        own = torch.Generator("cuda").manual_seed(1)
        torch.poisson(torch.ones(3).cuda(), own)
        with ulpscope.virtual_gpu() as log:
            torch.rand(1, device="cuda", generator=own)
    assert not log.exact
