"""Gaps whose cause is known from how they were made, at several sizes and scales."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.nn import functional

from ulpscope import InputError, compare, registry
from ulpscope.analysis.lessons import BY_CAUSE
from ulpscope.readers import open_bytes

DRAWS = [(0, 32, 1.0), (1, 45, 3e-3), (2, 150, 700.0)]  # seed, size and scale


def normal(seed, *shape):
    return torch.from_numpy(
        np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    )


def with_outlier_channel(x, noise):
    x[:, 3] += 500
    wrong = x.clone()
    wrong[5:9, 10:14] = noise[5:9, 10:14]
    return x.bfloat16(), wrong.bfloat16()


def beside_step_counts(x, noise):
    steps = 1e5 * torch.arange(len(x))
    return (torch.stack([steps, 5 + x[0].abs() + error], 1) for error in (0, noise[0] / 4))


def one_row_off(x, noise):
    return x[:2], x[:2] + noise[:2] * torch.tensor([[0.0], [0.2]])


def in_a_row(terms):
    return torch.from_numpy(np.add.accumulate(terms.numpy())[-1])


def cancelled(x, divisor=1):
    centred = x - x.mean(0)
    return in_a_row(centred) / divisor, in_a_row(centred.flip(0)) / divisor


def distances(x):
    squares = in_a_row(x.T * x.T)
    products = (x.double() @ x.double().T).float()
    expanded = (squares[:, None] + squares - 2 * products).clamp(min=0).sqrt()
    return expanded, (x[:, None] - x).norm(dim=-1)


def product_error(x, y):
    return (x.double() * y.double() - (x * y).double()).float()


BUG, ROUNDING = "not-rounding", "fp32-rounding"
# Only these are beyond any rounding, however it is amplified.
PROOFS = ("transposed", "shifted", "permuted", "flipped-signs", "dropout")
# Each takes two square draws. These are scaled afterwards.
FAULTS = {
    "outlier channel": (with_outlier_channel, None),
    "offset": (lambda x, e: (x - 80, x - 80 + 2 * e), None),
    "step counts": (beside_step_counts, None),
    "one row": (one_row_off, None),
    "transposed": (lambda x, e: (x, x.T + e * 1e-4), "transposed"),
    "strides": (lambda x, e: (x[:9], x[:9].T.reshape(9, -1)), "transposed"),
    "shifted": (lambda x, e: (x, functional.pad(x, (0, 0, 2, 0))[:-2]), "shifted"),
    "rows reversed": (lambda x, e: (x, x.flip(0)), "permuted"),
    "two of four": (lambda x, e: (x[0, :4].exp(), x[0, [0, 2, 1, 3]].exp()), "permuted"),
    "signs": (lambda x, e: (x, x * e[0].sign()), "flipped-signs"),
    "dropout": (lambda x, e: (x, x * (e > -0.6745) / 0.75), "dropout"),
    "scale": (lambda x, e: (x, x * 0.999), "scale"),
    "constant added": (lambda x, e: (x, x + 0.001), "offset"),
    "gelu": (
        lambda x, e: (functional.gelu(x), functional.gelu(x, approximate="tanh")),
        "another-formula",
    ),
    "widened draws": (lambda x, e: (x.double(), e.double()), "uncorrelated"),
    "draws": (lambda x, e: (x, e), "uncorrelated"),
}
# These take draws that were scaled first.
OTHERS = {
    "stalled": (
        lambda x, e: (x[0].abs() + e.max(), e.max().expand(len(x))),
        BUG,
        False,
        "constant",
    ),
    "distances": (lambda x, e: distances(x), ROUNDING, False, "root-of-cancellation"),
    "doubles": (
        lambda x, e: (x.double() / 3, x.double() * (1 / 3)),
        ROUNDING,
        True,
        "float64-rounding",
    ),
    "overflow": (lambda x, e: (x * 3e7, (x * 3e7).half()), "non-finite", True, "overflow"),
    "ties": (
        lambda x, e: ((x > 0).argsort(stable=True), ((x > 0) + e.argsort() / 999).argsort()),
        ROUNDING,
        False,
        "tied-indices",
    ),
    "tokens": (
        lambda x, e: (x.argmax(1), (x + e / 4).argmax(1)),
        "reduced-precision",
        False,
        "near-tie",
    ),
    "tokens shifted": (lambda x, e: (x.argmax(1), x.argmax(1).roll(1)), BUG, True, "shifted"),
}


def check(a, b, verdict, certain, cause):
    for result in (compare(a, b), compare(b, a)):
        assert (result.verdict, result.certain, result.cause) == (verdict, certain, cause)
        assert result.summary.startswith(("Can't tell", "Probably")) != certain
        assert ("To settle it" in result.summary) != certain
        assert (result.atol is None) == (not certain or verdict in (BUG, "non-finite"))
        assert (result.bits or 0) <= (53 if a.dtype == torch.float64 else 24)
        assert str(result).isascii()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_named(name):
    make, cause = FAULTS[name]
    for seed, size, scale in DRAWS:
        a, b = make(normal(seed, size, size), normal(seed + 9, size, size))
        check(a * scale, b * scale, BUG, cause in PROOFS, cause)


@pytest.mark.parametrize("name", OTHERS)
def test_what_rounding_may_have_done_is_named(name):
    make, *expected = OTHERS[name]
    for seed, size, scale in DRAWS:
        check(
            *make(normal(seed, size, size) * scale, normal(seed + 9, size, size) * scale), *expected
        )


@pytest.mark.parametrize(
    "make", [lambda x, e: cancelled(x), lambda x, e: (0 * x, product_error(x, e))]
)
def test_what_is_left_when_terms_cancel_is_no_sure_fault(make):
    for seed, size, scale in DRAWS:
        result = compare(*make(*(normal(each, size, size) * scale for each in (seed, seed + 9))))
        assert not result.certain
        assert result.title == "Can't tell" or scale > 1


@pytest.mark.parametrize(
    "make",
    [
        lambda x, e: ((x * 3000).round() / 2**15, (e * 3000).round() / 2**15),  # two 16-bit sounds
        lambda x, e: ((x * 40).round() / 256, (x * 40).round().cummax(0).values / 256),
        lambda x, e: (0 * x, (x.sigmoid() + 1) - 1.5),
    ],
)
def test_values_on_a_coarse_grid_excuse_no_large_gap(make):
    assert compare(*make(normal(0, 40, 40), normal(1, 40, 40))).title == "Probably a bug"


@pytest.mark.parametrize("offset", [-45, 100])
@pytest.mark.parametrize("last_step", [torch.softmax, torch.log_softmax])
def test_probabilities_of_rounded_logits(offset, last_step):
    logits = 2 * normal(0, 3, 700) + offset
    a, b = last_step(logits, 1), last_step(logits.bfloat16().float(), 1)

    for precision in (None, "bf16"):
        result = compare(a, b, precision=precision)
        assert (result.verdict, result.cause or "rounded-logits") == (
            "reduced-precision",
            "rounded-logits",
        )
    assert compare(a, b, precision="fp32").verdict == BUG


@pytest.mark.parametrize(
    ("noise", "precision", "verdict"),
    [
        (3e-7, "fp32", ROUNDING),
        (3e-7, "bf16", ROUNDING),
        (4e-4, "fp32", BUG),
        (4e-4, "tf32", "reduced-precision"),
        (4e-2, "fp16", BUG),
        (8e-3, "bf16", "reduced-precision"),
        (3e-7, "fp64", BUG),
    ],
)
def test_the_precision_sets_what_rounding_can_do(noise, precision, verdict):
    a = normal(0, 40, 40).double() / 1.1
    result = compare(a, a + noise * normal(1, 40, 40), precision=precision)

    assert (result.verdict, result.certain) == (verdict, verdict != BUG)


@pytest.mark.parametrize(
    "other",
    [
        torch.relu,
        functional.silu,
        functional.leaky_relu,
        functional.elu,
        functional.mish,
        torch.tanh,
    ],
)
@pytest.mark.parametrize(
    "one", [functional.gelu, functional.selu, lambda x: functional.leaky_relu(x, 0.2)]
)
@pytest.mark.parametrize("shift", [0, 1.5])
def test_a_swapped_activation_is_not_called_scaled(one, other, shift):
    x = 2 * normal(0, 30, 50) + shift
    result = compare(one(x), other(x), precision="fp32")

    assert result.verdict == BUG
    assert result.cause not in ("scale", "offset")


def test_misread_strides_are_not_blamed_on_seeds():
    x, whole = normal(0, 9, 32), normal(1, 40, 64)
    result = compare(x @ whole[:, ::2].T, x @ whole.flatten()[: 40 * 32].view(40, 32).T)

    assert (result.verdict, result.cause) == (BUG, "uncorrelated")
    assert not any(word in str(result) for word in ("seed", "random", "draw"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_logits_with_a_shared_error_are_no_other_formula(dtype):
    logits = 3 * normal(0, 1, 50_000) - 70
    result = compare(logits.to(dtype), (logits + 45 * torch.finfo(dtype).eps).to(dtype))

    assert (result.verdict, result.certain, result.cause) == ("reduced-precision", True, None)


def test_a_weight_that_never_moved_is_called_constant_and_not_cleared():
    result = compare(0.002 * normal(0, 96) + 1, torch.ones(96).bfloat16(), precision="bf16")

    assert (result.cause, result.certain, result.atol) == ("constant", False, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gap_beyond_the_stored_dtype_gets_no_tolerance_without_a_precision(dtype):
    a, size = normal(0, 30, 40).to(dtype) / 1.1, 1e-4 if dtype == torch.float32 else 1e-7
    b = a + size * normal(1, 30, 40)

    assert (compare(a, b).certain, compare(a, b).assert_close) == (False, None)
    assert compare(a, b, precision="tf32").assert_close


def test_storing_a_float32_result_in_half_precision_is_still_rounding():
    a = normal(0, 40, 40)

    assert compare(a, a.half(), precision="fp32").verdict == "reduced-precision"
    assert compare(a, (a + 0.004 * a.T).half(), precision="fp32").verdict == BUG


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("outlier", [0, 200])
def test_two_wrong_values_among_equal_half_precision_ones_are_not_cleared(dtype, outlier):
    a = torch.from_numpy(np.random.default_rng(0).standard_normal((64, 48))).to(dtype)
    a[:, 0] += outlier
    a[8, 8:10] = 1
    b = a.clone()
    b[8, 8:10] += 12 * torch.finfo(dtype).eps

    for result in (compare(a, b), compare(b, a)):
        assert not result.certain
        assert result.assert_close is None


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("precision", [None, "fp32"])
def test_a_running_total_of_a_million_terms_is_not_surely_a_bug(power, precision):
    terms = np.random.default_rng(0).random((12, 10**6), np.float32) ** power
    running, pairwise = terms.cumsum(1)[:, -1], terms.sum(1)

    result = compare(running, pairwise, precision=precision)

    assert not (result.certain and result.verdict == "not-rounding")
    mean_for_sum = compare(running, pairwise / 10**6, precision=precision)
    assert mean_for_sum.verdict == "not-rounding"


def test_the_size_of_the_terms_settles_a_result_near_zero():
    a, b = cancelled(normal(0, 300, 64))

    assert compare(a, b, scale=1).headline.startswith("Float32 rounding.")
    assert compare(a, b, scale=1e-7).headline.startswith("Probably a bug.")


@pytest.mark.parametrize(
    "options", [{"precision": "float32"}, {"scale": 0}, {"scale": np.nan}, {"scale": "1"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        compare([1.0], [1.0], **options)


def test_four_digits_of_tf32_probabilities_are_never_cleared_as_float32():
    for seed in range(20):
        logits = normal(seed, 2, 10)
        sides = (logits.softmax(1), (logits + 3e-4 * normal(seed + 99, 2, 10)).softmax(1))
        result = compare(*(open_bytes(str(side).encode(), "text").read() for side in sides))
        assert result.verdict == "reduced-precision" or not result.certain


def test_each_lesson_exists():
    for page, preset in BY_CAUSE.values():
        assert preset in [each.name for each in registry.load_scenario(page).presets]


@pytest.mark.filterwarnings("error")
@settings(max_examples=150)
@given(st.data(), st.sampled_from(["float16", "float32", "float64", "int64", "bool"]))
def test_any_two_arrays_get_one_answer_in_either_order(data, dtype):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_side=9))
    a, b = (data.draw(arrays.arrays(dtype, shape)) for _ in "ab")

    assert compare(a, b).verdict == compare(b, a).verdict
