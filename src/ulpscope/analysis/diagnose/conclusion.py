"""From the outputs, the layers and the fix to one verdict, its cause, and how sure it is."""

from dataclasses import dataclass

from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.checks import unseen_atomics
from ulpscope.analysis.diagnose.findings import LayerErrors
from ulpscope.analysis.diagnose.layers import Layers, measure_layers
from ulpscope.analysis.diagnose.trials import Bench, Changes
from ulpscope.analysis.runs.running import Conclusion, listed_layers
from ulpscope.analysis.verdicts import Verdict, beyond_fp32, severity
from ulpscope.ops.dot.tf32_guess import least_sure_guess
from ulpscope.text import number
from ulpscope.traces.flags import flag_behind

_FLOAT32 = "The outputs differ by float32 rounding alone."


@dataclass(frozen=True)
class Evidence:
    output: Verdict  # the device against the CPU
    repeat: Verdict  # the device against itself
    accuracy: Verdict  # the device against float64
    layers: Layers
    non_finite: Conclusion | None

    @property
    def random(self) -> list[LayerErrors]:
        """The layers that draw random numbers, if that shows in the output."""
        return [x for x in self.layers.rows if x.drew_random and beyond_fp32(self.repeat)]

    def first(self, least: Verdict) -> LayerErrors | None:
        return next((x for x in self.layers.rows if severity(x.verdict) >= severity(least)), None)


def conclude(found: Evidence, bench: Bench, fix: Changes) -> Conclusion:
    """The output says how large the gap is. The layers and the fix say what kind it is."""
    if found.non_finite:
        return found.non_finite
    if found.random:
        layer = next((x for x in found.random if beyond_fp32(x.verdict)), found.random[0])
        summary = f"{layer.title} draws random numbers, so no two runs agree."
        cause = "training-mode" if known.EVAL in fix else "random-numbers"
        return Conclusion("not-rounding", summary, layer.name, cause)
    if (culprit := _culprit(found, bench, fix)) and (fault := _fault(found, culprit)):
        return fault
    conclusion = _rounding(found, bench, fix)
    if not beyond_fp32(conclusion.verdict) and (atomics := unseen_atomics(bench, found.layers)):
        reason = f"a real GPU's runs differ in {listed_layers(atomics)}, which uses atomics"
        return Conclusion("fp32-rounding", _FLOAT32, cause="atomics").doubted(reason)
    doubt = _doubt(found, bench, conclusion.verdict)
    return conclusion.doubted(doubt) if doubt else conclusion


def _by_precision(fix: Changes) -> bool:
    return bool(fix) and all(change in known.PRECISION_CHANGES for change in fix)


def _culprit(found: Evidence, bench: Bench, fix: Changes) -> LayerErrors | None:
    """The first layer whose error is not rounding. None if more precision closes the gap."""
    if _by_precision(fix):
        return None
    if culprit := found.first("not-rounding"):
        return culprit
    layers = found.layers.rows
    if not beyond_fp32(found.output) or any(layer.narrow for layer in layers):
        return None
    # A small bug can pass for TF32, until TF32 is off and it is still there.
    if bench.tf32_switches:
        flags = known.flags_with(bench.flags, bench.tf32_switches)
        layers = measure_layers(bench.on_device, bench.on_cpu, bench.in_float64, flags).rows
    return next((layer for layer in layers if beyond_fp32(layer.verdict)), None)


def _fault(found: Evidence, culprit: LayerErrors) -> Conclusion | None:
    if beyond_fp32(found.output):
        why = "does not look like rounding"
        if culprit.verdict == "reduced-precision":
            why = "stays with TF32 off: a bug, unless it lowers the precision itself"
        summary = (
            f"From identical inputs, {culprit.title} adds an error of {number(culprit.added)} "
            f"that {why}."
        )
    elif found.accuracy == "not-rounding":
        summary = (
            f"The CPU and the device agree, but both leave float64 at {culprit.title}: its code "
            "depends on the dtype, or is numerically unstable."
        )
    else:
        return None
    fault = Conclusion("not-rounding", summary, culprit.name, culprit.cause)
    is_clear = culprit.certain or culprit.verdict == "reduced-precision"
    return fault if is_clear else fault.doubted("that layer's outputs do not settle it")


def _rounding(found: Evidence, bench: Bench, fix: Changes) -> Conclusion:
    first = found.first("reduced-precision")
    if not beyond_fp32(found.output):
        text = "The outputs are identical." if found.output == "identical" else _FLOAT32
        if first:
            text += f" {first.title} is less exact, but that opens no gap in the output."
        if found.repeat != "identical":
            cause = "atomics" if any(x.uses_atomics for x in found.layers.trace.events) else None
            text += " Two runs on the device differ slightly."
            return Conclusion("fp32-rounding", text, cause=cause)
        return Conclusion(found.output, text)
    cause = "half-precision" if first and first.narrow else "tf32"
    cause = "autocast" if known.AUTOCAST in fix else cause
    amplified = " The model amplifies that." if found.output == "not-rounding" else ""
    if first:
        count = len({layer.name for layer in found.layers.rows if beyond_fp32(layer.verdict)})
        others = f", the first of {count} such layers" if count > 1 else ""
        text = (
            f"{first.title} adds an error of {number(first.added)}, as TF32, FP16 or BF16 "
            f"would{others}.{amplified}"
        )
        if not bench.has_gap and not fix:
            text += " The device is as close to float64 as the CPU is, so no fix is needed."
        return Conclusion("reduced-precision", text, cause=cause)
    if _by_precision(fix):
        text = "No one layer stands out, but more precision closes the gap."
        return Conclusion("reduced-precision", text, cause=cause)
    if fix or found.repeat == "not-rounding":
        text = "No one layer stands out, yet the gap is not float32's rounding."
        return Conclusion("not-rounding", text)
    text = "No layer adds more than float32 rounding, but the model amplifies it."
    return Conclusion("fp32-rounding", text)


def _doubt(found: Evidence, bench: Bench, verdict: Verdict) -> str | None:
    """What an emulated GPU guessed, if the verdict rests on it."""
    trace = found.layers.trace
    if verdict == "identical" and not trace.exact:
        names = listed_layers(event.name for event in trace.inexact_events)
        return f"a real GPU may round differently in {names}"
    if beyond_fp32(verdict):
        flagged = [layer for layer in found.layers.rows if beyond_fp32(layer.verdict)]
        guesses = [None if x.narrow else least_sure_guess(trace.within(x.name)) for x in flagged]
        if not guesses or any(not guess or guess.is_sure for guess in guesses):
            return None
        return f"it is only a guess that the GPU picks a TF32 kernel for {flagged[0].title}"
    allowed = {change.flag[0] for change in bench.tf32_switches if change.flag}
    left = [x.name for x in trace.inexact_events if not x.call and flag_behind(x.name) in allowed]
    if left:
        return f"a real GPU may use TF32 in {listed_layers(left)}, which is not emulated"
    if (guess := least_sure_guess(trace)) and not guess.is_sure:
        return "it is only a guess that the GPU picks no TF32 kernel for these convolutions"
    return None
