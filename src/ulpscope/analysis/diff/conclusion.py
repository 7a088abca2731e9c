"""From the judged tensors to one verdict on two runs, its cause, and how sure it is."""

from dataclasses import replace

from ulpscope.analysis import limits
from ulpscope.analysis.align.modules import ROOT
from ulpscope.analysis.align.traces import Pairing
from ulpscope.analysis.diff.setups import changed_weights, has_other_settings, is_same_input
from ulpscope.analysis.diff.steps import Step, Steps
from ulpscope.analysis.verdicts import FORMAT_NAMES, Conclusion, Doubt, Verdict
from ulpscope.analysis.walk import first, layer_title
from ulpscope.text import listed_layers, number, quoted_names

_IN_FLOAT32 = "To settle it, trace both runs in float32 with TF32 off."


def conclude(steps: Steps) -> Conclusion:
    pairing = steps.pairing
    start = pairing.moments[0]
    has_part = bool(start.tensors) or not (start.a.tensors and start.b.tensors)
    has_same_inputs = has_part and all(is_same_input(pairing, keys) for keys in start.tensors)
    if not has_same_inputs and any(step.verdict != "identical" for step in steps.found):
        summary = "The inputs differ, so no layer can be blamed. Trace both runs on the same input."
        return Conclusion("not-rounding", summary, cause="inputs")
    suspect = first(steps.found, "not-rounding")
    if not suspect or suspect.backward:
        cut = _cut_graph(pairing, suspect) if steps.has_gradients else None
        if found := _shared_nan(pairing, suspect) or cut:
            return found
    if suspect:
        return _fault(pairing, suspect)
    found = _rounding(steps)
    return _missing(pairing, found) or found.doubted(_doubt(steps, found.verdict))


def _title(pairing: Pairing, step: Step) -> str:
    title = layer_title(pairing.facts(step.author)[0].kind, *step.author)
    return f"The backward pass of {title}" if step.backward else title


def _gap_in_words(pairing: Pairing, step: Step) -> str:
    judgement, title = step.judgement, _title(pairing, step)
    if judgement.pattern and judgement.cause == "shape":
        return f"{title} {judgement.pattern.sentence}."
    if step.verdict == "non-finite":
        return f"{title} gives NaN or infinity in one run alone."
    if step.integers:
        return f"{title} gives other integers in {step.integers:,} places."
    return (
        f"{title} opens a gap of {number(judgement.gap)}, where the gap before it and "
        f"{FORMAT_NAMES[step.precision]} rounding allow {number(judgement.allowed)}."
    )


def _fault(pairing: Pairing, step: Step) -> Conclusion:
    """What is known to differ in the module comes before what the numbers suggest."""
    call, pattern = step.author, step.judgement.pattern
    a, b = pairing.facts(call)
    reasons: dict[str, str] = {"shape": ""} if step.judgement.cause == "shape" else {}
    heeds_mode = pairing.code[call].drew_random or "running_mean" in a.weights
    if a.training != b.training and heeds_mode:
        reasons["training-mode"] = f"It is in training mode in {'A' if a.training else 'B'} alone."
    if pairing.code[call].drew_random:
        reasons["random-numbers"] = "It draws random numbers."
    if changed := changed_weights(pairing, call.name):
        reasons["weights"] = f"Its weights differ: {quoted_names(changed)}."
    if pattern:
        reasons.setdefault(pattern.cause, pattern.sentence)
    described = f"A has {a.kind}({a.settings}), and B has {b.kind}({b.settings})."
    if has_other_settings(pairing, call.name):
        reasons["settings"] = described
    sentences = [_gap_in_words(pairing, step), *reasons.values(), described * (a.kind != b.kind)]
    cause, doubt = next(iter(reasons), None), step.judgement.doubt
    if cause == "training-mode":
        doubt = None
    elif call in pairing.by_order and a.kind != b.kind:
        doubt = Doubt(
            "But these modules were matched by order alone, and may not correspond.",
            "To settle it, match them with names.",
            is_likelier=False,
        )
    return Conclusion(step.verdict, " ".join(filter(None, sentences)), call.name, cause, doubt)


def _shared_nan(pairing: Pairing, suspect: Step | None) -> Conclusion | None:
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


