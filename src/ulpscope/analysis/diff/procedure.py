"""`diff`: from two traces to a report."""

import os
from collections.abc import Iterator, Mapping

from ulpscope.analysis.diff.conclusion import conclude
from ulpscope.analysis.diff.findings import LayerGap, Run
from ulpscope.analysis.diff.matching import ROOT
from ulpscope.analysis.diff.pairing import Pairing
from ulpscope.analysis.diff.report import DiffReport
from ulpscope.analysis.diff.setups import differences
from ulpscope.analysis.diff.walk import Step, Walk
from ulpscope.analysis.measures import ratio
from ulpscope.analysis.runs.files import ModelTrace, load_trace
from ulpscope.analysis.runs.running import listed_layers
from ulpscope.analysis.verdicts import beyond_fp32, severity
from ulpscope.errors import InputError
from ulpscope.text import counted
from ulpscope.traces.events import ModuleCall

TraceOrPath = ModelTrace | str | os.PathLike[str]


def diff(a: TraceOrPath, b: TraceOrPath, *, names: Mapping[str, str] | None = None) -> DiffReport:
    """Find the first layer whose gap between two runs is not rounding.

    `a` and `b` come from `ulpscope.trace`, or are the paths of saved traces. Modules are matched
    by name, or else by order and shape. `names` maps A's names to B's, where that goes wrong.
    """
    is_map = isinstance(names, Mapping) and all(
        isinstance(x, str) for x in (*names, *names.values())
    )
    if names is not None and not is_map:
        raise InputError("names must be a dict from the names of A's modules to those of B's")
    return _compared(_opened(a, "a"), _opened(b, "b"), names or {})


def _opened(given: object, name: str) -> ModelTrace:
    if isinstance(given, ModelTrace):
        return given
    if isinstance(given, str | os.PathLike):
        return load_trace(given)
    raise InputError(f"{name} must be a trace or a saved trace's path, not {type(given).__name__}")


def _compared(a: ModelTrace, b: ModelTrace, names: Mapping[str, str]) -> DiffReport:
    pairing = Pairing(a, b, names)
    walk = Walk(pairing)
    walk.forward()
    if not walk.steps:
        raise InputError(
            "the two traces have nothing in common: no module's output has the same shape in both. "
            "Trace both on the same input, or one on a part of the other's batch"
        )
    if not (why_no_gradients := _why_no_gradients(pairing)) and a.contents.loss:
        walk.backward()
    layers = _layers(pairing, walk.steps)
    found = conclude(walk, layers)
    first = next((layer for layer in layers if beyond_fp32(layer.verdict)), None)
    wholes = (whole for trace in (a, b) for whole in trace.contents.wholes.values())
    sampled = any(whole.is_sampled for whole in wholes)
    return DiffReport(
        verdict=found.verdict,
        certain=found.certain,
        cause=found.cause,
        summary=found.summary,
        first_layer=first.name if first else None,
        culprit=found.culprit,
        gap=pairing.output_gap,
        differences=tuple(differences(pairing)),
        layers=layers,
        only_in_a=pairing.unmatched(0),
        only_in_b=pairing.unmatched(1),
        sampled=sampled,
        notes=tuple(filter(None, (why_no_gradients, *_notes(walk, sampled)))),
        a=_run(a),
        b=_run(b),
    )


def _run(trace: ModelTrace) -> Run:
    contents = trace.contents
    return Run(contents.model, contents.device, contents.source, contents.environment)


def _why_no_gradients(pairing: Pairing) -> str | None:
    a, b = pairing.a.contents.loss, pairing.b.contents.loss
    if not (a or b):
        return "Only the forward pass was compared. To add gradients, trace with backward=True."
    if not (a and b):
        return f"Gradients were not compared: only {'A' if a else 'B'} has them."
    if pairing.overlap.description:
        return "Gradients were not compared: those of a part of a batch are not the batch's."
    if a != b:
        return f"Gradients were not compared: A's are of {a}, and B's of {b}."
    return None


def _layers(pairing: Pairing, steps: list[Step]) -> tuple[LayerGap, ...]:
    """A row for each call and direction, in the order that they finish."""
    own: dict[tuple[ModuleCall, bool], list[tuple[int, Step]]] = {}
    for time, step in enumerate(steps):
        is_container = step.author in pairing.calls[0].containers
        if step.is_new or step.is_suspect or not is_container:
            own.setdefault((step.author, step.backward), []).append((time, step))
    rows = []
    for (call, backward), timed in own.items():
        suspects = [each for each in timed if each[1].is_suspect]
        # A parent's fault comes before the errors of the children that it then calls.
        time, step = suspects[0] if suspects else (timed[-1][0], _gravest(timed))
        layer = LayerGap(
            name=call.name,
            name_in_b=pairing.pairs[call].name,
            kind=pairing.facts(call)[0].kind,
            call=call.number,
            backward=backward,
            verdict=step.verdict,
            gap=step.gap,
            inherited=step.inherited,
            allowed=step.allowed,
            precision=step.precision,
            spread=step.found.spread,
        )
        rows.append((time, layer))
    return tuple(layer for _, layer in sorted(rows, key=lambda row: row[0]))


def _gravest(timed: list[tuple[int, Step]]) -> Step:
    def gravity(step: Step) -> tuple[bool, int, float]:
        return not step.excuse, severity(step.verdict), ratio(step.gap, step.allowed)

    return max((step for _, step in timed), key=gravity)


_EXCUSES = {
    "cancelled": "Both sides are zero but for rounding, and so can't be compared, in {}.",
    "tie": "Rounding tipped a few elements over a threshold or a tie in {}.",
    "healed": "The runs differ in {}, but agree again afterwards, so that is no fault.",
}


def _notes(walk: Walk, sampled: bool) -> Iterator[str]:
    pairing = walk.pairing
    if sampled:
        yield (
            "Large tensors were sampled, at the same places in both runs, to fit the traces' size "
            "budget. A fault in a few elements may be missed, or be placed too late."
        )
    for excuse, sentence in _EXCUSES.items():
        if names := [step.author.name for step in walk.steps if step.excuse == excuse]:
            yield sentence.format(listed_layers(names))
    if pairing.by_order:
        count = counted(len(pairing.by_order), "call")
        yield f"The names differ, so {count} were matched by weights, order and shape."
    if pairing.exits[ROOT].tensors and pairing.unmatched(0) + pairing.unmatched(1):
        yield "A module with no match counts as part of the code of the module that calls it."
    for side, trace in (("A", pairing.a), ("B", pairing.b)):
        contents = trace.contents
        if closed := {
            name: x.hidden_layers for name, x in contents.modules.items() if x.hidden_layers
        }:
            yield (
                f"In {side}, compiled code hides {counted(sum(closed.values()), 'layer')} inside "
                f"{listed_layers(closed)}: to look inside would change what the compiler fuses. "
                "Compile each block by itself to see between them."
            )
        if contents.real_tokens and side == "A":
            yield "Values at padding were left out, as the mask marks it."
        if contents.guessed:
            yield f"{side} is emulated. A GPU may differ in {listed_layers(contents.guessed)}."
