"""Moving floats by a few steps, as other roundings of the same numbers would."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope.arithmetic.jit import inner_loop

_MIX_1, _MIX_2 = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)


@inner_loop
def nudge(
    bits: NDArray[Any], fraction: int, infinity: int, reach: float, least: int, seed: int
) -> None:
    """Move each float, in place, up or down by up to `reach` steps, and by at least `least`.

    `bits` views the floats as signed integers, in which neighbouring floats differ by 1.
    `fraction` has a one in each bit of the fraction, and `infinity` in each bit of the exponent.

    The move depends on the value and the seed alone, as real rounding does. So equal values stay
    equal, and ties stay ties. Zero, powers of two, infinity, NaN and the largest number stay
    as they are: they are bounds and masks, and no rounding crosses them.
    """
    scale, shift = np.float32(reach / 2**31), np.float32(least / 2)
    for at in range(len(bits)):
        value = bits[at]
        mixed = np.uint32(
            np.uint32(np.uint32(value) ^ np.uint32(value >> 31 >> 1) ^ np.uint32(seed)) * _MIX_1
        )
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * _MIX_2)
        drawn = np.float32(np.int32(mixed)) * scale
        steps = np.int64(np.rint(drawn + (shift if drawn >= 0 else -shift)))
        magnitude = np.int64(value) & (fraction | infinity)
        is_free = (magnitude & fraction != 0) & (magnitude < infinity - 1)
        stays_finite = (magnitude + steps > 0) & (magnitude + steps < infinity)
        bits[at] = value + (steps if is_free & stays_finite else 0)