def _missing(pairing: Pairing, rest: Conclusion) -> Conclusion | None:
    """An output that only one run has was not compared, so the runs can't pass."""
    end = pairing.exits[ROOT]
    sides = (
        ("A", end.a.tensors.keys() - end.paths),
        ("B", end.b.tensors.keys() - end.paths.values()),
    )
    alone = [f"{side}'s output {quoted_names(sorted(x))} has no match." for side, x in sides if x]
    if not alone or not end.paths or pairing.overlap.description:
        return None
    return Conclusion(
        "not-rounding", f"{' '.join(alone)} For the rest: {rest.finding}", cause="missing"
    )


def _rounding(steps: Steps) -> Conclusion:
    """No gap is too large."""
    pairing, gap = steps.pairing, steps.pairing.output_gap
    what = "outputs and gradients" if steps.has_gradients else "outputs"
    counted = [x for x in steps.found if x.verdict != "identical" and x.excuse != "undone"]
    if not gap and not any(step.backward for step in counted):
        return Conclusion("identical", f"The {what} are identical.")
    if coarse := first(counted, "reduced-precision"):
        is_quantised = pairing.code[coarse.author].is_quantised
        kind = "Quantisation" if is_quantised else f"{FORMAT_NAMES[coarse.precision]} rounding"
        title = _title(pairing, coarse).replace("The backward", "the backward")
        summary = f"{kind} first shows in {title}."
        found = Conclusion(
            "reduced-precision", summary, cause="quantised" if is_quantised else None
        )
    else:
        is_wide = all(step.precision == "fp64" for step in counted)
        found = Conclusion(
            "fp32-rounding", f"Only {'float64' if is_wide else 'float32'} rounding shows."
        )
    if unsure := next((x for x in counted if x.judgement.doubt and not x.excuse), None):
        pattern = unsure.judgement.pattern
        finding = f"{_gap_in_words(pairing, unsure)} {pattern.sentence if pattern else ''}".strip()
        return replace(
            found, finding=finding, cause=unsure.judgement.cause, doubt=unsure.judgement.doubt
        )
    rest = " No layer adds more than its inputs and its precision explain."
    rest += f" The outputs differ by {number(gap)}." if gap else ""
    return replace(found, finding=found.finding + rest)


def _doubt(steps: Steps, verdict: Verdict) -> Doubt | None:
    """What could hide a fault, though no gap is too large."""
    pairing = steps.pairing
    a, b = pairing.a.contents, pairing.b.contents
    if pairing.output_gap is None:
        other = "But the two models' outputs share no element to compare."
        return Doubt(other, "To settle it, have both return the same tensors.", is_likelier=False)
    if verdict == "identical":
        if a.guessed or b.guessed:
            other = f"But a real GPU may differ in {listed_layers(a.guessed + b.guessed)}."
            return Doubt(other, "To settle it, trace on that GPU.", is_likelier=False)
        keys = [*pairing.exits[ROOT].tensors, *(x.keys for x in steps.found if x.backward)]
        wholes = [(a.wholes[x], b.wholes[y]) for x, y in keys]
        if any((x.is_sampled or y.is_sampled) and x.checksum != y.checksum for x, y in wholes):
            other = "But only a sample of the elements was compared, and the rest may differ."
            return Doubt(other, "To settle it, trace with a larger budget.", is_likelier=False)
        return None
    undone = {step.author.name for step in steps.found if step.excuse == "undone"}
    changed = (
        x for x in pairing.modules if changed_weights(pairing, x) or has_other_settings(pairing, x)
    )
    if names := [x for x in changed if x not in undone]:
        other = (
            f"But other weights or settings in {listed_layers(names)} may hide behind the rounding."
        )
        return Doubt(other, "To settle it, make them the same.", is_likelier=False)
    if min(steps.forward_gap, pairing.output_gap) > limits.UNRELATED_GAP:
        other = "But the runs drift so far apart that a fault could hide behind the rounding."
        return Doubt(other, _IN_FLOAT32, is_likelier=False)
    if any(code.is_quantised for code in pairing.code.values()):
        other = "A trace does not show how coarse the quantisation is, so a bug could hide in it."
        return Doubt(other, "To settle it, trace both models before they are quantised.")
    moved = (x.author for x in steps.found if x.verdict != "identical")
    if drew := [call.name for call in moved if pairing.code[call].drew_random]:
        other = f"But random numbers are drawn in {listed_layers(drew)}."
        return Doubt(other, "To settle it, trace both models after eval().", is_likelier=False)
    return None
