"""From the judged gaps to one verdict, its cause, and how sure it is."""

import math
from dataclasses import replace

from torch import Tensor

from ulpscope.analysis.compare import compare
from ulpscope.analysis.diff.findings import LayerGap
from ulpscope.analysis.diff.gaps import without_masks
from ulpscope.analysis.diff.matching import ROOT
from ulpscope.analysis.diff.pairing import Pairing
from ulpscope.analysis.diff.setups import (
    OTHER_VALUES,
    is_same_input,
    is_set_up_otherwise,
    weight_difference,
)
from ulpscope.analysis.diff.walk import Step, Walk
from ulpscope.analysis.runs.running import Conclusion, listed_layers
from ulpscope.analysis.verdicts import Verdict
from ulpscope.text import number

_FORMATS = {"fp64": "float64", "fp32": "float32", "tf32": "TF32", "fp16": "FP16", "bf16": "BF16"}
# With no cause in sight, a gap must be this many times its allowance to be a fault for certain.
_BEYOND_DOUBT = 4
_STEEPEST = 128  # and this many times the gap before it
# Once the runs are this far apart, rounding could explain any further gap.
_SWAMPED = 1 / 4
_MOST_ELEMENTS = 2**21
# What `compare` may see in a gap, and that rounding does not do.
_PATTERNS = {
    "transposed": "One side is the other, transposed.",
    "shifted": "One side is the other, shifted along an axis.",
    "permuted": "Both sides hold the same values in another order.",
    "flipped-signs": "Whole columns have the opposite sign.",
    "dropout": "One side looks like the other after dropout.",
    "scale": "One side is the other, scaled.",
    "offset": "One side is the other plus an offset.",
    "another-formula": "The gap is a smooth function of the value, as from another formula.",
    "overflow": "One side has overflowed.",
}


def conclude(walk: Walk, layers: tuple[LayerGap, ...]) -> Conclusion:
    pairing = walk.pairing
    start = pairing.moments[0]
    has_part = bool(start.tensors) or not (start.a.tensors and start.b.tensors)
    if not has_part or not all(is_same_input(pairing, keys) for keys in start.tensors):
        if all(step.verdict == "identical" for step in walk.steps):
            return _rounding(walk, layers)
        summary = "The inputs differ, so no layer can be blamed. Trace both runs on the same input."
        return Conclusion("not-rounding", summary, cause="inputs")
    suspect = next((step for step in walk.steps if step.is_suspect), None)
    if not suspect or suspect.backward:
        cut = _cut_graph(pairing, suspect) if walk.has_gradients else None
        if found := _non_finite(pairing, suspect) or cut:
            return found
    if suspect:
        row = (suspect.author.name, suspect.author.number, suspect.backward)
        return _fault(walk, suspect, next(x for x in layers if (x.name, x.call, x.backward) == row))
    return _rounding(walk, layers)


def _fault(walk: Walk, step: Step, layer: LayerGap) -> Conclusion:
    clashes = step.found.clashes
    title = layer.title[0].upper() + layer.title[1:]
    summary = (
        f"{title} opens a gap of {number(step.gap)}, where the gap before it and "
        f"{_FORMATS[step.precision]} rounding allow {number(step.allowed)}."
    )
    if step.gap <= step.allowed:
        summary = f"{title} widens the gap from {number(step.inherited)} to {number(step.gap)}."
    if clashes:
        summary = f"{title} gives NaN or infinity in one run alone."
    elif step.found.is_whole:
        summary = f"{title} gives other integers in {step.found.differing:,} places."
    cause, sentences = _cause(walk, step)
    verdict: Verdict = "non-finite" if clashes else "not-rounding"
    found = Conclusion(verdict, " ".join([summary, *sentences]), layer.name, cause)
    # A layer's printed settings may differ harmlessly, as dim=-1 and dim=2 do.
    if clashes or cause not in (None, "settings"):
        return found
    doubt = _doubt_of_fault(walk, step)
    return found.doubted(doubt) if doubt else found


