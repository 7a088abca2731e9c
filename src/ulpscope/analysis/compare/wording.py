"""A comparison in plain words. Every sentence is plain text, built from the run's own numbers."""

import math
from collections.abc import Iterator

import numpy as np

from ulpscope.analysis.compare.evidence import Element, Flips, lean_of, region_of
from ulpscope.analysis.compare.gaps import FEW, Gaps
from ulpscope.analysis.compare.judgement import Cause, Doubt, Judgement
from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.analysis.verdicts import Precision, Verdict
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
# The page and preset that teach a cause, where they are not the verdict's.
CAUSE_LESSONS: dict[Cause | None, tuple[str, str]] = {
    "dropout": ("other-causes", "training-mode"),
    "unrelated-draws": ("other-causes", "seeds"),
    "tied-indices": ("other-causes", "near-tie"),
    "near-tie": ("other-causes", "near-tie"),
    "fused-multiply-add": ("other-causes", "fused"),
    "overflow": ("mantissa", "overflow"),
    "rounded-logits": ("mantissa", "lost-half"),
    "cancellation": ("reduction-order", "three-numbers"),
    "root-of-cancellation": ("reduction-order", "three-numbers"),
    "stalled-total": ("reduction-order", "stalled-total"),
}
CANT_TELL = "Can't tell"
# For each doubt: what it is, and what would settle it.
_DOUBTS: dict[Doubt, tuple[str, str]] = {
    "integers": (
        "from integers",
        "Compare the floats that these came from, such as the logits at the first token to differ.",
    ),
    "near-zero": (
        "without the size of the terms",
        "Give the size of the numbers that were summed, as scale.",
    ),
    "few": (
        "from so few values",
        "Compare a larger tensor, such as the one that these values were computed from.",
    ),
    "printing": (
        "from so few printed digits",
        "Save the tensors with torch.save, or print after torch.set_printoptions(precision=9).",
    ),
    "borderline": (
        "whether a gap of this size is rounding",
        "Run both sides in float64: rounding then all but vanishes, and a bug stays.",
    ),
    "uneven": (
        "why the gap is uneven",
        "Run both sides in float64: rounding then all but vanishes, and a bug stays.",
    ),
    "stray": (
        "why a few elements are further apart",
        "Run both sides in float64: rounding then all but vanishes, and a bug stays.",
    ),
    "long-sums": (
        "whether these are very long sums",
        "The values are nearly alike, as sums of very many terms of one sign are, and a float32 "
        "running total of that many can be this far off. Run both sides in float64.",
    ),
    "magnified": (
        "how much the last step magnified the gap",
        "Compare the values before that step, or run both sides in float64.",
    ),
}
_FORMATS = {"fp64": "float64", "fp32": "float32", "tf32": "TF32", "fp16": "FP16", "bf16": "BF16"}


def summary(
    gaps: Gaps, judgement: Judgement, bits: float | None, precision: Precision | None
) -> str:
    finding = _finding(gaps, judgement, bits, precision)
    if any(side.cuts for side in gaps.sides):
        finding += (
            f' That is only a part: the {gaps.gap.size:,} values that show around the "...", '
            "which the indices here count."
        )
    if judgement.doubt:
        return f"{CANT_TELL} {_DOUBTS[judgement.doubt][0]}. {finding}"
    return finding


def _finding(
    gaps: Gaps, judgement: Judgement, bits: float | None, precision: Precision | None
) -> str:
    size = gaps.gap.size
    printed = gaps.print_error is not None
    pattern = judgement.pattern
    if pattern and judgement.rule != "non-finite":
        return pattern.sentence
    agreement = f"about {bits:.0f} bits" if bits and bits >= 1.5 else "a bit at most"
    subject = "Typical elements" if len(gaps.informative) >= FEW else "The furthest values"
    match judgement.rule:
        case "equal":
            every = "The one element is" if size == 1 else f"All {size:,} elements are"
            return f"{every} equal{', as far as the printed digits show' if printed else ''}."
        case "non-finite" if not len(gaps.clashes):
            return "Every element is NaN or infinite on both sides, so there is no gap to judge."
        case "non-finite":
            return (
                f"In {len(gaps.clashes):,} of {size:,} places one side is NaN or infinite, and "
                f"the other does not match it.{' ' + pattern.sentence if pattern else ''}"
            )
        case "whole":
            return f"{gaps.differing:,} of {size:,} differ, which is more than near ties explain."
        case "large" if judgement.doubt == "near-zero":
            return (
                f"The gap is large for these values, but at most {number(gaps.gap.max())}. Far "
                "larger terms that cancel can leave that, and so can a bug."
            )
        case "large":
            allowed = _FORMATS[precision] if precision else "even BF16"
            usually = "" if judgement.certain else " usually"
            offset = ", and much of that is an offset" if _is_flattered(judgement) else ""
            return (
                f"{subject} agree to {agreement}{offset}. The gap is more than {allowed} "
                f"rounding{usually} leaves."
            )
        case "swamped":
            return (
                "The gap is a large part of how much the values vary. Only the offset that they "
                "share makes it look small, and neither side is stored that coarsely."
            )
        case "outliers":
            count = 0 if judgement.outliers is None else len(judgement.outliers)
            return (
                f"For their size, {count:,} of {size:,} elements have a far larger gap than the "
                "rest, whereas rounding treats all alike."
            )
    if printed and judgement.verdict == "fp32-rounding" and not gaps.largest_excess:
        return "No gap is larger than printing alone could make it."
    if judgement.doubt == "stray":
        return "Most agree closely, but those few differ by more than rounding usually leaves."
    if bits is None:
        return f"Only {gaps.differing:,} of {size:,} elements differ, and by a rounding's worth."
    if judgement.doubt == "uneven":
        return f"{subject} agree to {agreement}, but some whole rows agree far better."
    if not judgement.certain:
        return f"{subject} agree to {agreement}. Rounding can leave that, and so can a small bug."
    if judgement.verdict == "fp32-rounding":
        return f"{subject} agree to {agreement}, as float32 rounding allows."
    if precision in ("fp32", "fp64"):
        return f"{subject} agree to {agreement}, as storing the result in half precision allows."
    source = _FORMATS[precision] if precision else "TF32, FP16 or BF16"
    finding = f"{subject} agree to {agreement}: too few for float32, but enough for {source}."
    if precision or any(storage.is_narrow for storage in gaps.storage):
        return finding
    return f"{finding} If neither side used those, it is not rounding."


