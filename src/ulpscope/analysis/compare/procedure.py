"""`compare`: pair the tensors, and judge each pair."""

import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulpscope.analysis import doubts
from ulpscope.analysis.align.names import Names, Pair, named, separated
from ulpscope.analysis.allowance import Allowance, checked_precision, precision_of, rounding_gap
from ulpscope.analysis.by_floor import TURN_TF32_OFF, Floor
from ulpscope.analysis.compare import evidence, wording
from ulpscope.analysis.compare.measured import Measured
from ulpscope.analysis.compare.result import Comparison, Step
from ulpscope.analysis.gaps import Gaps, ratio, root_mean_square
from ulpscope.analysis.judge import judge
from ulpscope.analysis.judgement import Judgement
from ulpscope.analysis.limits import FLOORS, STEP, TF32_ROOM
from ulpscope.analysis.measures import log_bins
from ulpscope.analysis.relative import LocalSizes
from ulpscope.analysis.report import setup
from ulpscope.analysis.sides import Side, mismatch
from ulpscope.analysis.tolerance import assert_close, tolerance_for
from ulpscope.analysis.verdicts import Conclusion, Precision, is_fault, severity
from ulpscope.errors import InputError
from ulpscope.nested import tensors_in
from ulpscope.text import counted, quoted_names
from ulpscope.traces.capture import EMULATION
from ulpscope.traces.flags import flag_words

_NO_TOLERANCE = "No tolerance is offered: one that passed this gap would pass unrelated values too."
_MOST_STEPS = 1000  # in a chart


def compare(
    a: Any,
    b: Any,
    reference: Any = None,
    *,
    precision: Precision | None = None,
    scale: float | None = None,
    noise: Any = None,
) -> Comparison:
    """Judge whether two outputs differ by rounding.

    `a` and `b` are tensors, arrays or numbers, on any device, or like dicts, tuples or model
    outputs of them. Their order does not affect the verdict. Given a `reference`, such as a
    float64 run, the result also says which side is closer to it. `precision` is the coarsest
    format that either side computed in. `scale` is the size of the terms that were summed, for
    results that cancel to near zero. `noise`, from `ulpscope.noise`, replaces both with a
    measurement. Raises `InputError` if the sides cannot be compared.
    """
    return compare_with_gaps(a, b, reference, precision=precision, scale=scale, noise=noise)[0]


def compare_with_gaps(
    a: Any,
    b: Any,
    reference: Any = None,
    *,
    precision: Precision | None = None,
    scale: float | None = None,
    noise: Any = None,
) -> tuple[Comparison, Gaps | None]:
    """The comparison, and the gaps of the tensor that decided it, if it has any."""
    allowance = Allowance(checked_precision(precision), _checked_scale(scale))
    measured = _checked_noise(noise, allowance)
    results = [named(a, "a"), named(b, "b")]
    if reference is not None:
        results.append(named(reference, "reference"))
    names = Names(*separated(results, measured.floors if measured else None))
    devices = [sorted({str(x.device) for x in tensors_in(each)}) for each in (a, b)]
    is_on_a_gpu = bool(EMULATION.get() or {*devices[0], *devices[1]} - {"cpu"})

    def rank(name: str) -> tuple[Any, ...]:
        """A tensor that can't be tested decides only if there is no other."""
        return doubts.NOTHING_TO_TEST.step not in parts[name].caveats, parts[name].gravity

    parts: dict[str, Comparison] = {}
    worst, worst_gaps = "", None
    for name in names.names:
        try:
            found, gaps = _compare_pair(names.pair(name), allowance, measured, is_on_a_gpu)
        except InputError as error:
            raise InputError(f"in {name!r}: {error}") if name else error from None
        if found:
            parts[name := str(name)] = found
            if len(parts) == 1 or rank(name) > rank(worst):
                worst, worst_gaps = name, gaps
    if not parts:
        raise InputError("a and b are empty: there is nothing to compare")

    whole = _of_many(parts, worst) if worst else parts[worst]
    sentences = [whole.summary]
    if names.skipped:
        sentences.append(f"Not compared, as they hold no numbers: {quoted_names(names.skipped)}.")
    if measured and whole.certain and not is_fault(whole.verdict):  # a pass says what it can't see
        if any(wording.ONLY_BY_TF32 in part.caveats for part in parts.values()):
            sentences.append(wording.ONLY_BY_TF32)
        sentences.append(measured.left_out)
    places = {f"device_{side}": " and ".join(x) for side, x in zip("ab", devices, strict=True) if x}
    return replace(
        whole,
        summary=" ".join(filter(None, sentences)),
        caveats=whole.caveats + (measured.remarks if measured else ()),
        gap_sizes=tuple(log_bins(worst_gaps.gap)) if worst_gaps and worst_gaps.differing else (),
        environment=setup({"torch": str(torch.__version__), **(places or {"device": "CPU"})}),
        flags=flag_words(),
    ), worst_gaps


