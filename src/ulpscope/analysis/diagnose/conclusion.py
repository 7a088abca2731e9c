"""From the outputs, the layers and the fix to one verdict, its cause, and how sure it is."""

from dataclasses import dataclass

from ulpscope.analysis import walk
from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.checks import unseen_atomics
from ulpscope.analysis.diagnose.layers import Layers, measure_layers
from ulpscope.analysis.diagnose.result import LayerErrors
from ulpscope.analysis.diagnose.trials import Bench, Changes
from ulpscope.analysis.doubts import AMPLIFIED
from ulpscope.analysis.verdicts import Conclusion, Doubt, Verdict, beyond_fp32, is_fault
from ulpscope.ops.dot.tf32_guess import least_sure_guess
from ulpscope.text import listed_layers, number
from ulpscope.traces.flags import flag_behind

_FLOAT32 = "The outputs differ by float32 rounding alone."


@dataclass(frozen=True)
class Evidence:
    # Each of these three is the likelier reading of two outputs, and no more.
    output: Verdict  # the device against the CPU
    repeat: Verdict  # the device against itself
    accuracy: Verdict  # the device against float64
    layers: Layers
    non_finite: Conclusion | None

    @property
    def random(self) -> list[LayerErrors]:
        """The layers that draw random numbers, if that shows in the output."""
        return [x for x in self.layers.rows if x.drew_random and beyond_fp32(self.repeat)]

    @property
    def amplifier(self) -> LayerErrors | None:
        """The layer that amplifies its own rounding the most."""
        found = (x for x in self.layers.rows if x.cause == "amplified")
        return max(found, key=lambda layer: layer.added, default=None)

    @property
    def loses_accuracy(self) -> LayerErrors | None:
        """A layer that half precision fails on both devices, so badly that the output shows it."""
        layer = self.amplifier
        return layer if layer and layer.narrow and is_fault(self.accuracy) else None

    def first(self, least: Verdict) -> LayerErrors | None:
        return self.layers.row_of(walk.first(self.layers.steps, least))


def conclude(found: Evidence, bench: Bench, fix: Changes) -> Conclusion:
    """The output says how large the gap is. The layers and the fix say what kind it is."""
    if found.non_finite:
        return found.non_finite
    if found.random:
        layer = next((x for x in found.random if beyond_fp32(x.verdict)), found.random[0])
        summary = f"{layer.title} draws random numbers, so no two runs agree."
        cause = "training-mode" if known.EVAL in fix else "random-numbers"
        return Conclusion("not-rounding", summary, layer.name, cause)
    if not _by_precision(fix) and (fault := _fault(found, bench)):
        return fault
    conclusion = _rounding(found, bench, fix)
    if not beyond_fp32(conclusion.verdict) and (atomics := unseen_atomics(bench, found.layers)):
        doubt = _for_a_real_gpu(f"its runs differ in {listed_layers(atomics)}, which uses atomics")
        return Conclusion("fp32-rounding", _FLOAT32, cause="atomics", doubt=doubt)
    return conclusion.doubted(_guessed(found, bench, conclusion.verdict))


def _by_precision(fix: Changes) -> bool:
    return bool(fix) and all(x in known.PRECISION_CHANGES or x.layer for x in fix)


def _fault(found: Evidence, bench: Bench) -> Conclusion | None:
    """The first layer whose error is not rounding, if that error reaches the output."""
    layers, why = found.layers, "is more than its rounding can leave"
    step = walk.first(layers.steps, "not-rounding")
    is_narrow = any(layer.narrow for layer in layers.rows)
    if not step and beyond_fp32(found.output) and bench.tf32_switches and not is_narrow:
        # A small bug can pass for TF32, until TF32 is off and it is still there.
        flags = known.flags_with(bench.flags, bench.tf32_switches)
        layers = measure_layers(bench.on_device, bench.on_cpu, bench.in_float64, flags)
        step, why = walk.first(layers.steps, "not-rounding"), "stays with TF32 off"
    if not step or not (culprit := layers.row_of(step)):
        return None
    pattern = step.judgement.pattern
    if beyond_fp32(found.output):
        summary = (
            f"From identical inputs, {culprit.title} adds an error of {number(culprit.added)} "
            f"that {why}.{' ' + pattern.sentence if pattern else ''}"
        )
    elif beyond_fp32(found.accuracy):
        summary = (
            f"The CPU and the device agree, but both leave float64 at {culprit.title}, by more "
            "than rounding explains: its code depends on the dtype."
        )
    else:
        return None
    return Conclusion("not-rounding", summary, culprit.name, culprit.cause, step.judgement.doubt)


