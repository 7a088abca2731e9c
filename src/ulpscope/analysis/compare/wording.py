"""A comparison in plain words. Every sentence is plain text, built from the run's own numbers."""

import math
from collections.abc import Iterator

import numpy as np

from ulpscope.analysis.compare.evidence import Element, Flips, lean_of, region_of
from ulpscope.analysis.compare.gaps import FEW, Gaps
from ulpscope.analysis.compare.rules import ROUNDING_LIMIT, Judgement
from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.analysis.verdicts import Verdict
from ulpscope.text import number

TITLES: dict[Verdict, str] = {
    "identical": "Identical",
    "fp32-rounding": "Float32 rounding",
    "reduced-precision": "Reduced precision",
    "not-rounding": "Not rounding",
    "non-finite": "Not finite",
}
# The page of the app that teaches each verdict.
LESSONS: dict[Verdict, str] = {
    "identical": "reduction-order",
    "fp32-rounding": "reduction-order",
    "reduced-precision": "tf32",
    "not-rounding": "other-causes",
    "non-finite": "mantissa",
}


def summary(gaps: Gaps, judgement: Judgement, bits: float | None) -> str:
    size = gaps.gap.size
    printed = gaps.print_error is not None
    match judgement.rule:
        case "equal":
            every = "The one element is" if size == 1 else f"All {size:,} elements are"
            return f"{every} equal{', as far as the printed digits show' if printed else ''}."
        case "non-finite" if not len(gaps.clashes):
            return "Every element is NaN or infinite on both sides, so there is no gap to judge."
        case "non-finite":
            return (
                f"In {len(gaps.clashes):,} of {size:,} places one side is NaN or infinite, and "
                "the other does not match it."
            )
        case "whole":
            return f"Integers are never rounded, yet {gaps.differing:,} of {size:,} differ."
        case "large":
            agreement = f"only about {bits:.0f} bits" if bits and bits >= 1.5 else "a bit at most"
            return f"Typical elements agree to {agreement}, fewer than even BF16 would leave."
        case "outliers":
            count = 0 if judgement.outliers is None else len(judgement.outliers)
            return (
                f"The gap is far larger in {count:,} of {size:,} elements than in the rest, "
                "whereas rounding treats all alike."
            )
        case "trend":
            axis = judgement.trend.axis if judgement.trend else None
            where = "" if axis is None else f" for each index of dimension {axis}"
            return f"One side is the other, scaled or shifted{where}, whereas rounding is noise."
    if printed and judgement.verdict == "fp32-rounding" and not gaps.excess.any():
        return "No gap is larger than printing alone could make it."
    if bits is None:
        return f"Only {gaps.differing:,} of {size:,} elements differ, and by a rounding's worth."
    if judgement.verdict == "fp32-rounding":
        return f"Typical elements agree to about {bits:.0f} bits, as float32 rounding allows."
    return (
        f"Typical elements agree to about {bits:.0f} bits: too few for float32, but what TF32, "
        "FP16 or BF16 would leave."
    )


def evidence(
    gaps: Gaps, judgement: Judgement, worst: tuple[Element, ...], flips: Flips | None
) -> Iterator[str]:
    yield from _non_finite(gaps)
    for name, side, storage in zip("AB", gaps.sides, gaps.storage, strict=True):
        if storage.is_narrow and storage.name != side.dtype:
            yield f"Every value of {name} has only the bits of {storage.name}: it was widened."
        elif storage.is_narrow:
            yield f"{name} is stored as {storage.name}."
    if gaps.sides[0].is_complex:
        yield "Real and imaginary parts count as elements: the last index is 0 or 1 for them."
    if judgement.verdict == "identical":
        if zeros := np.count_nonzero(np.signbit(gaps.a) != np.signbit(gaps.b)):
            yield f"{zeros:,} of the zeros differ in sign, which no comparison of values can see."
        return
    if worst:
        at = worst[0]
        which = "first such place" if len(gaps.clashes) else "worst element"
        yield f"The {which} is {list(at.index)}: {at.a:.9g} in A and {at.b:.9g} in B."
    if len(gaps.clashes):
        if region := region_of(gaps.clashes, gaps.shape):
            yield f"All such places lie {region}."
        return
    if not gaps.differing:
        return
    yield _distribution(gaps)
    yield _place(gaps, judgement)
    yield _direction(gaps)
    if judgement.trend:
        yield f"Undoing the scale and shift leaves {judgement.trend.remainder:.1%} of the gap."
    elif 0 < judgement.to_size < judgement.to_variation / 2 < math.inf:
        yield (
            "The values share an offset, which flatters their agreement. Against how much they "
            f"vary, the typical gap is {number(judgement.to_variation)}; float32 rounding stays "
            f"under {number(FP32_LIMIT)}."
        )
    if flips and flips.count:
        yield (
            f"The argmax along the last dimension flips in {flips.count:,} of {flips.rows:,} "
            f"rows, where the winner led by at most {number(flips.widest_margin)}."
        )
    elif flips:
        yield "The argmax along the last dimension never flips."


