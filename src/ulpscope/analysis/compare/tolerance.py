"""A call of `torch.testing.assert_close` that fits a gap that is rounding."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from ulpscope.analysis.compare.gaps import FEW, Gaps, common_part
from ulpscope.analysis.compare.judgement import Judgement
from ulpscope.analysis.compare.yardsticks import Yardsticks
from ulpscope.analysis.measures import pieces
from ulpscope.analysis.sides import Side

# The relative tolerances that assert_close has for float64, float32, float16 and bfloat16, with
# looser ones between and after them.
_RTOLS = (1e-12, 1e-7, 1.3e-6, 1e-5, 1e-4, 1e-3, 5e-3, 1.6e-2, 0.1, 0.5)
# Other inputs give other gaps, so the tolerance is this many times these. The first that fits wins.
_MARGINS = (4, 2)
# A few values show little of how large a gap can get, and one may be small by luck.
_FEW_MARGIN = 4


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    call: str


def tolerance_for(sticks: Yardsticks, judgement: Judgement) -> Tolerance | None:
    """None unless the gap is surely rounding, and a test can pass it without passing anything."""
    gaps = sticks.gaps
    if not judgement.certain or judgement.verdict in ("not-rounding", "non-finite"):
        return None
    if any(side.cuts for side in gaps.sides):  # the rest of the tensor may need more
        return None
    least = _least_rtol(gaps, judgement)
    if not least:
        return Tolerance(0.0, 0.0, _call(gaps, 0.0, 0.0))
    sample = gaps.informative
    sizes = np.abs(sample.common)
    middle = float(np.median(sizes))
    spread = max(sticks.spread if len(sample) >= FEW else 0.0, sticks.scale) or gaps.peak / 8
    # With other inputs, a value near zero can get the gap that any of the smaller values has here.
    near_zero = float(np.abs(sample.signed)[sizes <= middle].max())
    # Where an offset keeps all values far from zero, the relative tolerance alone may have to do.
    for floor, margin in product(
        (near_zero, 0.0) if middle > 4 * spread else (near_zero,), _MARGINS
    ):
        margin *= _FEW_MARGIN if len(sample) < FEW else 1
        for rtol in (each for each in _RTOLS if least <= each and each * middle < spread):
            # The floor alone may rule this out, which spares a pass over the whole tensor.
            if margin * floor + rtol * middle >= spread:
                break
            atol = _round_up(max(_atol_needed(gaps, margin, rtol), margin * floor))
            if atol + rtol * middle < spread:
                return Tolerance(rtol, atol, _call(gaps, rtol, atol))
    return None


def _atol_needed(gaps: Gaps, margin: float, rtol: float) -> float:
    needed = 0.0
    for piece in pieces(gaps.gap.size):
        over = margin * gaps.gap[piece] - rtol * np.abs(common_part(*gaps.pair(piece)))
        if gaps.print_error is not None:
            over += gaps.print_error[piece]
        needed = max(needed, float(over.max()))
    return needed


def _least_rtol(gaps: Gaps, judgement: Judgement) -> float:
    if judgement.verdict == "reduced-precision":
        coarse = judgement.to_size > 2**-11 or any(each.step > 2**-10 for each in gaps.storage)
        return 1.6e-2 if coarse else 1e-3
    # Loaded as float64, the digits of a float32 give a number a little beside it.
    texts = [
        each.step
        for side, each in zip(gaps.sides, gaps.storage, strict=True)
        if side.form == "text" and not side.is_whole
    ]
    if judgement.verdict == "identical" and not texts:
        return 0.0
    return 1e-12 if judgement.cause == "float64-rounding" else 1.3e-6


def _call(gaps: Gaps, rtol: float, atol: float) -> str:
    first, second = gaps.sides
    options = [f"rtol={rtol:g}", f"atol={atol:g}", "check_device=False"]
    if first.dtype != second.dtype or {first.form, second.form} & {"text", "list"}:
        options.append("check_dtype=False")
    if not gaps.finite.all() and np.isnan(first.values).any():
        options.append("equal_nan=True")
    # assert_close refuses to compare a tensor with an array.
    are_alike = first.form == second.form and first.form in ("tensor", "array")
    a, b = (_operand(name, side, are_alike) for name, side in zip("ab", gaps.sides, strict=True))
    return f"torch.testing.assert_close({a}, {b}, {', '.join(options)})"


def _operand(name: str, side: Side, are_alike: bool) -> str:
    if side.dtype.startswith("float8"):
        return f"{name}.float()"
    if side.form == "list" and side.dtype == "float64":
        return f"torch.as_tensor({name}, dtype=torch.float64)"
    operand = name if are_alike or side.form == "tensor" else f"torch.as_tensor({name})"
    # A table of one row or column may load with or without a dimension of 1.
    is_ambiguous = side.from_table and (len(side.shape) < 2 or 1 in side.shape)
    return f"{operand}.reshape({side.shape})" if is_ambiguous else operand


def _round_up(value: float) -> float:
    """The next number that starts with 1, 2 or 5."""
    if not 0 < value < math.inf:
        return max(value, 0.0)
    power = math.floor(math.log10(value))
    return next(n for lead in (1, 2, 5, 10) if (n := float(f"{lead}e{power}")) >= value)
