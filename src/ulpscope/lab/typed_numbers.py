"""Numbers as people type them, and floats written so that no two look alike."""

import math
import re
from fractions import Fraction
from typing import Any

import numpy as np

from ulpscope.lab.parameters import ParameterError, without_grouping

_NAMED = {"pi": math.pi, "e": math.e, "inf": math.inf, "infinity": math.inf, "nan": math.nan}
_DECIMAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"


def read_number(name: str, text: str) -> Fraction | float:
    """The exact value of a decimal, a fraction, a power of two or a float32 bit pattern.

    Zeros, which have a sign, and the named constants come back as floats.
    """
    cleaned = without_grouping(text.strip().lower().replace("−", "-").replace("\u2060", ""))
    if (pattern := typed_pattern(cleaned)) is not None:
        return float(np.uint32(pattern).view(np.float32))
    sign = -1 if cleaned.startswith("-") else 1
    unsigned = cleaned[1:] if cleaned.startswith(("+", "-")) else cleaned
    if unsigned in _NAMED:
        return math.copysign(_NAMED[unsigned], sign)
    if match := re.fullmatch(r"2 *(?:\^|\*\*) *(-?[0-9]{1,3})", unsigned):
        size = Fraction(2) ** int(match[1])
    elif match := re.fullmatch(rf"({_DECIMAL})(?: */ *({_DECIMAL}))?", unsigned):
        if not Fraction(match[2] or 1):
            raise ParameterError(f"{{{name}}} divides by zero")
        size = Fraction(match[1]) / Fraction(match[2] or 1)
    else:
        raise ParameterError(
            f"{{{name}}} must be a number such as 0.1, 1e-8, 1/3, 2^24 or 0x3dcccccd, with a point "
            "for decimals",
            typed=text,
        )
    if size and not 1e-300 <= size <= 1e300:
        raise ParameterError(f"{{{name}}} must be 0, or from 1e-300 to 1e300 in size")
    return sign * size if size else math.copysign(0.0, sign)


def typed_pattern(text: str) -> int | None:
    """The float32 bits that `text` spells out in eight hex digits, if it does."""
    return int(text, 16) if re.fullmatch(r"0x[0-9a-f]{8}", text.strip().lower()) else None


def shortest(value: np.floating[Any]) -> str:
    """The fewest digits that pick out `value` in its own precision. Whole numbers are exact."""
    size = abs(float(value))
    if not math.isfinite(size):
        return "NaN" if math.isnan(size) else f"{value}"
    if size.is_integer() and size < 1e15:
        return f"{float(value):,.0f}"
    if 1e-4 <= size < 1e15:
        return np.format_float_positional(value)
    return np.format_float_scientific(value, trim="-", exp_digits=1).replace("e+", "e")
