"""Two uploads at the size limit must fit in the server's memory, whatever they hold."""

import tracemalloc

import numpy as np
import pytest
import torch

from ulpscope.analysis.sides import as_side
from ulpscope.scenarios.diagnose.judged import judge_sides

ELEMENTS = 2**22  # enough that the samples, whose size is fixed, count for little


def probabilities(logits):
    return logits.softmax(-1), logits.bfloat16().float().softmax(-1)


PAIRS = {
    "rounding": lambda x: (x, x * (1 + 2e-7 * x.flip(0))),
    "many outliers": lambda x: (x.abs(), torch.where(x > 0.1, x / 2, x.abs())),
    "permuted": lambda x: (x, x.flip(0)),
    "not finite": lambda x: (x, x * torch.inf),
    "probabilities": lambda x: probabilities(3 * x - 40),
}


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("rounding", (-1, 1024)),
        ("many outliers", (-1, 2)),
        ("permuted", (-1, 1024)),
        ("not finite", (-1, 2)),
        ("probabilities", (-1,)),
    ],
)
def test_a_verdict_and_its_charts_take_at_most_40_bytes_an_element(kind, shape):
    x = np.random.default_rng(0).standard_normal(ELEMENTS, np.float32).reshape(shape)
    a, b = PAIRS[kind](torch.from_numpy(x))
    sides = [as_side(each, "a side") for each in (a, b, a)]

    tracemalloc.start()
    try:
        judge_sides(sides)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak <= 40 * ELEMENTS