def _rounding(found: Evidence, bench: Bench, fix: Changes) -> Conclusion:
    first, amplifier = found.first("reduced-precision"), found.amplifier
    if layer := found.loses_accuracy:
        text = (
            f"{layer.title} loses its accuracy to half precision, on both devices: from identical "
            f"inputs, its error is {number(layer.added)}."
        )
        return Conclusion("reduced-precision", text, cause="half-precision")
    grown = ""
    if amplifier:
        where = f" in {name}" if (name := found.layers.grew_in(amplifier)) else ""
        grown = (
            f" {amplifier.title} amplifies its own rounding{where}, to an error of "
            f"{number(amplifier.added)} on the device and {number(amplifier.cpu_added)} on the CPU."
        )
    if not beyond_fp32(found.output):
        text = "The outputs are identical." if found.output == "identical" else _FLOAT32
        if first and not amplifier:
            text += f" {first.title} is less exact, but that opens no gap in the output."
        if found.repeat != "identical":
            cause = "atomics" if any(x.uses_atomics for x in found.layers.trace.events) else None
            return Conclusion(
                "fp32-rounding",
                f"{text} Two runs on the device differ slightly.{grown}",
                cause=cause,
            )
        return Conclusion(found.output, text + grown, cause="amplified" if grown else None)
    cause = "half-precision" if first and first.narrow else "tf32"
    cause = "autocast" if known.AUTOCAST in fix else cause
    if first:
        count = len({layer.name for layer in found.layers.rows if beyond_fp32(layer.verdict)})
        others = f", the first of {count} such layers" if count > 1 else ""
        text = (
            f"{first.title} adds an error of {number(first.added)}, as TF32, "
            f"FP16 or BF16 would{others}."
        )
        text += grown or " The model amplifies that." * is_fault(found.output)
        if not bench.has_gap and not fix:
            text += " The device is about as close to float64 as the CPU is, so no fix is needed."
        return Conclusion("reduced-precision", text, cause=cause)
    if _by_precision(fix):
        text = "No one layer stands out, but more precision closes the gap."
        return Conclusion("reduced-precision", text, cause=cause)
    if fix:
        text = "No one layer stands out, yet a setting that is not about precision closes the gap."
        return Conclusion("not-rounding", text, doubt=AMPLIFIED)
    text = grown.strip() or "No layer adds more than float32 rounding, but the model amplifies it."
    return Conclusion("fp32-rounding", text, cause="amplified")


def _for_a_real_gpu(reason: str) -> Doubt:
    return Doubt(f"But on a real GPU, {reason}.", "To settle it, run this on that GPU.", False)


def _guessed(found: Evidence, bench: Bench, verdict: Verdict) -> Doubt | None:
    """What an emulated GPU guessed, if the verdict rests on it."""
    trace = found.layers.trace
    if verdict == "identical" and not trace.exact:
        names = listed_layers(event.name for event in trace.inexact_events)
        return _for_a_real_gpu(f"rounding may differ in {names}")
    if beyond_fp32(verdict):
        flagged = [layer for layer in found.layers.rows if beyond_fp32(layer.verdict)]
        guesses = [None if x.narrow else least_sure_guess(trace.within(x.name)) for x in flagged]
        if not guesses or any(not guess or guess.is_sure for guess in guesses):
            return None
        return _for_a_real_gpu(f"it is only a guess that {flagged[0].title} uses TF32")
    allowed = {change.flag[0] for change in bench.tf32_switches if change.flag}
    left = [x.name for x in trace.inexact_events if not x.call and flag_behind(x.name) in allowed]
    if left:
        return _for_a_real_gpu(f"{listed_layers(left)} may use TF32, which is not emulated there")
    if (guess := least_sure_guess(trace)) and not guess.is_sure:
        return _for_a_real_gpu("it is only a guess that these convolutions do not use TF32")
    return None
