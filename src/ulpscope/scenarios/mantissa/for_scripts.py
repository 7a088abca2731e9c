"""The lesson's arithmetic in a few self-contained lines, for its standalone scripts to copy."""

import numpy as np


def rounded(x: float, exponent_bits: int, fraction_bits: int, rounding: str) -> float:
    if not np.isfinite(x):
        return x
    top = 2 ** (exponent_bits - 1) - 1
    gap = 2.0 ** (max(int(np.frexp(x)[1]) - 1, 1 - top) - fraction_bits)
    gaps = abs(x) / gap
    size = gap * {"even": round(gaps), "away": int(gaps + 0.5), "truncate": int(gaps)}[rounding]
    largest = (2 - 2.0**-fraction_bits) * 2.0**top
    if size > largest:
        size = largest if rounding == "truncate" else np.inf
    return float(np.copysign(size, x))


def tensor_core_step(a: list[float], b: list[float], total: float, kept_bits: int) -> float:
    """Align every term to the largest, cut it, add, and cut again. For normal numbers only."""
    pairs = [(x, y) for x, y in zip([total, *a], [1.0, *b], strict=True) if x and y]
    top = max(int(np.frexp(x)[1] + np.frexp(y)[1]) - 2 for x, y in pairs)
    quantum = 2.0 ** (top - kept_bits)
    return rounded(sum(int(x * y / quantum) for x, y in pairs) * quantum, 8, 23, "truncate")