def _doubt_of_fault(walk: Walk, step: Step) -> str | None:
    pairing = walk.pairing
    if step.author in pairing.by_order and len({x.kind for x in pairing.facts(step.author)}) > 1:
        return "these modules were matched by order alone, and may not correspond"
    if step.gap <= step.allowed:
        return "rounding alone could also open a gap of this size"
    if not step.inherited:
        return None
    if step.found.is_whole:
        is_few = step.found.differing <= step.found.total * _STEEPEST * step.inherited
        return "the gap before it may have tipped near ties" if is_few else None
    # One tipped ReLU inside a module moves many of its gradients, by the root of the gap before.
    tipped = math.sqrt(walk.forward_gap) if step.backward else 0.0
    if step.gap < max(_BEYOND_DOUBT * max(step.allowed, tipped), _STEEPEST * step.inherited):
        return "a steep function could also magnify the gap before it this much"
    if walk.is_in_few_elements(step):
        return "the gap is in a few elements, as when rounding meets a threshold or a pole"
    return None


def _cause(walk: Walk, step: Step) -> tuple[str | None, list[str]]:
    """What is known to differ in the module comes before what the numbers suggest."""
    pairing, call = walk.pairing, step.author
    a, b = pairing.facts(call)
    reasons: dict[str, str] = {}
    heeds_mode = pairing.code[call].drew_random or "running_mean" in a.weights
    if a.training != b.training and heeds_mode:
        reasons["training-mode"] = f"It is in training mode in {'A' if a.training else 'B'} alone."
    if pairing.code[call].drew_random:
        reasons["random-numbers"] = "It draws random numbers."
    changed = [
        name
        for name, first, second in pairing.weights(call.name)
        if weight_difference(first, second) == OTHER_VALUES
        or (a.kind == b.kind and not (first and second))
    ]
    if changed:
        reasons["weights"] = f"Its weights differ: {listed_layers(changed)}."
    if not step.found.is_whole:
        sides = without_masks(*map(_first_rows, pairing.overlap.shared(*step.keys)))
        seen = compare(*sides, precision=step.precision).cause
        if seen in _PATTERNS:
            reasons[seen] = _PATTERNS[seen]
    described = f"A has {a.kind}({a.settings}), and B has {b.kind}({b.settings})."
    if a.kind == b.kind and a.settings != b.settings:
        reasons["settings"] = described
    return next(iter(reasons), None), [*reasons.values(), *[described] * (a.kind != b.kind)]


