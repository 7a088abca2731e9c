import numpy as np
import pytest
import torch

import ulpscope
from tests.arithmetic.values import bits, draw
from ulpscope.arithmetic.architectures import GPUS, core_of_gpu
from ulpscope.arithmetic.formats import FORMATS, FP8_FORMATS, round_to
from ulpscope.arithmetic.reference import trace_step

ALL_FORMATS = FORMATS | FP8_FORMATS
UNITS = [(g, f) for g in GPUS for f in ALL_FORMATS if core_of_gpu(g, ALL_FORMATS[f])]
ONE = torch.ones(1, 1)


@pytest.mark.parametrize(("gpu", "format"), UNITS)
def test_a_batch_of_single_instructions(gpu, format):
    core, rng = core_of_gpu(gpu, ALL_FORMATS[format]), np.random.default_rng(0)
    (a, b), c = draw("ordinary", rng, 2, 50, core.block), draw("ordinary", rng, 50)
    tensors = map(torch.from_numpy, (a[:, None], b[:, :, None], c[:, None, None]))
    a, b = (round_to(x, core.format, "truncate" if format == "tf32" else "even") for x in (a, b))
    wanted = [trace_step(*row, core).result for row in zip(a, b, c, strict=True)]
    assert bits(ulpscope.mma(*tensors, gpu=gpu, format=format).ravel()) == bits(wanted)


def test_the_bare_instruction_cuts_its_inputs():
    assert ulpscope.mma(ONE * 1024.75, ONE, ONE * 0.25).item() == 1024.25


def test_shapes_broadcast_and_may_be_empty():
    assert torch.equal(
        ulpscope.mma(torch.ones(2, 3, 20), torch.ones(20, 4), torch.arange(4.0)),
        (20 + torch.arange(4.0)).expand(2, 3, 4),
    )
    assert ulpscope.mma(torch.ones(2, 0), torch.ones(0, 1), ONE).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"gpu": "tpu"}, "gpu must be one of"),
        ({"format": "fp8"}, "format must be one of"),
        ({"gpu": "v100"}, "no tf32 tensor core"),
        ({"gpu": "a100", "format": "e4m3"}, "no e4m3 tensor core for the a100: choose from tf32"),
        ({"gpu": "b200", "format": "e5m2"}, "no e5m2 tensor core"),
        ({"a": ONE.double()}, "a must be a float32"),
        ({"b": [[1.0]]}, "b must be a float32"),
        ({"b": torch.ones(2, 1)}, r"b is \(2, 1\)"),
        ({"c": torch.ones(3, 3)}, "must broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ulpscope.InputError, match=cause):
        ulpscope.mma(**{"a": ONE, "b": ONE, "c": ONE} | arguments)
