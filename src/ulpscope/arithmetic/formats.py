"""Floating-point formats as data, and rounding to them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

# "even" and "away" round to nearest and differ only on ties. "truncate" cuts toward zero.
Rounding = Literal["even", "away", "truncate"]


@dataclass(frozen=True)
class Format:
    """A binary format with subnormals and NaN."""

    name: str
    exponent_bits: int
    fraction_bits: int
    # If not, the top exponent holds numbers too, and only its last bit pattern is NaN.
    has_infinity: bool = True

    @property
    def label(self) -> str:
        return self.name.upper()

    @property
    def bias(self) -> int:
        """What is added to an exponent before it is stored."""
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def max_exponent(self) -> int:
        return self.bias if self.has_infinity else self.bias + 1

    @property
    def min_exponent(self) -> int:
        """The exponent of the least normal number, which subnormals share."""
        return 1 - self.bias

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next number up."""
        return 2.0**-self.fraction_bits

    @property
    def largest(self) -> float:
        steps_below_two = 1 if self.has_infinity else 2
        return (2.0 - steps_below_two * self.epsilon) * 2.0**self.max_exponent


FP32 = Format("fp32", 8, 23)
TF32 = Format("tf32", 8, 10)
FP16 = Format("fp16", 5, 10)
BF16 = Format("bf16", 8, 7)
FORMATS = {format.name: format for format in (FP32, TF32, FP16, BF16)}
E4M3 = Format("e4m3", 4, 3, has_infinity=False)
E5M2 = Format("e5m2", 5, 2)
FP8_FORMATS = {format.name: format for format in (E4M3, E5M2)}


def ulp(values: ArrayLike, format: Format = FP32) -> Doubles:
    """The gap between neighbouring numbers of `format` at each value's magnitude.

    Zero has the gap of the subnormals. The result means nothing for NaN and infinity.
    """
    magnitudes = np.maximum(np.abs(np.asarray(values, np.float64)), 2.0**format.min_exponent)
    return np.asarray(np.ldexp(1.0, np.frexp(magnitudes)[1] - 1 - format.fraction_bits))


def round_to(values: ArrayLike, format: Format, rounding: Rounding = "even") -> Floats:
    """Round once to `format`, and return float32, which holds every such number exactly.

    NaN, infinity and the sign of zero are kept. A value too large for the format becomes
    infinite, or the largest finite number when truncating. A format with no infinity has NaN
    in its place.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        exact = np.asarray(values, np.float64)
        gap = ulp(exact, format)
        gaps = np.abs(exact) / gap
        if rounding == "even":
            whole = np.rint(gaps)
        else:
            whole = np.floor(gaps)
            if rounding == "away":
                whole = whole + (gaps - whole >= 0.5)
        too_large = format.largest if rounding == "truncate" else np.inf
        rounded = np.where(whole * gap > format.largest, too_large, whole * gap)
        result = np.where(np.isfinite(exact), np.copysign(rounded, exact), exact)
        if not format.has_infinity:
            result = np.where(np.isinf(result), np.nan, result)
        return result.astype(np.float32)
