"""The table of tensor cores against Microsoft's MMA-Sim, which shares no code or table with it."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch

import ulpscope
from tests.arithmetic.values import bits
from ulpscope.arithmetic.architectures import GPUS, TENSOR_CORES, architecture_of_capability
from ulpscope.arithmetic.plans import Plan
from ulpscope.ops.dot.geometry import Linear

# mmasim's name for each GPU, and its compute capability from NVIDIA's list of CUDA GPUs.
CARDS = {
    "v100": ("Volta", (7, 0)),
    "t4": ("Turing", (7, 5)),
    "a100": ("Ampere", (8, 0)),
    "l40s": ("Ada Lovelace", (8, 9)),
    "h100": ("Hopper", (9, 0)),
    "b200": ("Blackwell", (10, 0)),
}
DTYPES = {"tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WIDEST = {
    ("v100", "fp16"): "m8n8k4.f32.f16.f16.f32",
    ("t4", "fp16"): "m16n8k8.f32.f16.f16.f32",
    **{
        (gpu, format): instruction
        for gpu in ("a100", "l40s", "h100", "b200")
        for format, instruction in {
            "tf32": "m16n8k8.f32.tf32.tf32.f32",
            "fp16": "m16n8k16.f32.f16.f16.f32",
            "bf16": "m16n8k16.f32.bf16.bf16.f32",
        }.items()
    },
}


@pytest.fixture(scope="module")
def simulate():
    # This part of mmasim needs a C++ compiler to import, and serves only float64 instructions.
    sys.modules.setdefault("mmasim.arithmetic.fma", ModuleType("fma"))
    simulator = pytest.importorskip("mmasim.nv_ptx")

    def run(gpu, name, a, b, total):
        instruction = simulator.MMA(CARDS[gpu][0], name)
        for left, right in zip(a.split(instruction.k, 1), b.split(instruction.k), strict=True):
            total = instruction(left.contiguous(), right.contiguous(), total)
        return total

    return run


def operands(name, format):
    """Factors of mixed sizes, and then ones whose products lie near float32's least exponent."""
    rng, rows = np.random.default_rng(0), 8 if name.startswith("m8") else 16
    for power in [0] * 3 + [-7 if format == "fp16" else each for each in (-65, -67, -69, -71)] * 3:
        a, b, c = (
            torch.from_numpy(rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, shape))
            for shape in ((rows, 16), (16, 8), (rows, 8))
        )
        a, b = ((each * 2.0**power).to(DTYPES[format]) for each in (a, b))
        yield a, b, (c * (power == 0)).float() + 0.0


@pytest.mark.parametrize(("gpu", "format"), WIDEST)
def test_each_gpu_and_format_has_mmasims_bits(simulate, gpu, format):
    for a, b, c in operands(WIDEST[gpu, format], format):
        found = ulpscope.mma(a.float(), b.float(), c, gpu=gpu, format=format)
        assert bits(found.ravel()) == bits(simulate(gpu, WIDEST[gpu, format], a, b, c).ravel())


@pytest.mark.parametrize(
    ("format", "name"), [("fp16", "m16n8k8.f32.f16.f16.f32"), ("bf16", "m16n8k8.f32.bf16.bf16.f32")]
)
def test_hoppers_narrower_instructions_have_mmasims_bits(simulate, format, name):
    (core,) = (
        each
        for each in TENSOR_CORES
        if (each.architecture, each.format.name, each.block) == ("hopper", format, 8)
    )
    for a, b, c in operands(name, format):
        arrays = a.float().numpy(), b.float().T.numpy(), c.numpy()
        found = Linear((16, 16), (8, 16)).replay(Plan(16, core=core, bias="first"), *arrays)
        assert bits(found.ravel()) == bits(simulate("h100", name, a, b, c).ravel())


@pytest.mark.parametrize("gpu", ["l40s", "h100"])
@pytest.mark.parametrize(
    ("format", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_fp8_has_mmasims_bits(simulate, gpu, format, dtype):
    from mmasim.nv_ptx import MMA, WGMMA

    kind, rows = (WGMMA, 64) if gpu == "h100" else (MMA, 16)
    name = f"m{rows}n8k32.f32.{format}.{format}" + ".f32" * (kind is MMA)
    rng = np.random.default_rng(0)
    for power in (3, 0, -6):
        a, b, c = (
            torch.from_numpy(rng.standard_normal(shape) * 2.0 ** rng.integers(-5, 4, shape)).float()
            for shape in ((rows, 32), (32, 8), (rows, 8))
        )
        a, c = a * 2.0**power, c * 2.0**power
        wanted = kind(CARDS[gpu][0], name)(a.to(dtype), b.to(dtype), c)
        assert bits(ulpscope.mma(a, b, c, gpu=gpu, format=format)) == bits(wanted)


@pytest.mark.parametrize("gpu", ["v100", "t4"])
@pytest.mark.parametrize("format", ["tf32", "bf16"])
def test_older_gpus_have_only_fp16(gpu, format):
    with pytest.raises(ulpscope.InputError, match="only format is fp16"):
        ulpscope.mma(torch.ones(1, 1), torch.ones(1, 1), gpu=gpu, format=format)


def test_a_real_card_gets_the_row_that_its_name_does():
    assert {gpu: architecture_of_capability(*CARDS[gpu][1]) for gpu in CARDS} == GPUS
    assert architecture_of_capability(6, 1) is None
