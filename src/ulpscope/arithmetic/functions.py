"""CUDA's maths functions on float32 arrays, in every bit.

Each reduces its argument, and evaluates a polynomial or asks the special-function unit. The
constants are those of CUDA 13, written as float32 bit patterns. Call these with NumPy's
floating-point warnings off: both sides of each `where` are computed.
"""

from functools import cache
from typing import Any

import numpy as np

from ulpscope.arithmetic import jit
from ulpscope.arithmetic.array_operations import fma, where
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.special_unit import ex2, rcp


@cache
def _constants(patterns: str) -> Floats:
    return np.array([int(word, 16) for word in patterns.split()], np.uint32).view(np.float32)


LOG2_E, _LN_2 = _constants("3FB8AA3B 3F317218")
_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041  # times 2^192


def _polynomial(x: Floats, patterns: str) -> Floats:
    """By Horner's rule, from the highest coefficient."""
    total: Any
    total, *others = _constants(patterns)
    for coefficient in others:
        total = fma(total, x, coefficient)
    return np.asarray(total)


def _power_of_two(exponents: Any) -> Floats:
    return np.asarray((exponents.astype(np.int32) + 127) << 23).view(np.float32)


def _split(x: Floats, least: int) -> tuple[Floats, Floats]:
    """The mantissa, from the number with the bits `least` up to twice that, and the exponent."""
    tiny = x < 2.0**-126
    bits = where(tiny, x * 2**24, x).view(np.int32)
    exponents = (bits - least) >> 23
    return (bits - (exponents << 23)).view(np.float32), (exponents - 24 * tiny).astype(np.float32)


def exp(x: Floats) -> Floats:
    slope, log2_e_rest = _constants("3BBB989D 32A57060")
    share = np.fmin(np.fmax(fma(x, slope, 0.5), 0), 1)
    whole = (np.floor(share * np.float64(252)) - 126).astype(np.float32)
    return ex2(fma(x, log2_e_rest, fma(x, LOG2_E, -whole))) * _power_of_two(whole)


def exp2(x: Floats) -> Floats:
    result, tiny = ex2(x), (x < -126) & (x > -200)
    if tiny.any():  # the unit would flush these to zero
        result[tiny] = np.square(ex2(x[tiny] * np.float32(0.5)))
    return result


def expm1(x: Floats) -> Floats:
    near, ln_2, ln_2_rest = _constants("3ED1EB85 3F317200 35BFBE8E")
    whole = where(abs(x) < near, 0, np.rint(x * LOG2_E))
    rest = fma(-whole, ln_2_rest, fma(-whole, ln_2, x))
    series = fma(
        rest * _polynomial(rest, "3AB5EBE6 3C095663 3D2AABE3 3E2AA9F6 3EFFFFFE"), rest, rest
    )
    scale = ex2(where(whole == 128, 127, whole))
    result = fma(series, scale, scale - 1)
    cases = [x == 0, whole < -25, whole > 128, whole == 128]
    return np.select(cases, [x, -1, np.inf, result * 2], result)


def log(x: Floats) -> Floats:
    mantissa, exponent = _split(x, 0x3F2AAAAB)
    t = mantissa - 1
    series = _polynomial(
        t, "BE055027 3E1039F6 BDF8CDCC 3E0F2955 BE2AD8B9 3E4CED0B BE7FFF22 3EAAAA78 BF000000"
    )
    return where((x > 0) & (x < np.inf), fma(exponent, _LN_2, fma(t * series, t, t)), np.log(x))


def log1p(x: Floats) -> Floats:
    nearest = x + 1
    cut = nearest.view(np.int32) - (nearest - np.float64(1) > x)  # 1 + x, rounded toward zero
    shift = (cut - 0x3F400000) & -0x800000
    t = fma(0.25, (0x40800000 - shift).view(np.float32), -1)
    t += (x.view(np.int32) - shift).view(np.float32)
    series = _polynomial(
        t, "BD39BF78 3DD80012 BE0778E0 3E146475 BE2A68DD 3E4CAF9E BE800042 3EAAAAE6 BF000000"
    )
    result = fma((shift >> 23).astype(np.float32), _LN_2, fma(t * series, t, t))
    return where((x > -1) & (x < np.inf) & (x != 0), result, np.log1p(x))


_TANH_NEAR, _TANH_FAR, _TWO_LOG2_E = _constants("3F19999A 41102CB4 4038AA3B")
_TANH_SERIES = tuple(_constants("3C80F082 BD563CAE 3E085941 BEAAA9ED 0"))