def _non_finite(gaps: Gaps) -> Iterator[str]:
    if gaps.finite.all():
        return
    if not len(gaps.clashes):
        count = np.count_nonzero(~gaps.finite)
        yield f"Both sides have the same NaN or infinity in {count:,} places, which are set aside."
        return
    for name, side in zip("AB", gaps.sides, strict=True):
        nans, infinities = np.isnan(side.values).sum(), np.isinf(side.values).sum()
        yield f"{name} has {nans:,} NaN and {infinities:,} infinite values."
    largest = max(
        np.abs(values[np.isfinite(values)], dtype=np.float64).max(initial=0.0)
        for values in (side.values for side in gaps.sides)
    )
    if largest > 65504 and any(storage.name == "float16" for storage in gaps.storage):
        yield f"Finite values reach {number(largest)}, and float16 overflows above 65,504."


def _distribution(gaps: Gaps) -> str:
    nonzero = gaps.gap[gaps.gap > 0]
    median, high = np.quantile(nonzero[:: max(1, len(nonzero) // 2**16)], [0.5, 0.99])
    return (
        f"{gaps.differing:,} of {gaps.gap.size:,} elements differ. The median of those gaps is "
        f"{number(median)}, 99% are within {number(high)}, and the largest is "
        f"{number(gaps.gap.max())}, on values of up to {number(gaps.peak)}."
    )


def _place(gaps: Gaps, judgement: Judgement) -> str:
    marked, subject = judgement.outliers, "The elements that stand out"
    if marked is None:
        marked, subject = np.flatnonzero(gaps.gap > gaps.gap.max() / 8), "The larger gaps"
    if region := region_of(marked, gaps.shape):
        return f"{subject} all lie {region}."
    if len(marked) < FEW:
        return f"{subject} are too few to show whether they sit in one region."
    return f"{subject} do not sit in one region."


def _direction(gaps: Gaps) -> str:
    if lean := lean_of(gaps):
        share, way = lean
        return f"The error is one-sided: A is {way} in {share:.0%} of the elements that differ."
    if gaps.differing < 2 * FEW:
        return "Too few elements differ to show whether the error is one-sided."
    return "The error is not one-sided."


def caveats(gaps: Gaps, judgement: Judgement) -> Iterator[str]:
    """What these two outputs alone cannot settle."""
    verdict, rule = judgement.verdict, judgement.rule
    if rule == "non-finite":
        yield "Outputs cannot show where this arose: ulpscope.diagnose finds the layer."
        return
    if gaps.print_error is not None:
        yield _printing(gaps)
    if rule == "whole":
        yield "If an argmax, a threshold or quantising made these, compare the floats before it."
    elif rule == "large":
        yield (
            "Outputs alone cannot tell a bug from rounding that a deep network, training or "
            "cancellation amplified. ulpscope.diagnose can: it gives each layer identical inputs."
        )
    elif rule == "outliers":
        small = gaps.gap.max() <= ROUNDING_LIMIT * gaps.peak
        yield (
            "Rounding can do this too, if only that part ran in reduced precision."
            if small
            else "Rounding can do this too, if it tipped a threshold, a sort or an argmax."
        )
    elif rule == "trend":
        yield (
            "Look for a different constant, epsilon or normalisation statistic. One that was "
            "only stored in fewer bits would look the same."
        )
    elif verdict == "reduced-precision":
        if not any(storage.is_narrow for storage in gaps.storage):
            yield "Outputs alone cannot tell TF32 from FP16: both keep 10 fraction bits."
        yield (
            "A small bug, or float32 rounding that cancellation or a deep network amplified, can "
            "look the same. If turning TF32 and autocast off closes the gap, it was precision."
        )
    else:
        yield "Agreement does not make either side right: both could share one error."
    if rule != "size":
        return
    if FP32_LIMIT / 3 < judgement.to_variation < FP32_LIMIT * 3:
        yield "This gap lies near the line between float32 rounding and reduced precision."
    if judgement.to_size > ROUNDING_LIMIT / 3:
        yield "This gap lies near the most that rounding explains."
    elif verdict == "reduced-precision" and _gap_swamps_variation(gaps):
        yield "The sides share little but an offset. If the variation matters, treat it as lost."
    if len(gaps.informative) < FEW:
        yield "So few values show the size of the gap, but not its pattern."
    if all(side.dtype == "float64" for side in gaps.sides) and judgement.to_size > 2**-36:
        yield "Both sides are float64, whose own rounding is far smaller than this gap."


def _gap_swamps_variation(gaps: Gaps) -> bool:
    informative = gaps.informative
    spread = np.median(np.abs(informative.common - np.median(informative.common)))
    return len(informative) >= FEW and bool(np.median(informative.gap) > spread / 2)


def _printing(gaps: Gaps) -> str:
    informative = gaps.informative
    print_error, size = (
        float(np.median(informative.print_error)),
        float(np.median(np.abs(informative.common))),
    )
    if print_error > 2**-11 * size:
        hidden = "too coarse to show float32 rounding, or all of TF32's"
    elif print_error > FP32_LIMIT * size:
        hidden = "too coarse to show float32 rounding"
    else:
        hidden = "too coarse to show that the last bits match"
    return (
        f"The printed digits hide gaps under about {number(print_error)}, which was allowed for. "
        f"They are {hidden}. Save the tensors with torch.save to see every bit."
    )