def _checked_scale(scale: Any) -> float:
    if scale is None:
        return 0.0
    value = scale.item() if getattr(scale, "ndim", None) == 0 else scale
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"scale must be a positive number, not {scale!r}")
    return float(value)


def _checked_noise(noise: Any, allowance: Allowance) -> Measured | None:
    if noise is None:
        return None
    if not isinstance(measured := getattr(noise, "measured", None), Measured):
        raise InputError(f"noise must be what ulpscope.noise returns, not {type(noise).__name__}")
    if allowance.precision or allowance.scale:
        raise InputError("noise replaces precision and scale: give precision to ulpscope.noise")
    return measured


def _of_many(parts: dict[str, Comparison], worst: str) -> Comparison:
    chosen, count = parts[worst], counted(len(parts), "tensor")
    remarks = [f"That is {worst!r}, the worst of {count}."]
    gravest = max((part.verdict for part in parts.values()), key=severity)
    if len(parts) == 1:
        remarks = []
    elif gravest == "identical":
        remarks = [f"That is {worst!r}, and every other tensor is identical too."]
    elif chosen.verdict == "identical" and chosen.certain:
        summary = "The tensors that can be tested are identical."
        chosen, remarks = replace(chosen, verdict=gravest, summary=summary), []
    if missing := [x for x, part in parts.items() if part.cause == "missing" and x != worst]:
        remarks.append(f"Only one side has {quoted_names(missing)}.")
    faults = (
        f"{name}.{part.first}" if part.first else name
        for name, part in parts.items()
        if is_fault(part.verdict)
    )
    first = next(faults, None)
    if first and first != worst:
        remarks.append(f"The first that rounding can't explain is {first!r}.")
    lines = (x.assert_close or f"# No tolerance fits {name!r}." for name, x in parts.items())
    # One tensor with many steps is the run's story. Otherwise each tensor is a step.
    band = chosen.band if len(chosen.band) > 1 and chosen.first else _one_step_each(parts)
    return replace(
        chosen,
        summary=" ".join([chosen.summary, *remarks]),
        assert_close="\n".join(lines) if chosen.assert_close else None,
        name=worst,
        notes=tuple(dict.fromkeys(note for part in parts.values() for note in part.notes)),
        parts=parts,
        first=first,
        band=band,
    )


