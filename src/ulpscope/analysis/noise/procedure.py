"""`noise`: plain runs, then disturbed ones, and the floor that they give."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulpscope.analysis.align.names import named, separated
from ulpscope.analysis.allowance import checked_precision
from ulpscope.analysis.by_floor import Floor
from ulpscope.analysis.compare.measured import Measured
from ulpscope.analysis.limits import LONGEST_RUN
from ulpscope.analysis.noise import describing
from ulpscope.analysis.noise.disturbing import Disturbance
from ulpscope.analysis.noise.measuring import measure_floors
from ulpscope.analysis.noise.result import Noise
from ulpscope.analysis.noise.subject import Subject
from ulpscope.analysis.past import Past, merged
from ulpscope.analysis.report import setup
from ulpscope.analysis.runs.running import Inputs, announcer, assumptions
from ulpscope.analysis.sides import Side, as_side, mismatch
from ulpscope.analysis.verdicts import Precision, sentences
from ulpscope.devices import threads
from ulpscope.errors import InputError
from ulpscope.steps import Progress, Steps, finish
from ulpscope.traces.events import Trace
from ulpscope.traces.flags import flag_words

_MOST_RUNS = 1000
Sides = dict[str, Side]


def noise(
    fn: Callable[..., Any],
    /,
    *inputs: Any,
    precision: Precision | None = None,
    runs: int = 5,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> Noise:
    """Measure how far rounding alone can move `fn(*inputs, **keyword_inputs)`. It needs no GPU.

    The function runs `runs` times with every rounding disturbed. That covers what any device may
    do under the current flags and dtypes, or else in the format that `precision` names. Keyword
    inputs that are themselves called precision, runs or kwargs go in `kwargs`.

    Whatever a run changes, such as weights, optimizers, generators and flags, is put back.
    Raises `InputError` if the function fails, or if two plain runs differ.
    """
    steps = measure(fn, Inputs(inputs, {**(kwargs or {}), **keyword_inputs}), precision, runs)
    announce = announcer("noise")
    return finish(steps, lambda progress: announce(progress.label))


def measure(
    fn: Callable[..., Any], given: Inputs, precision: Precision | None = None, runs: int = 5
) -> Steps[Noise]:
    if not callable(fn):
        raise InputError(f"fn must be a function or a module, not {type(fn).__name__}")
    if type(runs) is not int or not 2 <= runs <= _MOST_RUNS:
        raise InputError(f"runs must be a whole number from 2 to {_MOST_RUNS:,}, not {runs!r}")
    precision, subject = checked_precision(precision), Subject(fn, given)

    yield Progress(0, "running it plainly, twice")
    output = subject.run()
    sides = {name: side for name, side in _sides_of(output).items() if side.values.size}
    if not sides:
        raise InputError("fn's result is empty: there is nothing to measure")
    _check_repeat(sides, _sides_of(subject.run()))

    other_threads = Trace("CPU", is_emulated=False)

    def run(disturbance: Disturbance, hand_over: Callable[[str, Any], None]) -> None:
        with threads.watched(other_threads):
            result = subject.run(disturbance)
        for name, value in _values_of(result).items():
            hand_over(name, value)

    own_floors, lost_updates = yield from measure_floors(run, precision, runs, sides)
    # What another thread made can't be told from the inputs, so it may be in any tensor.
    unseen = Past(unseen=frozenset(event.name for event in other_threads.events))
    floors = {
        name: replace(floor, past=floor.past | unseen, are_flags_known=False)
        for name, floor in own_floors.items()
    }
    floors |= _with_truths(floors, subject)

    past = merged(floor.past for floor in floors.values())
    left_out = describing.left_out(floors)
    remarks = (
        *describing.remarks(past, lost_updates, is_precision_given=bool(precision)),
        *assumptions(subject.autocast),
    )
    tolerance, test = describing.plain_test(floors)
    return Noise(
        summary=sentences(describing.trust(floors), past.amplification, left_out, *remarks),
        digits=describing.digits_of(floors),
        rtol=tolerance.rtol if tolerance else None,
        atol=tolerance.atol if tolerance else None,
        assert_close=test,
        precision=past.precision,
        grew_in=past.growth.place if past.amplification else None,
        lost_updates=lost_updates,
        undisturbed=tuple(sorted(past.unseen)),
        tensors=tuple(describing.tensor_rows(floors)),
        steps=tuple(describing.step_rows(*floors.values())) if len(floors) == 1 else (),
        notes=tuple(describing.notes(floors, draws_random=subject.draws_random)),
        runs=runs,
        environment=setup({"torch": str(torch.__version__), "device": str(subject.device)}),
        flags=flag_words(),
        output=output,
        measured=Measured(floors, left_out, remarks, is_precision_given=bool(precision)),
    )


def _values_of(output: Any) -> dict[str, Any]:
    return separated([named(output, "fn's result")], measured=())[0].tensors


def _sides_of(output: Any) -> Sides:
    return {name: as_side(value, "fn's result") for name, value in _values_of(output).items()}


def _with_truths(floors: Mapping[str, Floor], subject: Subject) -> dict[str, Floor]:
    """Where a floor may be too low, a run in float64 shows how far off the function itself is."""
    unsure = [
        x for x in floors if floors[x].past.unseen or floors[x].past.longest_sum > LONGEST_RUN
    ]
    try:
        truths = _sides_of(subject.run(in_float64=True)) if unsure else {}
    except InputError:  # not every function has a float64 form
        return {}
    return {
        name: replace(floors[name], truth=truths[name])
        for name in unsure
        if name in truths and not mismatch(truths[name], floors[name].own)
    }


def _check_repeat(first: Sides, second: Sides) -> None:
    for name, side in first.items():
        if name in second and np.array_equal(side.values, second[name].values, equal_nan=True):
            continue
        where = f" in {name!r}" if name else ""
        raise InputError(
            f"two plain runs of fn differ{where}, so its rounding can't be measured. It may keep "
            "state, as in a global variable or a file; or draw from an unseeded generator; or use "
            "atomic adds on a GPU. Pass that state as an input, seed the generator, or run it on "
            "the CPU"
        )
