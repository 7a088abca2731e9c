import numpy as np
import pytest
import torch

import ulpscope
from tests.analysis.explain.captured import CASES, arguments_of
from tests.arithmetic.values import bits, draw
from ulpscope.arithmetic.architectures import TENSOR_CORES
from ulpscope.arithmetic.formats import FORMATS, FP16, TF32
from ulpscope.arithmetic.plans import Plan, Split
from ulpscope.ops.dot.call import DotCall, DotOperands
from ulpscope.ops.dot.geometry import Linear
from ulpscope.ops.dot.search import Search
from ulpscope.ops.tensors import DTYPES


def name_of(case):
    return case["name"]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_real_gpus_call_is_explained_in_every_bit(case):
    arguments = arguments_of(case)
    explanation = ulpscope.explain(**arguments)
    assert explanation.exact
    assert bits(explanation.replay(arguments["input"]).float()) == bits(arguments["output"].float())
    assert case["tf32_allowed"] or not explanation.plan.uses_tf32


@pytest.mark.parametrize("case", CASES[::4], ids=name_of)
def test_an_output_moved_by_one_ulp_is_refused(case):
    arguments = arguments_of(case)
    flat = arguments["output"].view(-1)
    flat.view(torch.int32 if flat.itemsize == 4 else torch.int16)[len(flat) // 3] += 1
    explanation = ulpscope.explain(**arguments)
    assert not explanation.exact
    assert 0.5 < explanation.share < 1
    assert str(explanation).startswith("No known plan is exact.")


@pytest.mark.parametrize(
    "core", [c for c in TENSOR_CORES if c.format.name in FORMATS and c.architecture != "ada"]
)
def test_each_architectures_plan_is_found_and_holds_for_another_input(core):
    dtype = "fp32" if core.format == TF32 else core.format.name
    call = DotCall(Linear((96, 192), (96, 192)), dtype)
    plan = Plan(192, core=core, splits=(Split(64),))
    tensors = torch.from_numpy(draw("ordinary", np.random.default_rng(0), 3, 96, 192))
    input, other, weight = tensors.to(DTYPES[dtype])

    def output(input):
        return call.replay(plan, DotOperands(input, weight))[0]

    explanation = ulpscope.explain("linear", output(input), input, weight)
    assert explanation.exact
    if core.format == TF32:
        assert (explanation.plan, explanation.alternatives) == (plan, ())
        assert torch.equal(explanation.replay(other), output(other))


def test_data_that_cannot_tell_plans_apart_says_so():
    ones = torch.ones(4, 16)
    explanation = ulpscope.explain("linear", ones @ ones.T, ones, ones)
    assert explanation.exact
    assert explanation.alternatives
    assert "can't tell" in str(explanation)


def test_a_kernels_name_decides_where_the_data_cannot():
    ones, geometry = np.ones((4, 2), np.float32), Linear((4, 2), (4, 2))

    def core(kernel):
        return (
            Search(geometry, FP16, ones, ones, None, ones @ ones.T, "hopper", [kernel])
            .best()[0]
            .core
        )

    assert core("implicit_convolve_sgemm<__half>") is None
    assert core("cutlass_75_tensorop_f16_s1688gemm").block == 8
    assert core("nvjet_sm90_hsh_8x64").block == 16


def test_unrelated_numbers_match_nothing():
    output, input, weight = torch.from_numpy(draw("ordinary", np.random.default_rng(1), 3, 16, 16))
    assert ulpscope.explain("linear", output, input, weight).share == 0


def test_torchs_other_spellings_are_taken():
    image, weight = torch.ones(2, 5, 5), torch.ones(3, 2, 3, 3)
    output = torch.conv2d(image, weight, padding="same")
    assert ulpscope.explain("conv2d", output, image, weight, padding="same").exact
    assert ulpscope.explain("linear", image @ image[0], image, image[0]).total == 50


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"op": "matmul"}, "op must be"),
        ({"input": torch.ones(1, 2, 4, 4).double()}, "input must be float32"),
        ({"weight": torch.ones(3, 2, 1, 1).half()}, "they must agree"),
        ({"input": torch.ones(1, 5, 4, 4)}, "should have 2 channels"),
        ({"stride": 2}, r"would give \(1, 3, 2, 2\)"),
        ({"stride": 0}, "stride must be"),
        ({"padding": 0.5}, "padding must be"),
        ({"groups": 2}, "groups must divide"),
        ({"bias": torch.ones(2)}, "bias is"),
        ({"output": None}, "output must be a torch tensor"),
    ],
)
def test_bad_arguments_are_named(changes, cause):
    shapes = {"output": (1, 3, 4, 4), "input": (1, 2, 4, 4), "weight": (3, 2, 1, 1)}
    arguments = {name: torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(ulpscope.InputError, match=cause):
        ulpscope.explain(**{"op": "conv2d"} | arguments | changes)