def _one_step_each(parts: dict[str, Comparison]) -> tuple[Step, ...]:
    steps = []
    for name, part in parts.items():
        if part.band:
            gaps, allowed = np.array([(step.gap, step.allowed) for step in part.band]).T
            steps.append(Step(name, root_mean_square(gaps), root_mean_square(allowed)))
    return tuple(steps)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _compare_pair(
    pair: Pair, allowance: Allowance, measured: Measured | None, is_on_a_gpu: bool
) -> tuple[Comparison | None, Gaps | None]:
    """There is nothing to say of two empty tensors."""
    if not (pair.a and pair.b):
        summary = f"Only {'A' if pair.a else 'B'} has {pair.name!r}."
        return Comparison("not-rounding", summary, cause="missing"), None
    if why := mismatch(pair.a, pair.b):
        if not pair.name:
            raise InputError(f"a and b {why}")
        return Comparison("not-rounding", f"A and B {why}.", cause="shape"), None
    if not pair.a.values.size:
        return None, None

    closer, against_reference = None, None
    if pair.reference:  # first, so that its copies and the gaps are not in memory together
        closer, against_reference = evidence.closer(pair.a, pair.b, pair.reference, "the reference")
    floor = measured.floor_of(pair.name, pair.a.values.shape) if measured else None
    if floor:
        allowance = Allowance(floor.past.precision)
        gaps = Gaps(*(_as_measured(side, floor) for side in (pair.a, pair.b)))
    else:
        gaps = Gaps(pair.a, pair.b)
    judgement = judge(gaps, allowance, floor)

    bits, worst = wording.bits_of(gaps), evidence.worst_elements(gaps)
    findings = [wording.finding(gaps, judgement, allowance, floor, bits), *wording.left_out(gaps)]
    if first := _first_step(gaps, judgement, floor):
        findings.append(f"The first step that rounding can't explain is {first}.")
    if not closer and floor and floor.truth and _may_be_only_less_exact(judgement):
        closer, against_reference = evidence.closer(pair.a, pair.b, floor.truth, "a float64 run")
        findings.append(against_reference)
    tolerance = tolerance_for(gaps, judgement, allowance.scale)
    caveats = list(wording.caveats(gaps, judgement, floor))
    if judgement.is_cleared and not (tolerance or pair.a.cuts or gaps.masks):
        caveats.append(_NO_TOLERANCE)
    if measured and floor and not is_fault(judgement.verdict) and gaps.differing:
        findings.append(floor.past.amplification)
        if not (is_on_a_gpu or measured.is_precision_given) and _needs_tf32(judgement, allowance):
            caveats.append(wording.ONLY_BY_TF32)
    finding = " ".join(filter(None, findings))
    flips, flips_in_words = evidence.argmax_flips(gaps)
    sentences = (against_reference, *evidence.sentences(gaps, worst), flips_in_words)
    sides = {"A": pair.a, "B": pair.b, "the reference": pair.reference}
    notes = [
        f"In reading {name}: {'; '.join(x.notes)}." for name, x in sides.items() if x and x.notes
    ]
    return Comparison(
        verdict=judgement.verdict,
        summary=Conclusion(judgement.verdict, finding, doubt=judgement.doubt).summary,
        certain=judgement.certain,
        cause=judgement.cause,
        evidence=tuple(filter(None, sentences)),
        caveats=tuple(caveats),
        notes=tuple(notes),
        bits=bits,
        max_abs=float(gaps.gap.max()),
        worst=worst,
        argmax_flips=flips,
        closer=closer,
        rtol=tolerance.rtol if tolerance else None,
        atol=tolerance.atol if tolerance else None,
        assert_close=assert_close((pair.a, pair.b), pair.operands, tolerance)
        if tolerance
        else None,
        first=first,
        band=_band(gaps, floor),
        is_half=gaps.step > STEP["fp32"] or allowance.precision in ("fp16", "bf16"),
    ), gaps


def _as_measured(side: Side, floor: Floor) -> Side:
    """A dtype that is coarser than the floor's format gets no room for its rounding."""
    stored = precision_of(getattr(torch, side.dtype, torch.float64))
    is_coarser = STEP[stored] > max(STEP[floor.past.precision], STEP["fp32"])
    return replace(side, dtype="float32") if is_coarser and not side.is_complex else side


def _may_be_only_less_exact(judgement: Judgement) -> bool:
    """Whether the gap is beyond the floor, and yet is not surely a fault."""
    is_beyond = bool(judgement.floors and judgement.floors.evenly > FLOORS)
    is_about_tf32 = judgement.doubt and judgement.doubt.step == TURN_TF32_OFF
    return is_beyond and not (is_about_tf32 or (judgement.certain and is_fault(judgement.verdict)))


def _needs_tf32(judgement: Judgement, allowance: Allowance) -> bool:
    """Whether a gap that a TF32 floor admits is more than a float32 floor would."""
    if allowance.precision != "tf32" or not judgement.floors:
        return False
    return judgement.floors.evenly > TF32_ROOM and judgement.gap > rounding_gap(STEP["fp32"])


def _first_step(gaps: Gaps, judgement: Judgement, floor: Floor | None) -> str | None:
    """A list of numbers, such as a run's losses, is judged as one tensor, but has steps."""
    if not is_fault(judgement.verdict) or not gaps.shape or gaps.sides[0].form != "list":
        return None
    if floor:
        is_beyond = gaps.gap > FLOORS * floor.values
    else:
        whole = gaps.at(np.arange(gaps.gap.size))
        is_beyond = ratio(gaps.unexplained(whole), LocalSizes(gaps)(whole)) > judgement.allowed
    is_beyond[gaps.clashes] = True
    return str(gaps.position(int(is_beyond.argmax()))[0]) if is_beyond.any() else None


def _band(gaps: Gaps, floor: Floor | None) -> tuple[Step, ...]:
    """The gap and what the floor allows, at each index of the first dimension."""
    if floor is None or gaps.is_whole:
        return ()
    count = gaps.shape[0] if gaps.shape else 1
    gap, values = gaps.gap.reshape(count, -1), floor.values.reshape(count, -1)
    return tuple(
        Step(str(at), root_mean_square(gap[at]), FLOORS * root_mean_square(values[at]))
        for at in range(0, count, math.ceil(count / _MOST_STEPS))
    )
