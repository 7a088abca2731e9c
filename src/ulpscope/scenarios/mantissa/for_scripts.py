"""The lesson's arithmetic in a few self-contained lines, for its standalone scripts to copy."""

import numpy as np


def rounded(x: float, exponent_bits: int, fraction_bits: int, rounding: str) -> float:
    has_infinity = exponent_bits != 4  # E4M3 spends its top exponent on numbers, all but one
    if not np.isfinite(x):
        return x if has_infinity else np.nan
    bias = 2 ** (exponent_bits - 1) - 1
    gap = 2.0 ** (max(int(np.frexp(x)[1]) - 1, 1 - bias) - fraction_bits)
    gaps = abs(x) / gap
    size = gap * {"even": round(gaps), "away": int(gaps + 0.5), "truncate": int(gaps)}[rounding]
    largest = (2 - 2.0**-fraction_bits) * 2.0**bias if has_infinity else 448
    if size > largest:
        size = largest if rounding == "truncate" else np.inf if has_infinity else np.nan
    return float(np.copysign(size, x))


def tensor_core_step(
    a: list[float], b: list[float], total: float, least_exponent: int, kept: int, result_bits: int
) -> float:
    """Align every term to the largest, cut it, add, and cut again."""
    exponents = [
        sum(max(int(np.frexp(factor)[1]) - 1, least_exponent) for factor in (x, y))
        for x, y in zip(a, b, strict=True)
        if x and y
    ]
    quantum = 2.0 ** (max([*exponents, int(np.frexp(total)[1]) - 1 if total else -126]) - kept)
    terms = [total, *(x * y for x, y in zip(a, b, strict=True))]
    return rounded(sum(int(term / quantum) for term in terms) * quantum, 8, result_bits, "truncate")
