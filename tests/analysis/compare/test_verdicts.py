"""Pairs whose right verdict is known from how they were made."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import ulpscope
from ulpscope.arithmetic.formats import TF32, round_to

DATA = Path(__file__).parents[2] / "data"
CAPTURED = json.loads((DATA / "pairs.json").read_text())["cases"]


def verdicts(a, b, scales=(1.0,)):
    """Every verdict over both orders and the scales, after checking any test that was offered."""
    found = set()
    for scale in scales:
        x, y = (side if scale == 1 else side.float() * scale for side in (a, b))
        result = ulpscope.compare(x, y)
        found |= {result.verdict, ulpscope.compare(y, x).verdict}
        is_cleared = result.certain and result.verdict not in ("not-rounding", "non-finite")
        assert (result.assert_close is not None) == is_cleared
        for first, second in ((x, y), (y, x)) if result.assert_close else ():
            exec(result.assert_close, {"torch": torch, "a": first, "b": second})
    return found


@pytest.mark.parametrize("case", CAPTURED, ids=lambda case: case["name"])
def test_pairs_from_an_h100_at_any_scale_and_in_either_order(case):
    with np.load(DATA / "pairs.npz") as pairs:
        a, b = (torch.from_numpy(pairs[f"{case['name']}/{side}"]) for side in "ab")

    assert verdicts(a, b, (1.0, 1e-20, 3.7, 1e20)) == {case["verdict"]}
    if case["verdict"] != "not-rounding":
        assert ulpscope.compare(a, b, precision="bf16").certain


def tf32(x):
    return torch.from_numpy(round_to(x.numpy(), TF32))


def reordered(x, w):
    return x.flip(1) @ w.flip(0)


PRODUCTS = {
    "reordered": (reordered, "fp32-rounding"),
    "float64": (lambda x, w: x.double() @ w.double(), "fp32-rounding"),
    "tf32": (lambda x, w: tf32(x) @ tf32(w), "reduced-precision"),
    "fp16": (lambda x, w: (x.half().float() @ w.half().float()).half(), "reduced-precision"),
    "bf16": (
        lambda x, w: (x.bfloat16().float() @ w.bfloat16().float()).bfloat16(),
        "reduced-precision",
    ),
}


class Draw:
    def __init__(self, seed, rows, terms, columns):
        self.rng = np.random.default_rng(seed)
        self.x, self.w = self.normal(rows, terms), self.normal(terms, columns) / terms**0.5
        self.hidden = [self.normal(columns, columns) * (2 / columns) ** 0.5 for _ in range(12)]
        self.row_scales = torch.exp(2 * self.normal(rows, 1))
        self.y = self.x @ self.w

    def normal(self, *shape):
        return torch.from_numpy(self.rng.standard_normal(shape, np.float32))


def deep(draw, product):
    y = product(draw.x, draw.w)
    for weight in draw.hidden:
        y = product(functional.layer_norm(y.relu().float(), y.shape[1:]), weight)
    return y


def masked(draw, product):
    y = product(draw.x, draw.w).float()
    return y.masked_fill(torch.ones_like(y).triu(1).bool(), -1e9)


MODELS = {
    "linear": lambda d, product: product(d.x, d.w),
    "relu": lambda d, product: product(d.x, d.w).relu(),
    "sparse relu": lambda d, product: (product(d.x, d.w) - 1).relu(),
    "gelu": lambda d, product: functional.gelu(product(d.x, d.w)),
    "flat sigmoid": lambda d, product: product(d.x / 4, d.w).sigmoid(),
    "saturated sigmoid": lambda d, product: product(d.x * 8, d.w).sigmoid(),
    "saturated tanh": lambda d, product: product(d.x * 8, d.w).tanh(),
    "softmax": lambda d, product: product(d.x, d.w).softmax(1),
    "peaked softmax": lambda d, product: product(d.x * 4, d.w).softmax(1),
    "log softmax": lambda d, product: product(d.x, d.w).log_softmax(1),
    "exp": lambda d, product: product(d.x, d.w).exp(),
    "positive terms": lambda d, product: product(d.x.abs(), d.w.abs()),
    "cancellation": lambda d, product: product(d.x + 3, d.w - d.w.mean(0)),
    "uneven rows": lambda d, product: product(d.x * d.row_scales, d.w),
    "repeated rows": lambda d, product: product(d.x[:2].repeat(16, 1), d.w),
    "masked": masked,
    "deep": deep,
}
SIZES = [(4, 48, 16), (32, 1024, 100), (200, 96, 64)]


@pytest.mark.parametrize("model", MODELS)
def test_fresh_rounding_is_called_rounding(model):
    for seed, size in enumerate(SIZES):
        draw = Draw(seed, *size)
        plain = MODELS[model](draw, torch.matmul)
        for name, (product, expected) in PRODUCTS.items():
            if (model, name) != ("deep", "bf16"):  # 13 layers of it leave too few bits to judge
                assert verdicts(plain, MODELS[model](draw, product)) == {expected}, (name, size)


def batch_norm(y):
    return (y - y.mean(0)) / y.std(0)


def spoiled(y, index, value):
    y = y.clone()
    y[index] = value
    return y


BUGS = {
    "other draws": lambda d, y: d.normal(*y.shape),
    "dropout": lambda d, y: y * (d.normal(*y.shape) > -1.3) / 0.9,
    "batch statistics": lambda d, y: batch_norm(y),
    "unwritten": lambda d, y: spoiled(y, y == y.flatten().sort().values[-3], 0),
    "junk": lambda d, y: spoiled(y, (0, 1), 1e30),
    "border": lambda d, y: spoiled(y, (..., -1), y[..., -2]),
    "rolled": lambda d, y: y.roll(1, 1),
    "negated": lambda d, y: -y,
    "zeros": lambda d, y: y * 0,
    "scaled": lambda d, y: y * 1.01,
    "shifted": lambda d, y: y + 0.01,
}


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("product", ["reordered", "tf32"])
def test_fresh_bugs_are_not_called_rounding(bug, product):
    for seed, size in enumerate([*SIZES, (20_000, 16, 8)]):
        draw = Draw(seed, *size)
        wrong = BUGS[bug](draw, PRODUCTS[product][0](draw.x, draw.w))
        assert verdicts(draw.y, wrong, (1.0, 1e-20)) == {"not-rounding"}, size


@pytest.mark.parametrize("model", ["linear", "relu", "flat sigmoid", "softmax", "positive terms"])
@pytest.mark.parametrize("factor", [1.0002, 0.9995])
def test_a_scale_as_small_as_tf32_is_not_rounding(model, factor):
    for seed, size in enumerate(SIZES):
        a, b = (MODELS[model](Draw(seed, *size), each) for each in (torch.matmul, reordered))
        assert verdicts(a, b * factor) == {"not-rounding"}, size


@pytest.mark.parametrize("terms", [256, 4096, 32768])
def test_a_tensor_cores_drift_toward_zero_is_still_rounding(terms):
    draw = Draw(0, 8, terms, 16)
    x, w = draw.x.abs(), draw.w.abs()
    on_gpu = ulpscope.mma(tf32(x), tf32(w), torch.zeros(8, 16), gpu="h100", format="tf32")

    assert verdicts(x @ w, on_gpu) == {"reduced-precision"}


def test_a_mask_does_not_hide_a_bug():
    draw = Draw(0, 32, 64, 32)
    plain = masked(draw, torch.matmul)

    assert verdicts(plain, spoiled(plain, (20, 3), 7.0)) == {"not-rounding"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_results_that_differ_in_a_few_last_bits(dtype):
    y = Draw(0, 64, 64, 64).y
    a, b = y.to(dtype), (y * (1 + 2e-5)).to(dtype)

    assert verdicts(a, b) == verdicts(a.float(), b.float()) == {"reduced-precision"}


def test_float16_subnormals_lose_bits_by_rounding():
    y = Draw(0, 16, 64, 16).y * 3e-7

    assert verdicts(y, y.half()) == {"reduced-precision"}


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (0.3, 0.30000004, "fp32-rounding"),
        (0.3, 0.3001, "reduced-precision"),
        (0.3, 0.4, "not-rounding"),
        (0.0, 1.0, "not-rounding"),
        ([1.0, 0.0], [1.0, 1e-8], "fp32-rounding"),
        ([1.0, 2.0, 3.0], [1.0, 2.0, 4.0], "not-rounding"),
        ([1.0] * 99 + [0.0], [1.0] * 99 + [1e-8], "fp32-rounding"),
        ([1.0] * 100, [1.0] * 99 + [1.0000001], "fp32-rounding"),
        ([1.0] * 100, [1.0] * 99 + [1.1], "not-rounding"),
        ([0.0] * 100, [0.0] * 99 + [1.0], "not-rounding"),
        (list(map(float, range(256))), [*map(float, range(255)), 254.0], "not-rounding"),
    ],
)
def test_tiny_and_plain_tensors(a, b, expected):
    assert verdicts(torch.tensor(a), torch.tensor(b), (1.0, 1e-20, 1e20)) == {expected}
