"""Inputs that are hard in different ways, and a strict way to compare outputs."""

import numpy as np

KINDS = ("ordinary", "ties", "wide", "cancelling", "subnormal", "huge", "non-finite", "zeros")


def draw(kind, rng, *shape):
    values = rng.standard_normal(shape, np.float32)
    if kind == "ties":
        return (values.view(np.int32) & ~0x1FFF | 0x1000).view(np.float32)
    if kind == "cancelling":
        return np.sign(values) * (1 + rng.integers(0, 3, shape) * np.float32(2**-10)).astype("f")
    if kind == "zeros":
        return np.where(rng.random(shape) < 0.8, np.copysign(np.float32(0), values), values)
    if kind == "non-finite":
        special = rng.choice(np.float32([np.inf, -np.inf, np.nan, 0]), shape)
        return np.where(rng.random(shape) < 0.02, special, values)
    low, high = {"wide": (-24, 12), "subnormal": (-80, -60), "huge": (58, 65)}.get(kind, (0, 1))
    return np.ldexp(values, rng.integers(low, high, shape))


def bits(values):
    """Signed zeros differ, and all NaNs are one."""
    values = np.asarray(values, np.float32)
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32).tolist()