def _is_flattered(judgement: Judgement) -> bool:
    return 0 < judgement.to_size < judgement.to_variation / 2 < math.inf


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
        which = "first mismatch of NaN or infinity" if len(gaps.clashes) else "worst element"
        yield f"The {which} is {list(at.index)}: {at.a:.9g} in A and {at.b:.9g} in B."
    if len(gaps.clashes):
        if region := region_of(gaps.clashes, gaps.shape):
            yield f"All such mismatches lie {region}."
        return
    if not gaps.differing:
        return
    yield _distribution(gaps)
    yield _place(gaps, judgement)
    yield _direction(gaps)
    if _is_flattered(judgement):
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


def _distribution(gaps: Gaps) -> str:
    nonzero = gaps.gap[gaps.gap > 0]
    median, high = np.quantile(nonzero[:: max(1, len(nonzero) // 2**16)], [0.5, 0.99])
    return (
        f"{gaps.differing:,} of {gaps.gap.size:,} elements differ. The median of those gaps is "
        f"{number(median)}, 99% are within {number(high)}, and the largest is "
        f"{number(gaps.gap.max())}, on values that reach {number(gaps.peak)} on both sides."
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


def caveats(gaps: Gaps, judgement: Judgement, precision: Precision | None) -> Iterator[str]:
    """What these two outputs cannot settle. After a guess, the first says what would settle it."""
    verdict, rule = judgement.verdict, judgement.rule
    if rule == "non-finite":
        yield "Outputs cannot show where this arose: ulpscope.diagnose finds the layer."
        return
    if judgement.doubt:
        advice = _DOUBTS[judgement.doubt][1]
        if precision is None and judgement.doubt in ("borderline", "uneven", "few"):
            advice += " It may be enough to say what both sides computed in, as precision."
        yield advice
    if gaps.print_error is not None:
        yield _printing(gaps)
    if judgement.doubt:
        return
    if judgement.cause in ("scale", "offset"):
        yield (
            "Look for a different constant, epsilon or normalisation statistic. One that was "
            "only stored in fewer bits would look the same."
        )
    elif judgement.cause in ("permuted", "flipped-signs"):
        yield "If the order or the signs are arbitrary, fix them on both sides and compare again."
    elif rule in ("large", "swamped"):
        yield (
            "Rounding can grow this large too, in training, in a very long sum or where terms "
            "cancel. ulpscope.diagnose rules that out: it gives each layer identical inputs."
        )
    elif verdict == "not-rounding" and rule == "outliers":
        yield "Rounding can do this too, if it tipped a threshold, a sort or an argmax."
    elif verdict == "reduced-precision":
        if precision is None and not any(storage.is_narrow for storage in gaps.storage):
            yield (
                "Outputs cannot show whether a side used TF32 or half precision, or which. If you "
                "know what both computed in, say so as precision."
            )
        yield (
            "A bug as small as the rounding, such as a wrong epsilon, would hide in it. If turning "
            "TF32 and half precision off closes the gap, it was precision."
        )
    elif verdict != "not-rounding":
        yield "Agreement does not make either side right: both could share one error."
    are_doubles = all(side.dtype == "float64" for side in gaps.sides)
    if are_doubles and rule == "size" and not judgement.cause and precision is None:
        yield "Both sides are float64, whose own rounding is far smaller than this gap."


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
        f"The printed digits hide gaps under about {number(print_error)} in a typical value. "
        f"They are {hidden}. What they hide in each value was allowed for. "
        "Save the tensors with torch.save to see every bit."
    )