def _first_rows(values: Tensor) -> Tensor:
    """Enough to show a pattern, in bounded time and memory."""
    for axis, length in enumerate(values.shape):
        if values.numel() > _MOST_ELEMENTS:
            values = values.narrow(axis, 0, max(length * _MOST_ELEMENTS // values.numel(), 1))
    return values


def _non_finite(pairing: Pairing, suspect: Step | None) -> Conclusion | None:
    """NaN that both runs share, or that lies outside their samples, opens no gap."""
    for side, calls in enumerate(pairing.calls):
        contents = calls.contents
        outputs = calls.exits[ROOT].tensors.values()
        gradients = (x.gradient for m in contents.modules.values() for x in m.weights.values())
        walked = [(x, x.tensors, x.leaving) for x in contents.crossings]
        where = "The output"
        if not any(contents.wholes[key].has_nan for key in outputs):
            if suspect or not any(contents.wholes[key].has_nan for key in gradients if key):
                continue
            walked = [(x, x.gradients, not x.leaving) for x in reversed(contents.crossings)]
            where = "A gradient"
        summary = f"{where} of {'AB'[side]} has NaN."
        for crossing, tensors, is_own in walked:
            if any(contents.wholes[key].has_nan for key in tensors.values()):
                author = crossing.of if is_own else calls.parents.get(crossing.of)
                if author is None:
                    source = "input" if tensors is crossing.tensors else "loss"
                    return Conclusion("non-finite", f"{summary} It comes from the {source}.")
                name = pairing.owner(author, side).name
                summary += f" It starts in {listed_layers([name])}."
                return Conclusion("non-finite", summary, name, "nan")
        return Conclusion("non-finite", summary, cause="nan")
    return None


def _cut_graph(pairing: Pairing, suspect: Step | None) -> Conclusion | None:
    """A weight that is trainable in both runs gets a gradient in only one."""
    starved = [
        (module, "B" if a.gradient else "A")
        for module in pairing.modules
        for _, a, b in pairing.weights(module)
        if a and b and a.trainable and b.trainable and bool(a.gradient) != bool(b.gradient)
    ]
    if not starved:
        return None
    # If every tensor is tracked alike, the cut is where the gradients first differ.
    author = suspect.author if suspect else pairing.call_of(starved[-1][0])
    for moment in pairing.moments[1:]:
        if any((x in moment.a.tracked) != (y in moment.b.tracked) for x, y in moment.paths.items()):
            author = moment.a.of if moment.a.leaving else moment.caller or ROOT
            break
    summary = (
        f"In {starved[0][1]}, no gradient reaches {listed_layers(name for name, _ in starved)}. "
        f"The graph is cut in {listed_layers([author.name])}, as by detach() or no_grad()."
    )
    return Conclusion("not-rounding", summary, author.name, "detached")


def _rounding(walk: Walk, layers: tuple[LayerGap, ...]) -> Conclusion:
    """No gap is too large."""
    gap = walk.pairing.output_gap
    what = "outputs and gradients" if walk.has_gradients else "outputs"
    counted = [step for step in walk.steps if step.gap and step.excuse != "healed"]
    coarse = next((x for x in layers if x.verdict == "reduced-precision"), None)
    if not gap and not any(step.backward for step in counted):
        found = Conclusion("identical", f"The {what} are identical.")
    elif coarse:
        summary = (
            f"{_FORMATS[coarse.precision]} rounding first shows in {coarse.title}. No layer adds "
            "more than its inputs and its precision explain."
        )
        found = Conclusion("reduced-precision", summary)
    else:
        is_wide = all(step.precision == "fp64" for step in counted)
        summary = f"No layer adds more than {'float64' if is_wide else 'float32'} rounding."
        found = Conclusion("fp32-rounding", summary)
    if gap:
        found = replace(found, summary=f"{found.summary} The outputs differ by {number(gap)}.")
    doubt = _doubt(walk, found.verdict)
    return found.doubted(doubt) if doubt else found


def _doubt(walk: Walk, verdict: Verdict) -> str | None:
    pairing = walk.pairing
    a, b = pairing.a.contents, pairing.b.contents
    if pairing.output_gap is None:
        return "the two models' outputs share no element to compare"
    if verdict == "identical":
        if a.guessed or b.guessed:
            return f"a real GPU may differ in {listed_layers(a.guessed + b.guessed)}"
        wholes = [(a.wholes[x], b.wholes[y]) for x, y in pairing.exits[ROOT].tensors]
        wholes += [(a.wholes[x.keys[0]], b.wholes[x.keys[1]]) for x in walk.steps if x.backward]
        if any((x.is_sampled or y.is_sampled) and x.checksum != y.checksum for x, y in wholes):
            return "only a sample of the elements was compared, and the rest may differ"
        return None
    healed = {step.author.name for step in walk.steps if step.excuse == "healed"}
    if changed := [
        x for x in pairing.modules if x not in healed and is_set_up_otherwise(pairing, x)
    ]:
        return f"other weights or settings in {listed_layers(changed)} may hide behind the rounding"
    if walk.forward_gap > _SWAMPED and pairing.output_gap > _SWAMPED:
        return "the runs drift so far apart that a fault could hide behind the rounding"
    drew = [x.author.name for x in walk.steps if x.gap and pairing.code[x.author].drew_random]
    return f"random numbers are drawn in {listed_layers(drew)}" if drew else None
