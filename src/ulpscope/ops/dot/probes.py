"""Inputs made to show what a kernel does."""

from functools import lru_cache

import numpy as np

from ulpscope.arithmetic.formats import FP32, Floats, Format
from ulpscope.ops.dot.geometry import Conv2d, Geometry, Linear
from ulpscope.ops.tensors import Shape

_TIE_SHARE = 0.25
_SMALL_BIAS = 2.0**-12
# Rounding to TF32 turns this into 1. Any float32 algorithm keeps nearly all of the excess.
JUST_OVER_ONE = 1 + 2.0**-12


def revealing_arrays(
    shape: Geometry, dtype: Format, tf32: bool, generator: np.random.Generator, draws: int
) -> tuple[Floats, Floats, Floats]:
    """An input, weight and bias on which different plans give different bits."""

    def draw(sizes: Shape) -> Floats:
        values: Floats = generator.standard_normal(sizes, np.float32)
        if tf32:
            # Only one ordinary value in 8,192 is a tie, too few to show how ties are broken.
            bits, ties = values.view(np.int32), generator.random(sizes, np.float32) < _TIE_SHARE
            np.copyto(bits, bits & ~0x1FFF | 0x1000, where=ties)
        return values

    input = draw((draws * shape.input_shape[0], *shape.input_shape[1:]))
    weight, bias = draw(shape.weight_shape), draw((shape.filters,))
    if dtype != FP32 and type(shape) in (Linear, Conv2d):
        _make_cancel(input.reshape(len(input), shape.groups, shape.channels, -1), weight, generator)
        # A bias as small as that error shows at which point it is added.
        bias[::4] = 0
        bias[2::4] *= _SMALL_BIAS
    return input, weight, bias


@lru_cache(maxsize=2)
def fixed_arrays(shape: Geometry, dtype: Format, tf32: bool) -> tuple[Floats, Floats, Floats]:
    """As `revealing_arrays`, and the same each time. They are shared, so leave them unchanged."""
    return revealing_arrays(shape, dtype, tf32, np.random.default_rng(0), draws=1)


def _make_cancel(input: Floats, weight: Floats, generator: np.random.Generator) -> None:
    """Make every other filter's exact sum zero, so that its output is the rounding error alone.

    Otherwise the last rounding, to half precision, would hide nearly all trace of the order.
    """
    channels = generator.permutation(weight.shape[1])
    half = len(channels) // 2
    first, second = channels[:half], channels[half : 2 * half]
    input *= 2.0 ** generator.integers(-3, 5, (len(channels), 1))
    input[:, :, second] = input[:, :, first]
    if half:
        weight[::2, second] = -weight[::2, first]
        weight[::2, channels[2 * half :]] = 0
