"""From the steps of two runs to one answer. `diff` and `diagnose` both end here.

`_CAUSES` is an ordered table of small functions. The first that applies gives the answer, and
nothing changes it afterwards.
"""

from collections.abc import Callable
from dataclasses import replace

from ulpscope.analysis.evidence import Evidence
from ulpscope.analysis.verdicts import (
    FORMAT_NAMES,
    Conclusion,
    Verdict,
    beyond_fp32,
    is_fault,
    sentences,
)
from ulpscope.analysis.walk import Step, layer_title
from ulpscope.text import counted, number


def conclude(found: Evidence) -> Conclusion:
    return next(filter(None, (cause(found) for cause in _CAUSES)), None) or _rounding(found)


def _other_inputs(found: Evidence) -> Conclusion | None:
    if not found.other_inputs:
        return None
    text = f"{found.other_inputs} So no layer can be blamed. Trace both runs on the same inputs."
    return Conclusion("not-rounding", text, cause="inputs")


def _nan(found: Evidence) -> Conclusion | None:
    if not found.nan:
        return None
    if not (start := found.start_of_nan):
        return Conclusion("non-finite", found.nan, cause="nan")
    if start.is_given:
        text = f"{found.nan} It comes from the {'loss' if start.backward else 'input'}."
        return Conclusion("non-finite", text, cause="inputs")
    origin = found.origin_in(start)
    text = f"{found.nan} It starts in {_title(found, start)}"
    text += f", where {origin.words}." if origin else "."
    culprit, steps = start, found.own_steps
    if (fault := found.fault) and steps.index(fault) < steps.index(start):
        culprit, text = fault, f"{text} The runs part before that. {_gap_in_words(found, fault)}"
    cause = "overflow" if origin and origin.is_overflow else "nan"
    return Conclusion("non-finite", text, culprit.author.name, cause)


def _hidden_overflow(found: Evidence) -> Conclusion | None:
    """As when a norm's sum of squares is infinite, and dividing by it gives zeros."""
    if not (step := found.overflow) or not (origin := found.origin_in(step)):
        return None
    text = f"In {_title(found, step)}, {origin.words}. The output stays finite, but is wrong."
    return Conclusion("not-rounding", text, step.author.name, "overflow")


def _training_mode(found: Evidence) -> Conclusion | None:
    if not (step := found.fault) or not (mode := found.facts(step.author).training):
        return None
    text = sentences(_gap_in_words(found, step), mode)
    return Conclusion(step.verdict, text, step.author.name, "training-mode")


def _random_numbers(found: Evidence) -> Conclusion | None:
    if not (step := found.fault) or not found.facts(step.author).drew_random:
        return None
    text = sentences(
        _gap_in_words(found, step), "It draws random numbers: to compare runs, pass them as inputs."
    )
    return Conclusion(step.verdict, text, step.author.name, "random-numbers", step.judgement.doubt)


def _fault_in_a_layer(found: Evidence) -> Conclusion | None:
    """Weights that are known to differ come before what the numbers suggest."""
    if not (step := found.fault) or found.closed_by:
        return None
    facts, pattern = found.facts(step.author), step.judgement.pattern
    reasons = {"weights": facts.weights}
    if pattern:
        reasons[pattern.cause] = pattern.sentence
    reasons["settings"] = facts.settings
    cause = next((name for name, sentence in reasons.items() if sentence), None)
    text = sentences(_gap_in_words(found, step), *reasons.values(), facts.remark)
    doubt = facts.doubt or step.judgement.doubt
    return Conclusion(step.verdict, text, step.author.name, cause, doubt)


def _other_fault(found: Evidence) -> Conclusion | None:
    return found.other_fault


def _atomics(found: Evidence) -> Conclusion | None:
    check = found.failed_check
    if not check or check.cause != "atomics" or beyond_fp32(found.output):
        return None
    doubt = found.blind_spot("fp32-rounding")
    return Conclusion("fp32-rounding", check.finding, cause="atomics", doubt=doubt)


def _failed_check(found: Evidence) -> Conclusion | None:
    """The gap between the runs is rounding, but something else matters more."""
    if not (check := found.failed_check):
        return None
    rest = _rounding(found)
    return replace(rest, cause=rest.cause or check.cause, lead=check.finding)


