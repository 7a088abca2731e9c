"""Random calls of every operation that is emulated by a rule, the same on every machine."""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = torch.float32, torch.float16, torch.bfloat16
OF_ONE = {
    **{
        name: getattr(torch, name)
        for name in [
            "exp",
            "exp2",
            "expm1",
            "log",
            "log1p",
            "sin",
            "cos",
            "erf",
            "tanh",
            "sigmoid",
            "sqrt",
            "rsqrt",
        ]
    },
    **{
        name: getattr(functional, name)
        for name in [
            "silu",
            "gelu",
            "mish",
            "softplus",
            "elu",
            "selu",
            "leaky_relu",
            "hardswish",
            "hardsigmoid",
        ]
    },
    "gelu tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "reciprocal": torch.reciprocal,
    **{f"power {n}": lambda x, n=n: x**n for n in (2, 3, 0.5, -0.5, -1, -2)},
}
WITH_A_NUMBER = {
    "x / n": lambda x, y, z, n: x / n,
    "n / x": lambda x, y, z, n: n / x,
    "x * n": lambda x, y, z, n: x * n,
    "x + n": lambda x, y, z, n: x + n,
    "x - n": lambda x, y, z, n: x - n,
    "n - x": lambda x, y, z, n: n - x,
    "x ** n": lambda x, y, z, n: x.abs() ** n,
    "n ** x": lambda x, y, z, n: abs(n) ** x,
    "x ** y": lambda x, y, z, n: x**y,
    "x ** 5": lambda x, y, z, n: x**5,
    "integers / n": lambda x, y, z, n: torch.arange(999, device=x.device) / n,
    "add": lambda x, y, z, n: x.add(y, alpha=n),
    "sub": lambda x, y, z, n: x.clone().sub_(y, alpha=n),
    "addcmul": lambda x, y, z, n: x.addcmul(y, z),
    "addcmul n": lambda x, y, z, n: x.addcmul(y, z, value=n),
    "addcdiv": lambda x, y, z, n: x.addcdiv(y, z, value=n),
    "lerp": lambda x, y, z, n: x.lerp(y, abs(n) % 1),
    "softplus": lambda x, y, z, n: functional.softplus(x, abs(n), 5),
    "elu": lambda x, y, z, n: functional.elu(x, n),
    "left to the CPU": lambda x, y, z, n: ((x + y) * z / y - x).clamp(-abs(n), 3).relu().round(),
    "mixed dtypes": lambda x, y, z, n: (x.float() * y + z).to(x.dtype).maximum(y).where(x > n, z),
}
# These are left to the CPU as having one right answer.
SELECTIONS = {
    "relu": torch.relu,
    "relu6": functional.relu6,
    "clamp": lambda x: x.clamp(-0.1, 0.3),
    "extremes": lambda x: x.maximum(x.flip(3)).amin(1),
    "argmax": lambda x: x.round().argmax(3),
    "max_pool2d": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "nearest": lambda x: functional.interpolate(x, scale_factor=1.7),
    "whole numbers": lambda x: torch.stack([x.round(), x.floor(), x.ceil(), x.trunc(), x.sign()]),
    "casts": lambda x: torch.stack([x.half().double(), x.double().bfloat16().double()]),
    "comparisons": lambda x: torch.stack([x > 0.3, x == 0.1, x.isnan(), x <= x.flip(3)]),
    "threshold": lambda x: functional.threshold(x, 0.3, 0.1).masked_fill(x > 5, 0.7).nan_to_num(),
    "four operations": lambda x: torch.stack(
        [f(x, x.flip(3)) for f in (torch.add, torch.sub, torch.mul, torch.div)]
    ),
}


class Case(NamedTuple):
    text: str
    function: Callable
    inputs: list

    def run(self, device="cpu"):
        with torch.no_grad():
            return self.function(*(x if x is None else x.to(device) for x in self.inputs)).cpu()


def digest(tensor):
    """Of the dtype, shape and bits. One NaN is as good as another."""
    values = tensor.detach().cpu().double().contiguous().numpy()
    values = np.where(np.isnan(values), np.nan, values)
    header = f"{tensor.dtype} {[*tensor.shape]}".encode()
    return hashlib.sha256(header + values.tobytes()).hexdigest()[:12]


