"""A measured floor in words, and as plain tolerances."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ulpscope.analysis import limits
from ulpscope.analysis.allowance import is_reduced
from ulpscope.analysis.gaps import root_mean_square
from ulpscope.analysis.noise.floors import Floor
from ulpscope.analysis.noise.growth import Growth
from ulpscope.analysis.noise.result import TensorNoise
from ulpscope.analysis.sides import Side, stored_step
from ulpscope.analysis.tolerance import RTOLS, Tolerance, assert_close, round_up
from ulpscope.analysis.verdicts import FORMAT_NAMES, Precision
from ulpscope.nested import accessor_of
from ulpscope.text import counted, number, quoted_names

_MOST_STEPS = 1000  # in a chart


def digits_of(floors: Mapping[str, Floor]) -> float | None:
    relative = [x.relative if x.testable_steps else 1.0 for x in floors.values() if x.relative]
    return round(max(-math.log10(max(relative)), 0.0), 1) if relative else None


def trust(floors: Mapping[str, Floor]) -> str:
    """How many digits can be trusted, where any can."""
    testable = {name: x for name, x in floors.items() if x.testable_steps}
    if not testable:
        return "Nothing can be tested here: rounding alone can move the whole result."
    whole = {name: x for name, x in testable.items() if x.testable_steps == len(x.is_untestable)}
    if (digits := digits_of(whole)) is not None:
        worst = max(whole, key=lambda name: whole[name].relative)
        subject = f"{worst!r}, the least exact tensor," if len(floors) > 1 else "the result"
        return f"About {number(digits)} digits of {subject} can be trusted."
    if any(x.relative for x in testable.values()):
        return "The early steps can be tested."
    return "The result is discrete, and may change only where rounding reaches a tie."


def left_out(floors: Mapping[str, Floor], sides: Mapping[str, Side]) -> str:
    """The parts of a result that a check passes whatever they hold."""
    parts = []
    if names := [name for name, x in floors.items() if not x.testable_steps]:
        parts.append(f"in {quoted_names(names)}")
    for name, floor in floors.items():
        where, count = f" of {name!r}" * bool(name), floor.testable_steps
        if sides[name].is_whole and count and (ties := int(floor.values.sum())):
            parts.append(
                f"at {ties:,} of the {floor.values.size:,} integers{where}, which are at ties"
            )
        elif 0 < count < len(floor.is_untestable):
            parts.append(f"from index {count}{where} on")
        elif count and (rows := int(floor.is_untestable.sum())):
            parts.append(f"at {counted(rows, 'index', 'indices')} of the first dimension{where}")
        elif count and (wild := int(np.isinf(floor.values).sum())):
            parts.append(
                f"in {counted(wild, 'element')}{where} that rounding can make NaN or infinite"
            )
    return (
        f"Nothing can be tested {'; '.join(parts[:4])}: rounding alone can change what is there."
        * bool(parts)
    )


def growth_in_words(growth: Growth, usual: float) -> str:
    """`usual` is the gap of one rounding. One operation is named if it did most of the growing."""
    if growth.factor**2 >= growth.gap / usual:
        return f"Rounding is amplified about {number(growth.factor, 1)} times in {growth.place}."
    return f"Rounding is amplified step by step, most of all in {growth.place}."


def format_in_words(precision: Precision, is_given: bool) -> str:
    if not is_reduced(precision):
        return ""
    if precision != "tf32":
        return f"{FORMAT_NAMES[precision]} sets the floor. To see smaller bugs, run in float32."
    allowed = "as was asked" if is_given else "since PyTorch's flags allow it"
    return (
        f"TF32 sets the floor, {allowed}. To see smaller bugs, turn it off on the GPU with "
        "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False, and pass "
        'precision="fp32" here.'
    )


def tensor_rows(floors: Mapping[str, Floor], sides: Mapping[str, Side]) -> Iterator[TensorNoise]:
    for name, floor in floors.items():
        outcome = f"{digits_of({name: floor})} digits" if floor.relative else "discrete"
        yield _row(
            name,
            floor.values,
            sides[name].values,
            outcome if floor.testable_steps else "can't be tested",
        )


def step_rows(floor: Floor, side: Side) -> Iterator[TensorNoise]:
    count = len(floor.is_untestable) * (bool(side.shape) and not side.is_whole)
    for at in range(0, count, count // _MOST_STEPS + 1):
        yield _row(
            str(at),
            floor.values[at],
            side.values[at],
            "can't be tested" * bool(floor.is_untestable[at]),
        )


def _row(name: str, floor: np.ndarray, values: np.ndarray, outcome: str) -> TensorNoise:
    finite = np.asarray(values, np.float64)[np.isfinite(values)]
    return TensorNoise(
        str(name), root_mean_square(np.asarray(floor)), root_mean_square(finite), outcome
    )


def plain_test(
    floors: Mapping[str, Floor], sides: Mapping[str, Side]
) -> tuple[Tolerance, str] | None:
    """Lines of `assert_close`, one for each tensor, and the loosest of their tolerances."""
    lines, tolerances = [], []
    for name, floor in floors.items():
        side, count = sides[name], floor.testable_steps
        is_cut = count < len(floor.is_untestable) and not side.is_whole
        if not count or not (tolerance := _tolerance(floor, side)):
            lines.append(f"# No tolerance fits {name!r}.")
            continue
        part = accessor_of(name) + f"[:{count}]" * is_cut
        operands = f"actual{part}", f"expected{part}"
        lines.append(assert_close((side, side), operands, tolerance, any_dtype=True))
        tolerances.append(tolerance)
    if not tolerances:
        return None
    return Tolerance(max(x.rtol for x in tolerances), max(x.atol for x in tolerances)), "\n".join(
        lines
    )


def _tolerance(floor: Floor, side: Side) -> Tolerance | None:
    """The pair that covers every element's floor and is least on average."""
    if side.is_whole:
        return None if floor.has_moved else Tolerance(0.0, 0.0)
    values, needed = (np.atleast_1d(x)[: floor.testable_steps] for x in (side.values, floor.values))
    is_finite = np.isfinite(values)
    # The worst of many elements is further out than their overall gap.
    sizes, needed = (
        np.abs(values[is_finite], dtype=np.float64),
        2 * limits.FLOORS * needed[is_finite],
    )
    if not sizes.size or np.isinf(needed).any():
        return None
    middle, least = float(np.median(sizes)), float(needed.min())
    options = (
        Tolerance(rtol, round_up(max(float((needed - rtol * sizes).max()), least)))
        for rtol in RTOLS
        if rtol >= stored_step(side)[0]
    )
    return min(options, key=lambda x: x.atol + x.rtol * middle)