_CAUSES: tuple[Callable[[Evidence], Conclusion | None], ...] = (
    _other_inputs,
    _nan,
    _hidden_overflow,
    _training_mode,
    _random_numbers,
    _fault_in_a_layer,
    _other_fault,
    _atomics,
    _failed_check,
)


def _rounding(found: Evidence) -> Conclusion:
    """No step is at fault, so the answer says which rounding opened the gap."""
    if step := found.lost_to_half_precision:
        text = f"{_title(found, step)} loses its accuracy to half precision, on both devices."
        return Conclusion("reduced-precision", text, cause="half-precision")

    verdict: Verdict
    cause: str | None
    coarse = found.first_coarse if beyond_fp32(found.output) else None
    if coarse:
        verdict, cause = "reduced-precision", _name_of_rounding(found, coarse)
        kind = (
            "Quantisation" if cause == "quantised" else f"{FORMAT_NAMES[coarse.precision]} rounding"
        )
        text = f"{kind} first shows in {_title(found, coarse)}."
        if not coarse.judgement.gap:
            text = f"The runs differ only by storing results in {FORMAT_NAMES[coarse.precision]}."
    elif not beyond_fp32(found.output):
        verdict, cause, text = found.output, None, "No layer adds more than its rounding explains."
    elif found.closed_by:
        verdict, cause = "reduced-precision", "autocast" if found.closed_by == "autocast" else None
        text = "No one layer stands out, but more precision closes the gap."
    else:
        verdict, cause = "fp32-rounding", "amplified"
        text = "Each layer adds only float32 rounding, and the model amplifies it."

    if step := found.amplifier:
        where = f" in {step.amplified_in}" if step.amplified_in else ""
        grown = f"{_title(found, step)} amplifies its own rounding{where}."
        text, cause = sentences(text if coarse else "", grown), cause or "amplified"
    elif coarse and is_fault(found.output):
        text += " The model amplifies that."

    unsure = next(
        (x for x in found.own_steps if x.judgement.doubt and not is_fault(x.verdict)), None
    )
    if unsure and verdict != "identical" and not found.closed_by:
        judgement = unsure.judgement
        if unsure.amplified_in is None:
            pattern = judgement.pattern.sentence if judgement.pattern else ""
            text, cause = sentences(_gap_in_words(found, unsure), pattern), judgement.cause
        return Conclusion(verdict, text, cause=cause, doubt=judgement.doubt)
    text = sentences("" if verdict == "identical" and not cause else text, _results_in_words(found))
    return Conclusion(verdict, text, cause=cause, doubt=found.blind_spot(verdict))


def _name_of_rounding(found: Evidence, step: Step) -> str:
    if found.facts(step.author).is_quantised:
        return "quantised"
    if found.closed_by == "autocast":
        return "autocast"
    return "tf32" if step.precision == "tf32" else "half-precision"


def _results_in_words(found: Evidence) -> str:
    if found.gap is None:
        return ""
    if found.gap:
        return f"The outputs differ by {number(found.gap)} of their size."
    if found.output == "identical" and any(step.backward for step in found.steps):
        return "The outputs and the gradients are identical."
    return "The outputs are identical."


def _title(found: Evidence, step: Step) -> str:
    return layer_title(found.facts(step.author).kind, *step.author, backward=step.backward)


def _gap_in_words(found: Evidence, step: Step) -> str:
    judgement = step.judgement
    title = _title(found, step).replace("the backward pass", "The backward pass", 1)
    if judgement.cause == "shape":
        return f"{title} gives another shape in each run."
    if step.verdict == "non-finite":
        return f"{title} gives NaN or infinity in one run alone."
    if step.integers:
        return f"{title} gives other integers in {counted(step.integers, 'place')}."
    opens = f"{title} opens a gap of {number(judgement.gap)}"
    if judgement.floors:
        return (
            f"{opens}, which is {number(judgement.floors.evenly)} times its measured noise floor."
        )
    return f"{opens}, where rounding allows {number(judgement.allowed)}."