class Draws:
    def __init__(self, seed):
        self.rng, self.seed = np.random.default_rng(seed), seed
        self.dtype = DTYPES[seed % 3]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, most):
        """Small sizes are as likely as large ones, and round ones are common."""
        size = int(self.rng.integers(1, 1 + min(most, 2 << self.rng.integers(most.bit_length()))))
        step = self.pick(1, 1, 4, 8, 32)
        return size // step * step or size

    def values(self, *shape, scale=4.0, dtype=None):
        u, v = self.rng.random((2, *shape), np.float32)
        values = (u - np.float32(0.45)) * (v + np.float32(0.1)) * np.float32(scale)
        return torch.from_numpy(np.asarray(values)).to(dtype or self.dtype)

    def any_values(self, count):
        """Ordinary values, then large ones, then any bit pattern, then the special values."""
        bits = self.rng.integers(2**32, size=count, dtype=np.uint32).view(np.float32)
        special = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e-40])
        parts = self.values(count, scale=12), self.values(count, scale=400), torch.from_numpy(bits)
        return torch.cat([each.to(self.dtype) for each in (*parts, special)])


def _function(draws):
    name = [*OF_ONE][draws.seed // 3 % len(OF_ONE)]
    return Case(name, OF_ONE[name], [draws.any_values(3000 + draws.size(999))])


def _selection(draws):
    name = [*SELECTIONS][draws.seed // 3 % len(SELECTIONS)]
    return Case(name, SELECTIONS[name], [draws.any_values(1000).view(1, 4, 16, 47)])


def _arithmetic(draws):
    name = [*WITH_A_NUMBER][draws.seed // 3 % len(WITH_A_NUMBER)]
    n, rows, columns = float(draws.rng.uniform(-9, 9)), 20 + draws.size(30), 50 + draws.size(99)
    inputs = [draws.values(columns, rows).T, draws.values(rows, columns), draws.values(columns)]
    return Case(f"{name}, n = {n}", lambda *x: WITH_A_NUMBER[name](*x, n), inputs)


def _sum(draws):
    shape, room = [], draws.pick(5000, 200_000, 3_000_000)
    for _ in range(draws.pick(1, 2, 2, 3, 4)):
        shape.append(max(draws.size(room), draws.size(room)))
        room //= shape[-1]
    draws.rng.shuffle(shape)
    order = draws.pick(*[range(len(shape))] * 2, draws.rng.permutation(len(shape)).tolist())
    axes = [axis for axis in range(len(shape)) if draws.pick(True, False)] or [-1]
    skip = draws.pick(0, 0, 0, 1, 2, 4) % shape[-1]
    name, dtype = draws.pick("sum", "mean"), draws.pick(None, None, None, torch.float32)
    return Case(
        f"{name} of {shape}[..., {skip}:] in order {[*order]} over {axes} to {dtype}",
        lambda x: getattr(x[..., skip:].permute(*order), name)(axes, dtype=dtype),
        [draws.values(*shape, scale=1)],
    )


def _pool(draws):
    x = draws.values(draws.size(3), draws.size(40), 4 + draws.size(30), 4 + draws.size(30))
    x = x.contiguous(memory_format=draws.pick(torch.contiguous_format, torch.channels_last))
    if draws.pick(True, False):
        size = draws.pick((1, 1), (draws.size(8), draws.size(8)), (draws.size(8), draws.size(8)))
        text = f"adaptive {x.shape} {x.stride()} to {size}"
        return Case(text, lambda x: functional.adaptive_avg_pool2d(x, size), [x])
    kernel = draws.pick(2, 3, 5, (2, 3))
    options = kernel, draws.size(3), draws.pick(0, 1), draws.pick(False, True)
    options += draws.pick(False, True), draws.pick(None, None, 7)
    return Case(
        f"{x.shape} {x.stride()} {options}", lambda x: functional.avg_pool2d(x, *options), [x]
    )


def _softmax(draws):
    inner = draws.pick(1, 1, 1, draws.size(200))
    length = max(draws.size(60_000 // inner), draws.size(60_000 // inner))
    x = draws.values(draws.size(5), length, inner, scale=draws.pick(4, 30))
    name, dtype = draws.pick("softmax", "log_softmax"), draws.pick(None, torch.float32)
    return Case(f"{name} {x.shape} to {dtype}", lambda x: getattr(x, name)(1, dtype=dtype), [x])


def _scale_and_bias(draws, size, dtype=None):
    has_scale, has_bias = draws.pick((1, 1), (1, 1), (1, 1), (1, 0), (0, 1), (0, 0))
    return [draws.values(size, dtype=dtype) if has else None for has in (has_scale, has_bias)]


def _layer_norm(draws):
    width, rows = max(draws.size(9000), draws.size(9000)), draws.size(9)
    scale, bias = _scale_and_bias(draws, width)
    skip, eps = draws.pick(0, 0, 0, 0, 1), draws.pick(1e-5, 1e-12)
    x = draws.values(rows * width + skip)
    text = f"{rows}x{width} skip {skip} scale {scale is not None} bias {bias is not None}"

    def rms(x, scale):
        return functional.rms_norm(x[skip:].view(rows, width), (width,), scale, eps)

    def layer(x, *affine):
        return functional.layer_norm(x[skip:].view(rows, width), (width,), *affine, eps)

    if draws.pick(True, False, False):
        eps = draws.pick(eps, None)
        return Case(f"rms {text} eps {eps}", rms, [x, scale])
    return Case(f"layer {text}", layer, [x, scale, bias])


def _image(draws, channels):
    x = draws.values(
        draws.size(5), channels, *(draws.size(24) for _ in range(draws.pick(0, 1, 2, 2, 2, 3)))
    )
    is_last = x.ndim == 4 and draws.pick(True, False, False)
    return x.contiguous(memory_format=torch.channels_last) if is_last else x


def _group_norm(draws):
    groups = draws.size(6)
    x = _image(draws, groups * (1 + draws.size(9)))
    affine = _scale_and_bias(draws, x.shape[1])
    text = f"{x.shape} {x.stride()} in {groups} {[each is not None for each in affine]}"
    return Case(text, lambda x, *affine: functional.group_norm(x, groups, *affine), [x, *affine])


def _batch_norm(draws):
    x, dtype = _image(draws, draws.size(64)), draws.pick(None, torch.float32)
    mean, spread = (draws.values(x.shape[1], dtype=dtype) for _ in range(2))
    affine = _scale_and_bias(draws, x.shape[1], dtype)
    text = f"{x.shape} {x.stride()} {mean.dtype} {[each is not None for each in affine]}"
    return Case(text, functional.batch_norm, [x, mean, spread.abs(), *affine])


def _batch_statistics(draws):
    """Batch norm in training, with the running statistics that it leaves."""
    draws.dtype = torch.float32
    x = draws.values(draws.size(16), draws.size(64), 1 + draws.size(24), draws.size(24))
    inputs = [x, *(draws.values(x.shape[1]).abs() for _ in range(4))]
    momentum = draws.pick(0.1, 0.01, 1 / 3)

    def train(x, mean, variance, *affine):
        mean, variance = mean.clone(), variance.clone()
        output = functional.batch_norm(x, mean, variance, *affine, True, momentum)
        return torch.cat([output.flatten(), mean, variance])

    return Case(f"{x.shape} momentum {momentum}", train, inputs)


def _attention(draws):
    backend = draws.pick(None, None, None, "EFFICIENT_ATTENTION", "FLASH_ATTENTION")
    backend = backend if draws.dtype != torch.float32 else None
    batch, heads, keys = draws.size(2), draws.size(3), max(draws.size(700) for _ in range(3))
    queries = draws.pick(keys, keys, 1, draws.size(200))
    if queries * keys < 3000:
        batch, heads = draws.size(8), draws.size(16)
    width = draws.pick(32, 64, 64, 64, 128, 128, 8 * draws.size(32))
    masking = draws.pick("none", "causal", "flags", "numbers")
    if backend == "FLASH_ATTENTION":
        masking = draws.pick("none", "causal") if queries == keys else "none"
    can_share = draws.dtype != torch.float32 and backend != "EFFICIENT_ATTENTION"
    sharing = draws.pick(1, 1, 3) if can_share else 1
    q = draws.values(batch, queries, heads * sharing, width, scale=6).transpose(1, 2)
    k, v = (draws.values(batch, heads, keys, width, scale=6) for _ in range(2))
    mask = None
    if masking in ("flags", "numbers"):
        shapes = (batch, 1, queries), (1, heads * sharing, queries), (batch, 1, 1), (queries,)
        mask = draws.values(*draws.pick(*shapes), keys)
        mask = mask > -0.3 if masking == "flags" else mask
    options = {"is_causal": masking == "causal", "enable_gqa": sharing > 1}
    options["scale"] = draws.pick(None, None, 0.11)

    trains = draws.pick(False, False, True)

    @torch.enable_grad()
    def attend(*inputs):
        inputs = inputs[0].detach().requires_grad_(trains), *inputs[1:]
        if not backend:
            return functional.scaled_dot_product_attention(*inputs, **options)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return functional.scaled_dot_product_attention(*inputs, **options)

    text = f"{backend} {[*q.shape]} {[*k.shape]} {masking} {options} trains {trains}"
    return Case(text, attend, [q, k, v, mask])


FAMILIES = {
    "function": _function,
    "selection": _selection,
    "arithmetic": _arithmetic,
    "sum": _sum,
    "pool": _pool,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "batch_statistics": _batch_statistics,
    "attention": _attention,
}
