import math

import numpy as np
import pytest

from ulpscope.analysis.dissection import dissect
from ulpscope.arithmetic.architectures import find_core
from ulpscope.arithmetic.formats import TF32, round_to
from ulpscope.arithmetic.plans import Plan, Split
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step
from ulpscope.ops.dot.geometry import Linear

CORE = find_core("hopper", TF32)
X, WEIGHT = np.random.default_rng(0).standard_normal((2, 100), np.float32)
PRODUCTS = X.astype(np.float64) * WEIGHT


def dissected(plan, bias=0.0):
    return dissect(plan, (X, WEIGHT), bias, PRODUCTS, range(1, 101))


def test_each_pause_of_a_plain_chain_is_the_definitions_total():
    total = 0.0
    for count, moment in enumerate(dissected(Plan(100)).moments, 1):
        total = fused_multiply_add(X[count - 1], WEIGHT[count - 1], total)
        assert (moment.added, moment.total) == (count, total)
        assert moment.exact == pytest.approx(math.fsum(PRODUCTS[:count]), abs=1e-13)


def test_a_tensor_core_step_is_whole_or_not_begun():
    moments = dissected(Plan(100, core=CORE)).moments
    assert [each.added for each in moments] == [n - n % 8 for n in range(1, 100)] + [100]
    first = trace_step(round_to(X[:8], TF32), round_to(WEIGHT[:8], TF32), 0, CORE)
    assert (moments[6].total, moments[7].total) == (0, first.result)


@pytest.mark.parametrize("bias", ["first", "slice", "last", "rounded"])
@pytest.mark.parametrize("core", [None, CORE])
@pytest.mark.parametrize(
    ("splits", "subtotals"),
    [
        ((), (100,)),
        ((Split(48),), (48, 48, 4)),
        ((Split(1, 128, "halves"),), (1,) * 100),
        ((Split(64), Split(8, 2, "pairs")), (32, 32, 20, 16)),
    ],
)
def test_the_end_is_the_emulators_output(splits, subtotals, core, bias):
    plan, value = Plan(100, core=core, splits=splits, bias=bias), np.float32([0.3])
    found = dissected(plan, float(value[0]))
    assert found.subtotals == subtotals
    assert found.end.total == Linear((1, 100), (1, 100)).replay(plan, X[None], WEIGHT[None], value)
