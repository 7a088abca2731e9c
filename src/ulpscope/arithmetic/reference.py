"""The arithmetic, one number at a time and in exact fractions.

This is the readable definition. The compiled kernels are tested against it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from ulpscope.arithmetic.architectures import TensorCore
from ulpscope.arithmetic.formats import FP32, Format


@dataclass(frozen=True)
class Term:
    """One addend of a tensor-core step, before and after alignment cuts its low bits."""

    exact: float
    exponent: int | None  # None for zero
    kept: float


@dataclass(frozen=True)
class Step:
    """One tensor-core step. `terms` starts with the incoming total, then has each product."""

    terms: tuple[Term, ...]
    top_exponent: int
    quantum: float  # every term is cut to a multiple of this
    kept_sum: float
    result: float


def exponent_of(value: float, format: Format) -> int:
    """The stored exponent of a finite, nonzero value."""
    return max(math.frexp(value)[1] - 1, format.min_exponent)


def trace_step(a: Sequence[float], b: Sequence[float], c: float, core: TensorCore) -> Step:
    """`c + sum(a * b)` as one step computes it. `a` and `b` must be in the core's format.

    Any NaN or infinity gives IEEE's answer, with no terms. Overflow gives infinity, and a
    zero result is always positive.
    """
    pairs = [(float(x), float(y)) for x, y in zip(a, b, strict=True)]
    addends = [float(c), *(x * y for x, y in pairs)]  # float64 holds each product exactly
    if not all(map(math.isfinite, addends)):
        return Step((), 0, math.nan, sum(addends), sum(addends))

    # A product is not normalised: its exponent is the sum of its factors' exponents.
    exponents = [exponent_of(c, FP32) if c else None] + [
        exponent_of(x, core.format) + exponent_of(y, core.format) if x and y else None
        for x, y in pairs
    ]
    top = max([core.lowest_exponent, *(e for e in exponents if e is not None)])
    quantum = 2.0 ** (top - core.kept_bits)
    terms = tuple(
        Term(addend, exponent, math.trunc(addend / quantum) * quantum)
        for addend, exponent in zip(addends, exponents, strict=True)
    )
    kept_sum = math.fsum(term.kept for term in terms)
    result = _to_float32(Fraction(kept_sum), core.result_bits, cut=True)
    return Step(terms, top, quantum, kept_sum, result + 0.0)


def fused_multiply_add(a: float, b: float, c: float) -> float:
    """`a * b + c` on float32 values, rounded once. NaN, infinity and zero follow IEEE 754."""
    a, b, c = float(a), float(b), float(c)
    rough = a * b + c
    if rough == 0 or not math.isfinite(rough):
        return rough
    return _to_float32(Fraction(a) * Fraction(b) + Fraction(c), FP32.fraction_bits, cut=False)


def _to_float32(exact: Fraction, fraction_bits: int, *, cut: bool) -> float:
    if exact == 0:
        return 0.0
    # The denominator is a power of two, so this is the floor of the logarithm.
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    gap = Fraction(2) ** (max(exponent, FP32.min_exponent) - fraction_bits)
    magnitude = float((math.trunc if cut else round)(abs(exact) / gap) * gap)
    return math.copysign(magnitude if magnitude <= FP32.largest else math.inf, exact)
