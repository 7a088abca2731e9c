"""Gaps that look like a bug, but come from a format: its limits, or its rounding magnified."""

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.compare.gaps import FEW, Gaps
from ulpscope.analysis.compare.judgement import Judgement, Pattern
from ulpscope.analysis.compare.yardsticks import Yardsticks
from ulpscope.analysis.measures import FP32_LIMIT, pieces
from ulpscope.analysis.sides import Doubles
from ulpscope.arithmetic.formats import FP16
from ulpscope.text import number

_PROBED_ROWS = 16
UNSEEN_LOGITS = Pattern(
    "rounded-logits",
    "These come from a softmax, which hides how large the logits were. Rounding large logits can "
    "leave this gap, and so can a bug.",
)
CANCELLATION = Pattern(
    "cancellation",
    "The values lie on a coarse grid, like what is left when larger terms cancel. They may be zero "
    "in exact arithmetic.",
)


def overflow(gaps: Gaps) -> Pattern | None:
    """Whether one side is not finite where the other is too large for the format."""
    a, b = (side.values.flat[gaps.clashes] for side in gaps.sides)
    for name, values, other in (("A", a, b), ("B", b, a)):
        is_met = np.isfinite(other) & (np.isnan(values) | ((values > 0) == (other > 0)))
        met = other[is_met]
        largest = max(float(met.max(initial=0)), -float(met.min(initial=0)))
        # An overflow inside a sum leaves NaN, and the total may end up a little under the limit.
        if largest > FP16.largest / 2:
            limit = "float16 ends at 65,504" if largest < 1e30 else "float32 ends at 3.4e38"
            sentence = f"{name} probably overflowed: values reach {number(largest)}, and {limit}."
            return Pattern("overflow", sentence)
    return None


def fused_residue(gaps: Gaps) -> Pattern | None:
    """Whether one side is zero, and the other is `x * y - x * y` with one product fused."""
    sides = (gaps.sample.a, gaps.sample.b)
    for values, other, storage in zip(sides, sides[::-1], gaps.storage, strict=True):
        bits = _significant_bits(values[values != 0])
        if other.any() or len(bits) < FEW / 2:
            continue
        # A product's rounding error is at most half a step, so it never needs the very last bit.
        for full in (storage.bits, min(storage.bits, 24)):
            if bits.max() < full and np.median(bits) >= full - 5:
                return Pattern(
                    "fused-multiply-add",
                    "One side is exactly zero, and the other looks like the rounding error of a "
                    "product, which a fused multiply-add keeps.",
                )
    return None


def remainders(gaps: Gaps) -> list[bool]:
    """For each side that looks like what is left after larger numbers cancelled: whether strongly.

    Such remainders have either sign, and lie on the coarse grid of those larger numbers. A grid
    that is no power of two is a weak sign, since rounding to a few decimals makes one too.
    """
    sides, found = (gaps.sample.a, gaps.sample.b), []
    for values, other, storage in zip(sides, sides[::-1], gaps.storage, strict=True):
        values = values[values != 0]
        if len(values) < FEW / 2 or min(np.mean(values > 0), np.mean(values < 0)) < 1 / 16:
            continue
        if np.median(np.abs(other)) > 16 * np.median(np.abs(values)):
            continue
        # A float64 may be a widened float32, whose 24 bits are not few.
        if np.median(_significant_bits(values)) <= min(storage.bits, 24) * 5 / 8:
            found.append(True)
        elif not storage.is_narrow and gaps.print_error is None and _share_a_step(values[:32]):
            found.append(False)
    return found


