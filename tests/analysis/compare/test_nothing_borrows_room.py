"""Wrong results that once passed, and rounding that was once accused, made afresh."""

import numpy as np
import pytest
import torch

from ulpscope import compare
from ulpscope.readers import open_bytes


def is_cleared(result):
    return result.certain and result.verdict not in ("not-rounding", "non-finite")


@pytest.mark.parametrize(("dtype", "word"), [(torch.bfloat16, "BF16"), (torch.float16, "FP16")])
@pytest.mark.parametrize("shape", [(50,), (12, 30)])
def test_a_format_that_a_result_only_looks_like_gives_it_no_room(dtype, word, shape):
    a = 7 * torch.randn(shape)
    b = a.to(dtype).float()

    held = compare(a, b, precision="fp32")
    assert (held.verdict, held.cause, held.atol) == ("not-rounding", "downcast", None)
    assert word in held.summary
    assert not compare(a, b).certain
    assert is_cleared(compare(a, b, precision=word.lower()))


def test_a_float64_result_that_went_through_float32_is_not_cleared():
    a = torch.randn(20, 20, dtype=torch.float64)

    assert compare(a, a.float().double(), precision="fp64").verdict == "not-rounding"


@pytest.mark.parametrize("size", [6, 40])
def test_a_huge_scale_excuses_no_transposed_block(size):
    a = torch.randn(40, 40)
    b = a.clone()
    b[:size, :size] = a[:size, :size].T
    result = compare(a, b, scale=1e7)

    assert (result.verdict, result.atol) == ("not-rounding", None)


def test_a_huge_scale_does_not_clear_a_few_wrong_values():
    a = torch.randn(40, 40)
    b = a.clone()
    b[3:6, 3:6] += 5

    assert not is_cleared(compare(a, b, scale=1e7))


@pytest.mark.parametrize(("rate", "count", "factor"), [(0.6, 50, 1.1), (0.9, 300, 0.5)])
@pytest.mark.parametrize("rows", [(), (3,)])
def test_small_values_do_not_borrow_room_from_large_ones(rate, count, factor, rows):
    losses = (30 * rate ** torch.arange(float(count))).expand(*rows, count)
    wrong = losses.clone()
    wrong[..., -7:] *= factor

    assert not is_cleared(compare(losses, wrong))
    assert is_cleared(compare(losses, losses * (1 + 2e-7 * torch.randn(losses.shape))))


@pytest.mark.parametrize("value", [0.9995, -0.37, 1e-3])
def test_zero_against_a_constant_is_not_rounding(value):
    result = compare(torch.zeros(9, 9), torch.full((9, 9), value))

    assert result.verdict == "not-rounding"


@pytest.mark.parametrize("threshold", [0.5, 1.5])
def test_tipped_relus_in_a_deep_network_are_no_dropout(threshold):
    rng = np.random.default_rng(3)
    before = rng.standard_normal((64, 900), np.float32) - threshold
    noisy = before + 0.01 * rng.standard_normal(before.shape, np.float32)
    result = compare(before.clip(0), noisy.clip(0), precision="tf32")

    assert (result.verdict, result.cause) == ("reduced-precision", None)


def test_one_integer_that_differs_is_not_rounding():
    result = compare(70412, 70413)

    assert (result.verdict, result.atol) == ("not-rounding", None)


def test_two_printed_digits_do_not_show_float32_rounding():
    texts = (b"tensor([0.0012, 0.0055, 0.0036])", b"tensor([0.0012, 0.0055, 0.0037])")
    result = compare(*(open_bytes(text, "text").read() for text in texts), precision="bf16")

    assert result.verdict == "reduced-precision"


def test_a_gap_that_bf16_storage_explains_is_not_put_down_to_tf32():
    a = torch.randn(20, 20)

    assert "TF32" not in compare(a, a.bfloat16(), precision="tf32").summary