def tanh(x: Floats) -> Floats:
    """A training run spends much of its time here, so its last steps are compiled into one."""
    reciprocals = rcp(ex2(abs(x) * _TWO_LOG2_E) + 1)
    return np.asarray(jit.ufunc(_tanh, "f4(f4, f4)")(x, reciprocals, dtype=np.float32))


def _tanh(x: Any, reciprocal: Any) -> Any:
    series, one = _TANH_SERIES[0], np.float32(1)
    for coefficient in _TANH_SERIES[1:]:
        series = jit.fma(series, x * x, coefficient)
    large = one if abs(x) >= _TANH_FAR else jit.fma(reciprocal, np.float32(-2), one)
    return np.copysign(large, x) if abs(x) >= _TANH_NEAR else jit.fma(series, x, x)


def erf(x: Floats) -> Floats:
    size = abs(x)
    small = _polynomial(x * x, "38B1E96A BA574D20 3BAAD5EA BCDC1BE7 3DE718AF BEC093AC 3E0375D3")
    large = _polynomial(size, "38EB4C3A BAAE005B 3C09919F BD24D99A 3E235519 3F69B4F9 3F210A14")
    large = np.copysign(1 - ex2(fma(large, -size, -size)), x)
    return where(size >= _constants("3F8060FE")[0], large, fma(small, x, x))


def sin(x: Floats, quarter_turns: int = 0) -> Floats:
    """The sine of x plus that many quarter turns."""
    two_over_pi, far, *half_pi = _constants("3F22F983 47CE4780 3FC90FDA 33A22168 27C234C5")
    quarters, rest = np.rint(x * two_over_pi).astype(np.int32), x
    for part in half_pi:
        rest = fma(quarters.astype(np.float32), -part, rest)
    for at in zip(*np.nonzero(abs(x) >= far), strict=True):
        quarters[at], rest[at] = _reduce_exactly(float(x[at]))
    quarters += quarter_turns
    square = rest * rest
    sine = fma(_polynomial(square, "B94D4153 3C0885E4 BE2AAAA8"), fma(square, rest, 0), rest)
    cosine = fma(_polynomial(square, "37CBAC00 BAB607ED 3D2AAABB BEFFFFFF"), square, 1)
    result = where(quarters & 1 > 0, cosine, sine)
    return where(quarters & 2 > 0, 0 - result, result)


def cos(x: Floats) -> Floats:
    return sin(x, quarter_turns=1)


def _reduce_exactly(x: float) -> tuple[int, float]:
    """A large angle as quarter turns and a remainder, of which CUDA keeps 62 fraction bits."""
    if not np.isfinite(x):
        return 0, np.nan
    numerator, denominator = abs(x).as_integer_ratio()
    quarters, fraction = divmod((numerator * _TWO_OVER_PI >> 130) // denominator % 2**64, 2**62)
    if fraction >= 2**61:  # the next quarter turn is nearer
        quarters, fraction = quarters + 1, fraction - 2**62
    sign = -1 if x < 0 else 1
    return sign * quarters, sign * fraction * (np.pi / 2**63)


def power(x: Floats, y: Floats) -> Floats:
    """2^(y · log₂x), with the logarithm and the product each held as a sum of two floats."""
    mantissa, exponent = _split(abs(x), 0x3F3504F3)
    t, inverse = mantissa - 1, rcp(mantissa + 1)
    ratio = (t + t) * inverse
    ratio_rest = inverse * fma(-ratio, t, 2 * (t - ratio))
    series = _polynomial(ratio * ratio, "3A2C32E4 3B52E7DB 3C93BB73 3DF6384F") * (ratio * ratio)
    head = fma(ratio, LOG2_E, exponent)
    tail = fma(ratio_rest, LOG2_E, fma(ratio, LOG2_E, exponent - head))
    tail = fma(ratio, _constants("32A55E34")[0], tail)
    tail = fma(series, ratio, fma(series * 3, ratio_rest, tail))
    logarithm = head + tail
    product = logarithm * y
    product_rest = fma(tail - (logarithm - head), y, fma(logarithm, y, -product))
    whole = np.rint(product)
    fraction = product_rest + (product - whole)
    size = _polynomial(fraction, "391FCB8E 3AAF85ED 3C1D9856 3D6357BB 3E75FDEC 3F317218 3F800000")
    size = np.ldexp(size, np.clip(whole, -200, 200).astype(np.int32))
    size = where(abs(product) > 152, where(product < 0, 0, np.float32(np.inf)), size)
    is_ordinary = np.isfinite(x) & np.isfinite(y) & (x != 0) & (y != 0)
    # The C standard fixes the other cases, and the sign, which is NaN for a negative x's root.
    return where(is_ordinary, size * np.power(np.sign(x), y), np.power(x, y))