def _share_a_step(values: Doubles) -> bool:
    """Whether most values are small multiples of one number. A mean's step is no power of two."""
    sizes = np.sort(np.abs(values))
    multiples = np.arange(1, 1025)[:, None] * (sizes / sizes[len(sizes) // 2])
    is_whole = np.abs(multiples - np.rint(multiples)) < np.minimum(2.0**-21 * multiples, 1 / 256)
    return bool(is_whole.mean(axis=1).max() > 2 / 3)


def _significant_bits(values: Doubles) -> NDArray[np.int32]:
    significands = np.ldexp(np.abs(np.frexp(values)[0]), 53).astype(np.int64)
    return np.asarray(54 - np.frexp(significands & -significands)[1])


def stalled_total(gaps: Gaps) -> Pattern | None:
    """A total stops growing once each term is under half its step, whatever the terms are."""
    sides = (gaps.sample.a, gaps.sample.b)
    for name, low, high in zip("AB", sides, sides[::-1], strict=True):
        if not low[0] or np.ptp(low) or not (high / low[0] > 1).all():
            continue
        is_power_of_two = abs(np.frexp(low[0])[0]) == 0.5 and abs(low[0]) >= 256
        if is_power_of_two or np.ptp(high):
            return Pattern(
                "stalled-total",
                f"{name} is constant and the smaller side, like a float32 total that stalled: from "
                "16,777,216 on, adding 1 changes nothing. Half precision stalls far sooner.",
            )
    return None


def may_be_long_sums(sticks: Yardsticks, judgement: Judgement) -> bool:
    """Whether a gap that passed for a sure fault is within a float32 running total's error.

    Sums of n like terms of one sign vary by about 1/sqrt(n) of their size, which gives n away.
    Each addition rounds by up to u of the total. That leaves noise of under sqrt(n) u, and a drift
    of under (n u)^2, as ever more terms are too small to count.
    """
    is_about_size = judgement.rule in ("large", "swamped") or judgement.cause in ("scale", "offset")
    sample = sticks.gaps.informative
    if not (judgement.certain and is_about_size) or sticks.is_narrow or len(sample) < FEW:
        return False
    size, drift = np.median(np.abs(sample.common)), np.median(sample.signed)
    # Values that are all equal give no n, and a total that lost much of itself has stalled.
    if not sticks.spread or abs(drift) > size / 8:
        return False
    root_n, u = size / sticks.spread, 2.0**-24
    noise = root_n * u / 2
    is_quiet = np.median(np.abs(sample.signed - drift)) / size <= noise
    return bool(is_quiet and abs(drift) / size <= noise + (root_n**2 * u / 2) ** 2)


def root_of_cancellation(sticks: Yardsticks, outliers: NDArray[np.intp]) -> Pattern | None:
    """A square root turns a remainder of 1e-6 into 1e-3. The squares show the gap as it was."""
    gaps = sticks.gaps
    if min(gaps.a.min(), gaps.b.min()) < 0 or 2 * len(outliers) > gaps.gap.size:
        return None
    typical = np.median(gaps.informative.common)
    # Off the diagonal there is less to go by, so the squares must agree more closely.
    limit = FP32_LIMIT * (64 if is_on_the_diagonal(gaps, outliers) else 1)
    if not max(gaps.a[outliers].max(), gaps.b[outliers].max()) <= np.sqrt(limit) * typical:
        return None
    return Pattern(
        "root-of-cancellation",
        "Only values near zero stand out, and their squares agree. A square root magnifies what "
        "cancellation leaves, as on the diagonal of torch.cdist.",
    )


def is_on_the_diagonal(gaps: Gaps, index: NDArray[np.intp]) -> bool:
    if len(gaps.shape) < 2:
        return False
    places = (np.unravel_index(index[piece], gaps.shape) for piece in pieces(len(index)))
    return len(index) > 1 and all((rows == columns).all() for *_, rows, columns in places)


def log_probabilities(gaps: Gaps) -> tuple[Doubles, Doubles] | None:
    """Some rows' logarithms, if each side's rows are probabilities or log-probabilities."""
    if gaps.width < 2:
        return None
    height = gaps.gap.size // gaps.width
    rows = slice(0, height, max(1, height // _PROBED_ROWS))
    a, b = (np.array(s.values.reshape(height, -1)[rows], np.float64) for s in gaps.sides)
    if all(x.min() >= 0 and np.allclose(x.sum(-1), 1, atol=1 / 64) for x in (a, b)):
        return np.log(a, out=a), np.log(b, out=b)
    if all(x.max() <= 0 and np.allclose(np.exp(x).sum(-1), 1, atol=1 / 64) for x in (a, b)):
        return a, b
    return None


def rounded_logits(logs: tuple[Doubles, Doubles]) -> tuple[Pattern, float] | None:
    """Softmax keeps the differences between logits, so a grid that they lay on shows in the logs.

    The number returned is the largest gap between the logits, in steps of that grid. To save
    memory, this overwrites `logs`.
    """
    a, b = logs
    # Below this, a probability is subnormal in float32 and has lost its bits.
    is_known = (a > -87) & (b > -87)
    rows = np.count_nonzero(is_known, axis=1) >= FEW
    is_known &= rows[:, None]
    if np.count_nonzero(is_known) < 2 * FEW:
        return None
    a[~is_known] = b[~is_known] = np.nan
    step = max(_grid_of(a), _grid_of(b))
    if not step:
        return None
    a -= b
    widest = float((np.fmax.reduce(a, axis=1) - np.fmin.reduce(a, axis=1))[rows].max()) / 2
    sentence = (
        f"These are probabilities of logits that one side rounded to steps of {step:g}. A softmax "
        "turns a logit's absolute error into a relative one."
    )
    return Pattern("rounded-logits", sentence), widest / step


def _grid_of(logs: Doubles) -> float:
    """The largest power of two that most differences within a row are multiples of, or 0."""
    for step in 2.0 ** np.arange(1, -9, -1):
        fitting = total = 0
        seen = np.empty(0)
        for piece in pieces(logs.shape[1] - 1):
            steps = (logs[:, 1:][:, piece] - logs[:, :-1][:, piece]) / step
            multiples = np.rint(steps)
            on_grid = np.abs(steps - multiples) < 1 / 16
            fitting += int(np.count_nonzero(on_grid))
            total += int(np.count_nonzero(~np.isnan(steps)))
            if len(seen) < FEW / 2:
                seen = np.union1d(seen, multiples[on_grid])
        if len(seen) >= FEW / 2 and fitting > 0.8 * total:
            return float(step)
    return 0.0
